"""The hook in Hugging Face's Trainer: guards, the answer about the job, and each step's cost."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import time
from pathlib import Path
from typing import Any

from . import after_import, answer, is_asking, leave, plain_fields, say, settings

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
_BLOCKED = ("save_model", "save_state", "_save_checkpoint")
# What one process with no GPU cannot have. It is reported as given, and then turned off.
_NEEDS_DEVICES = ("deepspeed", "fsdp", "fsdp_config", "tf32", "torch_compile", "ddp_backend")
_given: dict[str, Any] = {}


def install() -> None:
    """Registers the patches."""
    after_import("transformers.training_args", _patch_arguments)
    after_import("transformers.trainer", _patch_trainer)
    if is_asking():
        after_import("transformers.modeling_utils", _build_without_weights)


def _guard(args: Any) -> None:
    """Turns off all that would read or write the user's own run."""
    scratch = Path(__file__).resolve().parents[2]
    strays = [name for name in ("push_to_hub", "load_best_model_at_end") if getattr(args, name, 0)]
    if args.report_to not in ("none", ["none"], [], None):
        strays.append("report_to")
    if scratch not in Path(args.output_dir or ".").resolve().parents:
        args.output_dir, strays = str(scratch / "output"), [*strays, "output_dir"]
    if is_asking() and strays:
        answer(set_in_code=strays)
    args.report_to = []
    for name, value in {**_OFF, "logging_dir": str(scratch / "output")}.items():
        if getattr(args, name, None) not in (None, value):
            setattr(args, name, value)


def _patch_arguments(module: Any) -> None:
    original = module.TrainingArguments.__post_init__

    def post_init(args: Any) -> None:
        _guard(args)
        if is_asking():
            _given.update({name: getattr(args, name, None) for name in _NEEDS_DEVICES})
            for field in args.__dataclass_fields__.values():
                if field.name in _NEEDS_DEVICES:
                    setattr(args, field.name, field.default)
            args.use_cpu = True
        original(args)
        if is_asking():
            version = sys.modules["transformers"].__version__
            answer(arguments={**plain_fields(args), **_given}, version=version)

    module.TrainingArguments.__post_init__ = post_init


def _build_without_weights(module: Any) -> None:
    """Has `from_pretrained` build the model on the meta device, from its config alone."""

    def from_pretrained(cls: Any, name: Any = None, *_: Any, **options: Any) -> Any:
        config = options.get("config")
        if config is None or isinstance(config, (str, os.PathLike)):
            config = cls.config_class.from_pretrained(config or name)
        config.name_or_path = str(name)
        config._attn_implementation = "eager"  # the fused kernels need a GPU
        with sys.modules["torch"].device("meta"):
            model = cls._from_config(config)
        model.to = lambda *_, **__: model
        return model

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _patch_trainer(module: Any) -> None:
    original = module.Trainer.__init__
    if is_asking():
        answer(recomputes_partly="every_n_layers" in inspect.getsource(module))

    @functools.wraps(original)
    def init(trainer: Any, *positional: Any, **named: Any) -> None:
        given = {**dict(zip(("model", "args"), positional)), **named}  # noqa: B905
        if given.get("args") is not None:
            _guard(given["args"])
        if is_asking():
            _describe(given.get("model"), given.get("args"))
            leave()
        original(trainer, *positional, **named)
        _Stopwatch(trainer)

    module.Trainer.__init__ = init


def _checkpoints(model: Any, args: Any) -> bool:
    """Whether the model or the Trainer's arguments turn checkpointing on. Either may be first."""
    names = ("activation_checkpointing", "gradient_checkpointing")
    holders = (args, *model.modules())
    return any(vars(each).get(name) is True for each in holders for name in names)


def _describe(model: Any, args: Any) -> None:
    if args is not None:
        answer(arguments={**plain_fields(args), **_given})
    if model is not None:
        sizes = [(each.numel(), each.requires_grad) for each in model.parameters()]
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        kinds = (each.kind for each in inspect.signature(base.forward).parameters.values())
        answer(
            config=model.config.to_dict() if hasattr(model, "config") else None,
            trainable=sum(size for size, is_trained in sizes if is_trained),
            frozen=sum(size for size, is_trained in sizes if not is_trained),
            checkpoints=args is not None and _checkpoints(model, args),
            weighs_tokens=inspect.Parameter.VAR_KEYWORD in kinds,
        )


def _real_tokens(inputs: Any) -> Any:
    """A micro-batch's tokens without padding, left on the device; 0 if it has no text."""
    if not (hasattr(inputs, "get") and hasattr(inputs.get("input_ids"), "numel")):
        return 0
    mask = inputs.get("attention_mask")
    return mask.count_nonzero() if getattr(mask, "ndim", 0) == 2 else inputs["input_ids"].numel()


