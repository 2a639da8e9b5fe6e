"""Sets, through a library's own objects, what a script has in its code.

adapters/overrides.py copies the functions that a launch needs into one `sitecustomize`, which a
trial and its export both carry. So each function may use only those that are copied with it.
"""

from __future__ import annotations

import functools
import itertools
import sys
from pathlib import Path
from typing import Any

from . import after_import


def set_in_transformers(values: dict[str, Any]) -> None:
    """Sets these fields of the Trainer's arguments."""
    batch = ("per_device_train_batch_size", "gradient_accumulation_steps")
    same = ("gradient_checkpointing", "activation_checkpointing")

    def assign(args: Any, names: Any) -> None:
        for name in names:
            value = values[name]
            value = str(Path(__file__).with_name(value["file"])) if type(value) is dict else value
            for each in same if name in same else [name]:
                if hasattr(args, each):
                    setattr(args, each, value)

    def patch_arguments(module: Any) -> None:
        original = module.TrainingArguments.__post_init__

        def post_init(args: Any) -> None:
            # The batch is set last, so that what the script derives from it stays as it is.
            assign(args, [name for name in values if name not in batch or "deepspeed" in values])
            original(args)

        module.TrainingArguments.__post_init__ = post_init

    def patch_trainer(module: Any) -> None:
        def new(cls: type, *given: Any, **named: Any) -> Any:
            for each in (*given, *named.values()):
                if isinstance(each, module.TrainingArguments):
                    assign(each, [name for name in values if name in batch])
            return object.__new__(cls)

        module.Trainer.__new__ = staticmethod(new)

    after_import("transformers.training_args", patch_arguments)
    after_import("transformers.trainer", patch_trainer)


def rebuilt(loader: Any, values: dict[str, Any]) -> Any:
    """The same DataLoader with another batch size, or other workers."""
    changes: dict[str, Any] = {
        name: values[name] for name in ("batch_size", "num_workers") if name in values
    }
    if not changes:
        return loader
    kept = "batch_size num_workers collate_fn pin_memory drop_last timeout worker_init_fn generator"
    kept += " prefetch_factor persistent_workers multiprocessing_context"
    options: dict[str, Any] = {name: getattr(loader, name) for name in kept.split()}
    if not isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset):
        options["sampler"] = loader.sampler
    return type(loader)(loader.dataset, **{**options, **changes})


def set_in_lightning(values: dict[str, Any]) -> None:
    """Sets the Trainer's accumulation, and rebuilds the loader that it trains on."""

    def patch(module: Any) -> None:
        fit = module.Trainer.fit

        @functools.wraps(fit)
        def fit_with(trainer: Any, model: Any, *given: Any, **named: Any) -> Any:
            named.update(zip(("train_dataloaders", "val_dataloaders", "datamodule"), given))  # noqa: B905
            before = trainer.accumulate_grad_batches
            trainer.accumulate_grad_batches = after = values.get("accumulate_grad_batches", before)
            for name in ("limit_train_batches", "val_check_interval"):  # in micro-batches
                if type(count := getattr(trainer, name)) is int:
                    setattr(trainer, name, count * after // before)
            source = named.get("train_dataloaders") or named.get("datamodule") or model
            if hasattr(source, "train_dataloader"):
                original = source.train_dataloader

                @functools.wraps(original)
                def train_dataloader() -> Any:
                    caller = sys._getframe(1).f_globals["__name__"]
                    is_lightning = caller.startswith(("lightning.", "pytorch_lightning."))
                    return rebuilt(original(), values) if is_lightning else original()

                source.train_dataloader = train_dataloader
            else:
                named["train_dataloaders"] = rebuilt(source, values)
            return fit(trainer, model, *given[3:], **named)

        module.Trainer.fit = fit_with

    after_import("lightning.pytorch.trainer.trainer", patch)
    after_import("pytorch_lightning.trainer.trainer", patch)


def set_in_accelerate(values: dict[str, Any]) -> None:
    """Sets the Accelerator's accumulation, and rebuilds the loader that it trains on."""

    def patch(module: Any) -> None:
        prepare, places = module.Accelerator.prepare_data_loader, itertools.count()

        @functools.wraps(prepare)
        def prepare_with(accelerator: Any, data_loader: Any, *given: Any, **named: Any) -> Any:
            if next(places) == values["loader"]:  # its place among those that are prepared
                data_loader = rebuilt(data_loader, values)
                if "gradient_accumulation_steps" in values:
                    accelerator.gradient_accumulation_steps = values["gradient_accumulation_steps"]
            return prepare(accelerator, data_loader, *given, **named)

        module.Accelerator.prepare_data_loader = prepare_with

    after_import("accelerate.accelerator", patch)
