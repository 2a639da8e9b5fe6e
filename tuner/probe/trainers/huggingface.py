"""The probe in a trial of Hugging Face's Trainer: its guards, and each step's cost."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import after_import, leave, report
from ..clock import StepClock
from ..job import checks
from .huggingface_checks import Extras, report_plan

_OFF = {
    "push_to_hub": False,
    "resume_from_checkpoint": None,
    "load_best_model_at_end": False,
    "eval_on_start": False,
    "auto_find_batch_size": False,
    "save_strategy": "no",
    "eval_strategy": "no",
    "evaluation_strategy": "no",
}


@dataclass(frozen=True)
class _Settings:
    steps: int  # after which the process ends
    expected: Mapping[str, str]  # the layout's `recompute` and `engine`, where they are known
    counts_tokens: bool  # the user's own job does
    split_by_wrapper: int  # the ranks that share a sample, unknown to the Trainer
    stated_length: int | None = None  # of the longest sample
    evaluates: bool = False  # the user's own job does


def install(**settings: Any) -> None:
    """Registers the patches."""
    after_import("transformers.training_args", _patch_arguments)
    after_import("transformers.trainer", functools.partial(_patch_trainer, _Settings(**settings)))


def guard(args: Any) -> list[str]:
    """Turns off uploads and resuming, and the saves and evaluations that cost a trial time.

    Returns the names of the settings that would have reached outside the trial.
    """
    scratch = Path(__file__).resolve().parents[3]
    strays = [name for name in ("push_to_hub", "load_best_model_at_end") if getattr(args, name, 0)]
    if args.report_to not in ("none", ["none"], [], None):
        strays.append("report_to")
    if scratch not in Path(args.output_dir or ".").resolve().parents:
        args.output_dir, strays = str(scratch / "output"), [*strays, "output_dir"]
    args.report_to = []
    for name, value in {**_OFF, "logging_dir": str(scratch / "output")}.items():
        if getattr(args, name, None) not in (None, value):
            setattr(args, name, value)
    return strays


def _patch_arguments(module: Any) -> None:
    original = module.TrainingArguments.__post_init__

    def post_init(args: Any) -> None:
        guard(args)
        original(args)

    module.TrainingArguments.__post_init__ = post_init


def _patch_trainer(settings: _Settings, module: Any) -> None:
    original = module.Trainer.__init__

    @functools.wraps(original)
    def init(trainer: Any, model: Any = None, args: Any = None, *more: Any, **named: Any) -> None:
        if args is not None:
            guard(args)
        original(trainer, model, args, *more, **named)
        type("TuneCallback", (_Steps, module.TrainerCallback), {})(trainer, settings)

    module.Trainer.__init__ = init


def checkpoints(model: Any, args: Any) -> bool:
    """Whether the model or the Trainer's arguments turn checkpointing on. Either may be first."""
    names = ("activation_checkpointing", "gradient_checkpointing")
    holders = (args, *model.modules())
    return any(vars(each).get(name) is True for each in holders for name in names)


def _real_tokens(inputs: Any) -> Any:
    """A micro-batch's tokens without padding, left on the device; 0 if it has no text."""
    if not (hasattr(inputs, "get") and hasattr(inputs.get("input_ids"), "numel")):
        return 0
    mask = inputs.get("attention_mask")
    return mask.count_nonzero() if getattr(mask, "ndim", 0) == 2 else inputs["input_ids"].numel()


