"""What a script's loader is like, and which library runs its loop."""

from __future__ import annotations

import functools
import math
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from .. import after_import, before, leave, report

seen: dict[str, Any] = {}
waits_s: list[float] = []  # for each batch since the last step
_prepared: list[bool] = []  # whether each loader that accelerate has prepared can be rebuilt
_fitting: list[Any] = []  # Lightning's Trainer


def install() -> None:
    """Registers the patches."""
    after_import("torch.utils.data", lambda m: _patch_loader(m.DataLoader))
    after_import("torchdata.stateful_dataloader", lambda m: _patch_loader(m.StatefulDataLoader))
    after_import("accelerate.accelerator", _patch_accelerate)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(
            f"{package}.trainer.trainer", lambda m: before(m.Trainer, "fit", _of_lightning)
        )
    after_import("transformers.trainer", lambda m: before(m.Trainer, "train", _of_transformers))
    after_import("ray", lambda m: before(m, "init", lambda *_, **__: refuse("ray")))
    after_import("torch.multiprocessing.spawn", lambda m: before(m, "start_processes", _spawns))


def refuse(why: str) -> NoReturn:
    """Ends a script that tune cannot watch. The adapter has the words for `why`."""
    report("job", watched={"refusal": why})
    leave(1)


def plan() -> dict[str, list[float]]:
    """The lengths that Lightning counts in micro-batches, as optimizer steps."""
    found = {}
    for trainer in _fitting:
        found["steps in an epoch"] = trainer.num_training_batches / trainer.accumulate_grad_batches
        between = getattr(trainer, "val_check_batch", None) or math.inf
        found["steps in a span between validations"] = between / trainer.accumulate_grad_batches
    return {name: [steps] for name, steps in found.items()}


def _spawns(function: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
    if nprocs > 1 or "RANK" in os.environ:
        refuse("spawn")


def _is_plain(loader: Any) -> bool:
    """True if a loader with another batch size can be built from its attributes."""
    data = sys.modules["torch"].utils.data
    return type(loader) is data.DataLoader and loader.batch_size is not None


def _patch_loader(kind: Any) -> None:
    """The last loader to start before the first step is the one that the script trains on."""
    original, timed = kind.__iter__, set()

    @functools.wraps(original)
    def iterate(loader: Any) -> Any:
        place = getattr(loader, "tune_place", None)
        seen["loader"] = {
            "batch_size": loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
            "num_workers": loader.num_workers,
            "is_stream": isinstance(
                loader.dataset, sys.modules["torch"].utils.data.IterableDataset
            ),
            "is_plain": _is_plain(loader) if place is None else _prepared[place],
            "place": place,
        }
        iterator = original(loader)
        if type(iterator) not in timed:
            timed.add(type(iterator))
            _time_each_batch(type(iterator))
        return iterator

    kind.__iter__ = iterate


def _time_each_batch(kind: Any) -> None:
    original = kind.__next__

    def next_batch(iterator: Any) -> Any:
        began = time.perf_counter()
        batch = original(iterator)
        waits_s.append(time.perf_counter() - began)
        return batch

    kind.__next__ = next_batch


def _patch_accelerate(module: Any) -> None:
    prepare = module.Accelerator.prepare_data_loader

    @functools.wraps(prepare)
    def prepare_and_note(accelerator: Any, data_loader: Any, *given: Any, **named: Any) -> Any:
        prepared = prepare(accelerator, data_loader, *given, **named)
        getattr(prepared, "base_dataloader", prepared).tune_place = len(_prepared)
        _prepared.append(_is_plain(data_loader))
        return prepared

    def accumulates(accelerator: Any, *_: Any) -> None:
        seen.setdefault("library", "accelerate")

    def measured(*_: Any) -> None:
        caller = Path(sys._getframe(2).f_code.co_filename)
        if "site-packages" not in caller.parts:  # the script may count its steps by it
            seen["reads_length"] = True

    module.Accelerator.prepare_data_loader = prepare_and_note
    before(module.Accelerator, "accumulate", accumulates)
    before(sys.modules["accelerate.data_loader"].DataLoaderShard, "__len__", measured)


def _of_lightning(trainer: Any, model: Any, *_: Any, **__: Any) -> None:
    _fitting[:] = [trainer]
    if model.automatic_optimization:
        seen["library"] = "lightning"


def _of_transformers(*_: Any, **__: Any) -> None:
    seen["library"] = "transformers"
