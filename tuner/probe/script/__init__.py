"""The probe in any PyTorch script: it finds the steps and times them, with no log format.

A step ends when the first optimizer to have stepped steps again. So two optimizers, one that
calls its parent's `step`, and one for each parameter all count once. DeepSpeed steps through its
engine, and a loss scaler's update with no step before it is a skipped one.
"""

from __future__ import annotations

import atexit
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .. import after_import, before, job, leave, report
from ..clock import StepClock
from . import libraries, parsers

_MOST_PASSES = 64  # backward, before any optimizer exists
_LOSSES = 32  # steps whose loss is kept; on a small model that costs time


def install(expected: Mapping[str, Sequence[Any]]) -> None:
    """Registers the patches. `expected` has each changed knob's value, and the setting for it."""
    parsers.install()
    libraries.install()
    steps = _Steps(expected)
    after_import("torch", steps.patch_torch)
    after_import("deepspeed.runtime.engine", steps.patch_deepspeed)
    after_import("torch._dynamo.variables.higher_order_ops", steps.patch_dynamo)


class _Steps:
    """Follows the training loop from its backward passes and its optimizer."""

    def __init__(self, expected: Mapping[str, Sequence[Any]]) -> None:
        self._expected = expected
        self._clock: StepClock | None = None
        self._stepper: Any = None
        self._steps = self._depth = self._passes = 0
        self._losses: list[Any] = []
        self._has_optimizer = self._has_engine = self._has_stepped = False
        self._found = {"recompute": False, "compile": False, "scales_loss": False}
        self._globals: dict[str, Any] | None = None

    def patch_torch(self, torch: Any) -> None:
        """Hooks every optimizer, and wraps the calls that show how the script trains."""
        self._torch, optimizers = torch, sys.modules["torch.optim.optimizer"]
        backward = torch.autograd.backward
        torch.autograd.backward = functools.wraps(backward)(
            lambda *given, **named: self._backward(backward, *given, **named)
        )
        before(optimizers.Optimizer, "__init__", self._note_optimizer)
        before(torch, "compile", self._note_compile)
        before(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "update", self._update)
        # A script may divide its settings by the ranks, once it knows them.
        before(torch.distributed, "init_process_group", self._note_globals)

    def patch_deepspeed(self, module: Any) -> None:
        """Its optimizer steps once for each parameter group, and once as the engine starts."""
        engine, original = module.DeepSpeedEngine, module.DeepSpeedEngine.step

        @functools.wraps(original)
        def step(own: Any, *given: Any, **named: Any) -> Any:
            is_boundary = own.is_gradient_accumulation_boundary()
            result = original(own, *given, **named)
            self._found["scales_loss"] = own.fp16_enabled()
            if is_boundary:
                self._end_step(own, is_skipped=not own.was_step_applied())
            return result

        engine.step = step
        before(engine, "__init__", lambda *_, **__: setattr(self, "_has_engine", True))

    def patch_dynamo(self, module: Any) -> None:
        """A compiled graph recomputes without calling a module, so it is seen as it is traced."""
        if traced := getattr(module, "CheckpointHigherOrderVariable", None):
            before(traced, "__init__", lambda *_, **__: self._found.update(recompute=True))

    def _note_globals(self, *_: Any, **__: Any) -> None:
        self._globals = self._globals or parsers.globals_of_the_script()

    def _note_optimizer(self, *_: Any, **__: Any) -> None:
        if not self._has_optimizer:
            self._has_optimizer = True
            self._note_globals()
            hooks, eager = sys.modules["torch.optim.optimizer"], self._torch.compiler.disable
            hooks.register_optimizer_step_pre_hook(eager(self._enter))
            hooks.register_optimizer_step_post_hook(eager(self._exit))

    def _note_compile(self, model: Any = None, *_: Any, **__: Any) -> None:
        """Libraries compile functions of their own as they load, so only a module counts."""
        if isinstance(getattr(model, "__self__", model), self._torch.nn.Module):
            self._found["compile"] = True

    def _backward(self, backward: Any, tensors: Any, *given: Any, **named: Any) -> Any:
        is_loss = getattr(tensors, "ndim", None) == 0 and not (given and given[0] is not None)
        if not is_loss or self._steps >= _LOSSES:
            return backward(tensors, *given, **named)
        self._losses.append(tensors.detach())
        if self._steps:
            return backward(tensors, *given, **named)
        self._passes += 1
        if self._passes > _MOST_PASSES and not self._has_optimizer:
            libraries.refuse("optimizer")
        self._start()
        # A module that runs in the backward pass is being recomputed.
        hook = self._torch.nn.modules.module.register_module_forward_pre_hook
        with hook(lambda *_: self._found.update(recompute=True)):
            return backward(tensors, *given, **named)

    def _start(self) -> StepClock:
        if self._clock is None:
            report("start")
            self._clock = StepClock(on_gpu=self._torch.cuda.is_initialized())
            atexit.register(self._clock.finish)
        return self._clock

    def _enter(self, *_: Any) -> None:
        self._depth += 1

    def _exit(self, optimizer: Any, *_: Any) -> None:
        self._depth -= 1
        # torch's checkpoints fill an optimizer's state by a step with no gradient and no rate.
        is_idle = not (self._clock or any(each.get("lr", 1) for each in optimizer.param_groups))
        if not (self._depth or self._has_engine or is_idle):
            self._has_stepped = True
            self._end_step(optimizer, is_skipped=False)

    def _update(self, scaler: Any, *_: Any, **__: Any) -> None:
        if scaler.is_enabled():
            self._found["scales_loss"] = True
            if not self._has_stepped:
                self._passes = 0
                self._end_step(self._stepper, is_skipped=True)
            self._has_stepped = False

    def _end_step(self, stepper: Any, *, is_skipped: bool) -> None:
        if self._stepper is None and not is_skipped:
            self._stepper = stepper
            self._describe()
        elif self._stepper is not None and stepper is not self._stepper:
            return
        losses, loss = self._losses, None
        if losses and not self._found["scales_loss"] and self._steps:
            loss = self._torch.stack(losses).float().sum()
        self._steps += not is_skipped
        self._passes *= not is_skipped
        self._losses = []
        self._start().end_step(rank_loss=loss, skipped=is_skipped)

    def _describe(self) -> None:
        """Reports what the first step showed, and ends a trial whose settings had no effect."""
        distributed, loader = self._torch.distributed, libraries.seen.get("loader", {})
        is_joined = distributed.is_available() and distributed.is_initialized()
        facts = {**self._found, **libraries.seen, **job.seen, "passes": self._passes}
        facts["ranks"] = distributed.get_world_size() if is_joined else 1
        facts.update(
            parsed=parsers.parsed, globals=self._globals or {}, has_engine=self._has_engine
        )
        facts["optimizer"] = type(self._stepper).__module__, type(self._stepper).__name__
        facts["is_fused"] = any(x.get("fused") for x in getattr(self._stepper, "param_groups", ()))
        report("job", watched=facts, schedule=libraries.plan())
        sizes = [loader.get("batch_size"), *job.seen.get("shape", ())]
        real = {"mbs": sizes, "loader_workers": [loader.get("num_workers")]}
        for knob, (value, setting) in self._expected.items():
            if value not in real.get(knob, [self._found.get(knob)]):
                why = f"{setting} had no effect on {knob}, so the script must set that in its code"
                sys.stderr.write(f"invalid layout: {why}\n")
                leave(1)