class _Stopwatch:
    """Prints each step of a Trainer as a `[tune]` line, and ends the process after the last.

    It wraps the instance's methods, so it also sees those of a subclass. Loss and tokens are this
    rank's alone: tune combines them, and the step gains no collective.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._torch = trainer, sys.modules["torch"]
        self._train, self._training_step = trainer.train, trainer.training_step
        self._end_step = trainer._maybe_log_save_evaluate
        self._losses: list[Any] = []
        self._tokens: list[Any] = []
        self._ended_at: float | None = None
        trainer.train, trainer.training_step = self.train, self.training_step
        trainer._maybe_log_save_evaluate = self.end_step
        for name in _BLOCKED:
            setattr(trainer, name, lambda *_, **__: None)

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **named: Any) -> None:
        """Trains from the start, and never returns to the script, which would then save."""
        args = self._trainer.args
        _guard(args)
        args.logging_strategy = "no"
        if not settings["counts_tokens"]:  # the flag is for trials without the hook
            is_switch = isinstance(getattr(args, "include_num_input_tokens_seen", False), bool)
            args.include_num_input_tokens_seen = False if is_switch else "no"
        self._train(None, *positional, **named)
        self._leave()

    def training_step(self, model: Any, inputs: Any, *positional: Any, **named: Any) -> Any:
        """Runs a micro-batch, and keeps its loss and its count of tokens on the device."""
        if self._ended_at is None:
            self._check_layout()
            say(event="start")
            self._ended_at = time.perf_counter()
        self._tokens.append(_real_tokens(inputs))
        loss = self._training_step(model, inputs, *positional, **named)
        self._losses.append(loss.detach())
        return loss

    def end_step(self, *positional: Any, **named: Any) -> Any:
        """Reports the step that has just ended. The Trainer calls this at an epoch's end too."""
        if self._losses and self._ended_at is not None:
            has_norm = len(positional) > 1 and not hasattr(positional[1], "parameters")
            self._report(self._ended_at, positional[1] if has_norm else None)
            if self._trainer.state.global_step >= settings["steps"]:
                self._leave()
        return self._end_step(*positional, **named)

    def _report(self, began: float, grad_norm: Any) -> None:
        trainer, cuda, memory = self._trainer, self._torch.cuda, {}
        is_skipped = bool(getattr(trainer.accelerator, "optimizer_step_was_skipped", False))
        if trainer.args.device.type == "cuda":
            cuda.synchronize()
            memory["mem_alloc_mib"] = cuda.max_memory_allocated() / 2**20
            memory["mem_reserved_mib"] = cuda.max_memory_reserved() / 2**20
        self._ended_at = time.perf_counter()
        say(
            step=trainer.state.global_step,
            step_s=self._ended_at - began,
            rank_loss=float(sum(self._losses)),
            rank_tokens=int(sum(self._tokens)),
            grad_norm=None if grad_norm is None else float(grad_norm),
            skipped=is_skipped,
            gbs=self._global_batch(),
            gpus=trainer.args.world_size,
            **memory,
        )
        self._losses, self._tokens = [], []

    def _global_batch(self) -> int:
        """The samples in a whole step."""
        args = self._trainer.args
        each = args.train_batch_size * args.gradient_accumulation_steps
        return int(each * args.world_size // self._split())

    def _split(self) -> int:
        """The ranks that share a sample. A wrapper may split it, unknown to the Trainer."""
        trainer = self._trainer
        sizes = [getattr(trainer, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp")]
        return int(max(sizes[0] * sizes[1] * sizes[2], settings["split_by_wrapper"]))

    def _check_layout(self) -> None:
        """Ends the process if it is about to train in another way than its layout says."""
        trainer = self._trainer
        state, found = trainer.accelerator.state, {}
        fsdp = getattr(state, "fsdp_plugin", None) if trainer.is_fsdp_enabled else None
        is_on = _checkpoints(trainer.model, trainer.args)
        is_on |= bool(getattr(fsdp, "activation_checkpointing", False))
        found["recompute"] = "full" if is_on else "none"
        found["engine"] = "FSDP" if fsdp else "DDP"
        if trainer.is_deepspeed_enabled:
            found["engine"] = f"ZeRO {state.deepspeed_plugin.zero_stage}"
        for name, expected in settings["expected"].items():
            if found[name] != expected:
                why = f"it has {name} {found[name]}, and {expected} was asked for"
                sys.stderr.write(f"invalid layout: {why}\n")
                leave(1)

    def _leave(self) -> None:
        distributed = self._torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            distributed.barrier()  # after the last timed step, so that no rank loses its peer
        leave()