class _Steps:
    """A `TrainerCallback` that reports each step, and ends the process after the last.

    Callbacks see no batch, and get the loss and the gradient norm only in a log, which costs a
    collective. So those are taken from public methods, and stay on the device. Loss and tokens are
    this rank's alone, and tune combines them.
    """

    def __init__(self, trainer: Any, settings: _Settings) -> None:
        self._trainer, self._settings, self._torch = trainer, settings, sys.modules["torch"]
        self._clock: StepClock | None = None
        self._loss: Any = None
        self._tokens: Any = 0
        self._norm: Any = None
        self._applied_steps = 0
        # The instance's methods are wrapped, so those of a subclass are too.
        self._train, self._training_step = trainer.train, trainer.training_step
        trainer.train, trainer.training_step = self._train_and_leave, self._run_micro_batch
        trainer.save_model = lambda *_, **__: None  # it would gather and write the whole model

    def on_step_begin(self, args: Any, *_: Any, train_dataloader: Any, **__: Any) -> None:
        """Before the first step, checks the layout and starts the clock."""
        if self._clock is None:
            self._check_layout()
            self._watch_clipping()
            if checks:
                report_plan(self._trainer, train_dataloader)
            report("start")
            self._clock = StepClock(on_gpu=args.device.type == "cuda")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Hands the step to the clock, and cancels what another callback has asked for after it."""
        trainer = self._trainer
        if self._norm is None and trainer.is_deepspeed_enabled:
            self._norm = trainer.model_wrapped.get_global_grad_norm()
        if self._clock:
            self._clock.end_step(
                step=state.global_step,
                rank_loss=self._loss,
                rank_tokens=self._tokens,
                grad_norm=self._norm,
                skipped=bool(trainer.accelerator.optimizer_step_was_skipped),
                gbs=self._global_batch(),
                gpus=args.world_size,
            )
        self._loss, self._tokens, self._norm = None, 0, None
        self._applied_steps += not trainer.accelerator.optimizer_step_was_skipped
        control.should_save = control.should_evaluate = False
        if state.global_step >= self._settings.steps:
            self._leave()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Cancels a save or an evaluation, which would be timed as a part of the next step."""
        control.should_save = control.should_evaluate = False

    def _train_and_leave(
        self, resume_from_checkpoint: Any = None, *more: Any, **named: Any
    ) -> None:
        """Trains from the start, and never returns to the script, which would save or upload."""
        trainer, args = self._trainer, self._trainer.args
        guard(args)
        args.logging_strategy = "no"
        if not self._settings.counts_tokens:  # the flag is for trials without the probe
            is_switch = isinstance(getattr(args, "include_num_input_tokens_seen", False), bool)
            args.include_num_input_tokens_seen = False if is_switch else "no"
        trainer.pop_callback(self)  # a script may try again after an error
        trainer.add_callback(self)  # the last callback has the last word on `control`
        self._train(None, *more, **named)
        self._leave()

    def _run_micro_batch(self, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        """Runs a micro-batch, and adds its loss and its tokens to the step's."""
        self._tokens = self._tokens + _real_tokens(inputs)
        trainer, settings = self._trainer, self._settings

        def step(batch: Any) -> Any:
            return self._training_step(model, batch, *more, **named)

        if checks and self._applied_steps == 1 and trainer.accelerator.sync_gradients:
            loss = Extras(trainer, settings.stated_length, settings.evaluates).run(step, inputs)
        else:
            loss = step(inputs)
        self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()
        if self._clock:
            self._clock.report()
        return loss

    def _watch_clipping(self) -> None:
        """Keeps the gradient norm that the Trainer computes for clipping."""
        accelerator, utils = self._trainer.accelerator, self._torch.nn.utils
        clip = accelerator.clip_grad_norm_

        def clip_and_keep(*more: Any, **named: Any) -> Any:
            self._norm = clip(*more, **named)
            return self._norm

        accelerator.clip_grad_norm_ = clip_and_keep
        # The Trainer calls this itself if gradients lie on several meshes, as under tp.
        if scale := getattr(utils, "clip_grads_with_norm_", None):

            def keep_and_scale(
                parameters: Any, max_norm: float, total_norm: Any, *more: Any, **named: Any
            ) -> None:
                self._norm = total_norm
                scale(parameters, max_norm, total_norm, *more, **named)

            utils.clip_grads_with_norm_ = keep_and_scale

    def _global_batch(self) -> int:
        """The samples in a whole step."""
        args = self._trainer.args
        each = args.train_batch_size * args.gradient_accumulation_steps
        return int(each * args.world_size // self._split())

    def _split(self) -> int:
        """The ranks that share a sample. A wrapper may split it, unknown to the Trainer."""
        trainer = self._trainer
        sizes = [getattr(trainer, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp")]
        return int(max(sizes[0] * sizes[1] * sizes[2], self._settings.split_by_wrapper))

    def _check_layout(self) -> None:
        """Ends the process if it is about to train in another way than its layout says."""
        trainer = self._trainer
        state, found = trainer.accelerator.state, {}
        fsdp = getattr(state, "fsdp_plugin", None) if trainer.is_fsdp_enabled else None
        is_on = checkpoints(trainer.model, trainer.args)
        is_on |= bool(getattr(fsdp, "activation_checkpointing", False))
        found["recompute"] = "full" if is_on else "none"
        found["engine"] = "FSDP" if fsdp else "DDP"
        if trainer.is_deepspeed_enabled:
            found["engine"] = f"ZeRO {state.deepspeed_plugin.zero_stage}"
        found["compile"] = "off" if state.dynamo_plugin.backend == "NO" else "on"
        for name, expected in self._settings.expected.items():
            if found[name] != expected:
                why = f"it has {name} {found[name]}, and {expected} was asked for"
                sys.stderr.write(f"invalid layout: {why}\n")
                leave(1)

    def _leave(self) -> None:
        if self._clock:
            self._clock.finish()
        distributed = self._torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            distributed.barrier()  # after the last timed step, so that no rank loses its peer
        leave()
