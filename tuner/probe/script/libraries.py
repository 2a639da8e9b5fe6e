"""What a script's loader is like, and which library runs its loop."""

from __future__ import annotations

import functools
import math
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from .. import after_import, before, leave, report

_GENERATORS = ("Random", "RandomState", "Generator", "generator")
seen: dict[str, Any] = {}
_prepared: list[bool] = []  # whether each loader that accelerate has prepared can be rebuilt
_fitting: list[Any] = []  # Lightning's Trainer


def install() -> None:
    """Registers the patches."""
    after_import("torch.utils.data", lambda m: before(m.DataLoader, "__iter__", _note_loader))
    after_import(
        "torchdata.stateful_dataloader",
        lambda m: before(m.StatefulDataLoader, "__iter__", _note_loader),
    )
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


def _note_loader(loader: Any) -> None:
    """The last loader to start before the first step is the one that the script trains on."""
    place, dataset = getattr(loader, "tune_place", None), loader.dataset
    seen["loader"] = {
        "batch_size": loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        "num_workers": loader.num_workers,
        "pin_memory": loader.pin_memory,
        "dataset": type(dataset).__qualname__,
        "is_stream": is_stream(dataset),
        "is_plain": _is_plain(loader) if place is None else _prepared[place],
        "place": place,
    }


def is_stream(dataset: Any) -> bool:
    """True if workers would repeat its samples: it iterates, or draws from its own generator."""
    own = getattr(dataset, "__dict__", {})
    if any(type(each).__name__ in _GENERATORS for each in own.values()):
        return True
    wrapped = [
        each for each in (own.get("dataset"), *(own.get("datasets") or ())) if each is not None
    ]
    iterable = sys.modules["torch"].utils.data.IterableDataset
    return isinstance(dataset, iterable) or any(map(is_stream, wrapped))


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
