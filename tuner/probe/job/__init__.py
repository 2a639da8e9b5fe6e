"""Measures what a job trains, in its first two steps, which are never timed.

The first step runs with dropout off. Its samples are counted at the model, and its gradient is
sketched as the optimizer gets it. From the third step on, its one hook returns at once.
"""

from __future__ import annotations

import functools
import gc
import math
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .. import after_import, before, report
from . import batch, optimizers
from .sketch import perturb

checks: dict[str, Any] = {}  # what tune asks of this launch; a trainer's instrument reads it too
seen: dict[str, Any] = {}  # of the model and its input, for the instrument that describes a script
_TF32 = 2.0**-11
# fp32's own error flips a ReLU only now and then, and one floor run must not miss that.
_LEAST_ERROR = 2.0**-17
_SEED = 20_481


def install(**asked: Any) -> None:
    """Registers the patches."""
    checks.update(asked)
    watch = _Watch()
    after_import("torch", watch.patch_torch)
    after_import("deepspeed.runtime.engine", watch.patch_deepspeed)


def _after(owner: Any, name: str, call: Callable[[Any], None]) -> None:
    """Has a method of a class hand its object to `call` once it has run."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *positional: Any, **named: Any) -> Any:
        result = original(self, *positional, **named)
        call(self)
        return result

    setattr(owner, name, method)


class _Watch:
    """Waits for an optimizer, then for the first forward pass, and then follows two steps."""

    def __init__(self) -> None:
        self._optimizers: list[weakref.ref[Any]] = []  # in an order that all ranks share
        self._schedulers: list[Any] = []
        self._stepper: Any = None  # the optimizer or engine that took the first step
        self._has_begun = self._is_over = self._has_engine = False
        self._first_step = ExitStack()  # undoes what that step changes
        self._batch: Counter[str] = Counter()
        self._skips, self._rounding = 0, checks["rounding"]

    def patch_torch(self, torch: Any) -> None:
        """Seeds a script that does not, so that every launch starts from the same weights."""
        if not hasattr(torch, "compiler"):  # before 2.1, or a module of the user's own
            return
        self._torch = torch
        torch.manual_seed(_SEED + int(os.environ.get("RANK", 0)))
        _after(torch.optim.Optimizer, "__init__", self._note_optimizer)
        _after(torch.autocast, "__enter__", self._note_autocast)
        _after(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "update", self._skipped)

    def patch_deepspeed(self, module: Any) -> None:
        """DeepSpeed gives its optimizer one flat group at a time, so its engine is watched."""
        original = module.DeepSpeedEngine.step

        @functools.wraps(original)
        def step(engine: Any, *positional: Any, **named: Any) -> Any:
            if not self._is_over and engine.is_gradient_accumulation_boundary():
                self._on_step(engine)
            return original(engine, *positional, **named)

        module.DeepSpeedEngine.step = step

    def _note_optimizer(self, optimizer: Any) -> None:
        if not self._optimizers:
            hook = self._torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)
            self._stop_waiting = hook.remove
            step = self._torch.compiler.disable(self._before_a_step)
            sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(step)
            before(self._torch.optim.Optimizer, "zero_grad", self._discard)
        self._optimizers.append(weakref.ref(optimizer))

    def _note_autocast(self, autocast: Any) -> None:
        # Traced code must stay as it is. The compiler enters an autocast for real as it traces.
        if getattr(self._torch.compiler, "is_dynamo_compiling", bool)():
            return
        if getattr(autocast, "_enabled", False) and self._torch.is_grad_enabled():
            self._note_type(autocast.fast_dtype)

    def _note_type(self, dtype: Any) -> None:
        if dtype.is_floating_point:
            self._rounding = max(self._rounding, self._torch.finfo(dtype).eps / 2)

    def _skipped(self, _: Any) -> None:
        """Counts an update of the loss scale. Those before the first step follow skipped ones."""
        self._skips += 1

    def _discard(self, optimizer: Any, *_: Any, **__: Any) -> None:
        """A finite gradient that is cleared before any step came from a dry run, and no batch."""
        if self._stepper is None and self._batch and not (self._has_engine or self._is_over):
            found = (grad for _, grad, _ in optimizers.torchs_parameters(optimizer.param_groups))
            own = [x.to_local() if hasattr(x, "to_local") else x for x in found if x is not None]
            if 0 < sum(float(each.float().norm()) for each in own) < math.inf:
                self._batch.clear()

    def _on_forward(self, model: Any, _: Any) -> None:
        """Begins at the first module that trains, which is the outermost."""
        torch = self._torch
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if any(each.requires_grad and not each.is_meta for each in model.parameters()):
            self._stop_waiting()
            self._has_begun = True
            self._try(self._begin, model)

    def _begin(self, model: Any) -> None:
        torch, live = self._torch, gc.get_objects()
        modules = [each for each in live if issubclass(type(each), torch.nn.Module)]
        kind = torch.optim.lr_scheduler.LRScheduler
        self._schedulers = [each for each in live if issubclass(type(each), kind)]
        self._has_engine = any(hasattr(type(x), "zero_optimization_stage") for x in modules)
        for module in modules:
            self._turn_off_dropout(module)
        self._note_precision(model)
        unique = {id(x): x for module in modules for x in module.parameters(recurse=False)}.values()
        groups = (group for ref in self._optimizers for group in getattr(ref(), "param_groups", ()))
        own = {*map(id, model.parameters()), *(id(x) for each in groups for x in each["params"])}
        # A script may hold copies of its model, which it does not train.
        seen["parameters"] = sum(getattr(x, "ds_numel", x.numel()) for x in unique if id(x) in own)
        inner = getattr(model, "_orig_mod", model)
        seen["is_ddp"] = isinstance(inner, torch.nn.parallel.DistributedDataParallel)
        seen["model"] = type(inner.module if seen["is_ddp"] else inner).__qualname__
        seen["is_sharded"] = any("fsdp" in type(each).__module__ for each in modules)
        seen["convolves"] = any(isinstance(each, torch.nn.Conv2d) for each in modules)
        sizes = (size for each in unique if each.ndim == 2 for size in each.shape)
        report("job", odd_size=max((size for size in sizes if size % 8), default=0))
        norms = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)
        if any(isinstance(x, (*norms, torch.nn.SyncBatchNorm)) and x.training for x in modules):
            report("job", neighbours="BatchNorm")
            seen["batch_norm"] = True
        if checks["perturbs"]:
            for parameter in unique:
                perturb(parameter, max(self._rounding, _LEAST_ERROR))
            torch.manual_seed(torch.initial_seed() + 1)  # the job's own noise is in the floor too
        # A hook from before the forward pass would miss this first call.
        count = functools.partial(self._try, self._count)
        self._first_step.callback(model.register_forward_hook(count, with_kwargs=True).remove)

    def _turn_off_dropout(self, module: Any) -> None:
        """Zeroes each probability of dropping that the module holds, for the first step."""
        for name, value in list(vars(module).items()):
            is_named_so = "drop" in f"{type(module).__name__} {name}".lower() and "eps" not in name
            if is_named_so and type(value) is float and 0 < value < 1:
                vars(module)[name] = 0.0
                self._first_step.callback(vars(module).__setitem__, name, value)

    def _note_precision(self, model: Any) -> None:
        """Finds the coarsest rounding among the types and the kernels that the model uses."""
        torch, parameters = self._torch, list(model.parameters())
        for dtype in {each.dtype for each in parameters}:
            self._note_type(dtype)
        if parameters[0].is_cuda:
            settings = [torch.backends.cuda.matmul]
            if any(each.ndim > 2 for each in parameters):  # convolutions use TF32 by default
                settings.append(getattr(torch.backends.cudnn, "conv", torch.backends.cudnn))
            # torch 2.9 has a new name, and refuses the old one once the new has been set.
            modes = [getattr(x, "fp32_precision", None) or x.allow_tf32 for x in settings]
            if "tf32" in modes or True in modes:
                self._rounding = max(self._rounding, _TF32)

    def _count(self, _: Any, args: Any, kwargs: Any, output: Any) -> None:
        if self._torch.is_grad_enabled():
            self._batch.update(batch.count(args, kwargs))
            seen.setdefault("shape", batch.shape_of(args, kwargs))

    def _before_a_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """Lightning runs a step's last micro-batch in a closure, so its gradient comes after it."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if self._is_over or not callable(closure):
            return self._on_step(optimizer)

        def closure_and_measure() -> Any:
            loss = closure()
            self._on_step(optimizer)
            return loss

        if len(args) > 1:
            return (optimizer, closure_and_measure, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_and_measure}

    def _on_step(self, stepper: Any) -> None:
        if self._has_begun and not self._is_over:
            self._try(self._measure, stepper)

    def _measure(self, stepper: Any) -> None:
        """Reports the first step that has a finite gradient, and the rates of the second."""
        is_engine = hasattr(stepper, "zero_optimization_stage")
        live = (ref() for ref in self._optimizers)
        groups = [group for each in live for group in getattr(each, "param_groups", ())]
        groups = [each for each in groups if each["params"] or is_engine]  # ZeRO 3 empties them
        rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
        if self._stepper is stepper:
            report("job", schedule={"second step's learning rate": rates})
            self._end()
        elif self._stepper is None:
            found = {}
            if is_engine:
                found = optimizers.gradient_of(optimizers.deepspeeds_parameters(stepper))
            elif not self._has_engine:  # whose pipeline steps in a way of its own
                found = optimizers.gradient_of(optimizers.torchs_parameters(groups))
            if not math.isfinite(sum(found.get("gradient", ()))):
                self._skips += is_engine
                return
            self._stepper = stepper
            sums = self._batch
            seen.update(calls=sums["calls"] // (1 + self._skips), is_bf16=self._rounding >= 2**-8)
            seen["length"] = (
                sums["samples"] and not sums["floats"] and sums["tokens"] // sums["samples"]
            )
            self._first_step.close()
            found["settings"] = optimizers.settings_of(groups)
            found["schedule"] = {"learning rate schedule": optimizers.schedule_of(self._schedulers)}
            report("job", batch=self._batch, skips=self._skips, rounding=self._rounding, **found)

    def _try(self, part: Callable[..., None], *arguments: Any) -> None:
        """Runs a part of the watch. If that fails the trial goes on, and the result says so."""
        try:
            part(*arguments)
        except Exception as error:
            report("job", problem=f"{type(error).__name__}: {error}"[:200])
            self._end()

    def _end(self) -> None:
        self._is_over = True
        self._first_step.close()
