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

from . import after_import, before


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
    """The same DataLoader with another batch size."""
    if "batch_size" not in values:
        return loader
    kept = "num_workers collate_fn pin_memory drop_last timeout worker_init_fn generator"
    kept += " prefetch_factor persistent_workers multiprocessing_context"
    options: dict[str, Any] = {name: getattr(loader, name) for name in kept.split()}
    if not isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset):
        options["sampler"] = loader.sampler
    return type(loader)(loader.dataset, values["batch_size"], **options)


def set_in_lightning(values: dict[str, Any]) -> None:
    """Sets the Trainer's accumulation, and rebuilds the loader that it trains on."""

    def patch(module: Any) -> None:
        fit = module.Trainer.fit

        @functools.wraps(fit)
        def fit_with(trainer: Any, model: Any, *given: Any, **named: Any) -> Any:
            named.update(zip(("train_dataloaders", "val_dataloaders", "datamodule"), given))  # noqa: B905
            own = trainer.accumulate_grad_batches
            trainer.accumulate_grad_batches = after = values.get("accumulate_grad_batches", own)
            for name in ("limit_train_batches", "val_check_interval"):  # in micro-batches
                if type(count := getattr(trainer, name)) is int:
                    setattr(trainer, name, count * after // own)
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


def set_in_loader(values: dict[str, Any]) -> None:
    """Sets how each DataLoader of this kind of dataset loads. Its batches stay the same."""

    def patch(module: Any) -> None:
        original = module.DataLoader.__iter__

        @functools.wraps(original)
        def iterate(loader: Any) -> Any:
            is_in_a_worker = module.get_worker_info() is not None
            if type(loader.dataset).__qualname__ == values["dataset"] and not is_in_a_worker:
                for name in ("num_workers", "pin_memory", "prefetch_factor"):
                    setattr(loader, name, values.get(name, getattr(loader, name)))
                loader.prefetch_factor = loader.prefetch_factor or (
                    2 if loader.num_workers else None
                )
            return original(loader)

        module.DataLoader.__iter__ = iterate

    after_import("torch.utils.data", patch)


def set_in_ddp(values: dict[str, Any]) -> None:
    """Has DDP reduce gradients only from a step's last micro-batch on, as `no_sync` would."""

    def patch(torch: Any) -> None:
        kind = torch.nn.parallel.DistributedDataParallel
        passes: dict[Any, int] = {}  # of each model, since the last step
        forward, unreduced = kind.forward, set()

        @functools.wraps(forward)
        def forward_with(model: Any, *given: Any, **named: Any) -> Any:
            if not (torch.is_grad_enabled() and model.require_backward_grad_sync):
                return forward(model, *given, **named)
            passes[model] = passes.get(model, 0) + 1
            if passes[model] >= values["micro_batches"] or model.static_graph:
                unreduced.discard(model)
                return forward(model, *given, **named)
            unreduced.add(model)
            with model.no_sync():
                return forward(model, *given, **named)

        def reduce(*_: Any, **__: Any) -> None:
            """A step may come early, as at an epoch's end. Its gradient is then reduced here."""
            for model in (each for each in passes if each in unreduced):
                for each in (x for x in model.parameters() if x.requires_grad):
                    is_used = torch.tensor(float(each.grad is not None), device=each.device)
                    torch.distributed.all_reduce(is_used, group=model.process_group)
                    if is_used:
                        each.grad = torch.zeros_like(each) if each.grad is None else each.grad
                        torch.distributed.all_reduce(each.grad, group=model.process_group)
                        each.grad /= model.process_group.size()
            unreduced.clear()
            passes.clear()

        kind.forward = forward_with
        sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(reduce)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            before(torch.nn.utils, name, reduce)
        before(torch.amp.GradScaler, "unscale_", reduce)

    after_import("torch", patch)


def set_in_model(values: dict[str, Any]) -> None:
    """Wraps `forward` of the model's class, so that its checkpoints and copies stay as they are."""

    def patch(torch: Any) -> None:
        convolve, wrapped = torch.nn.Conv2d.forward, set()

        def in_nhwc(layer: Any, input: Any) -> Any:
            # A script's evaluation has not been tried, and may `view` the result.
            is_due = input.ndim == 4 and torch.is_grad_enabled()
            return convolve(layer, input.to(memory_format=torch.channels_last) if is_due else input)

        def widened(output: Any) -> Any:
            return output.float() if output.dtype == torch.bfloat16 else output

        def wrap(module: Any, *_: Any, **__: Any) -> None:
            kind = type(module)
            if kind.__qualname__ != values["model"] or kind in wrapped:
                return
            wrapped.add(kind)
            forward = kind.forward

            @functools.wraps(forward)
            def forward_with(*given: Any, **named: Any) -> Any:
                device = "cuda" if torch.cuda.is_available() else "cpu"
                if not values.get("bf16") or torch.is_autocast_enabled(device):
                    return forward(*given, **named)
                with torch.autocast(device, torch.bfloat16):
                    output = forward(*given, **named)
                return torch.utils._pytree.tree_map_only(torch.Tensor, widened, output)

            kind.forward = torch.compile(forward_with) if values.get("compile") else forward_with

        if values.get("channels_last"):
            torch.nn.Conv2d.forward = in_nhwc
        if values.get("bf16") or values.get("compile"):
            before(torch.nn.Module, "__init__", wrap)

    after_import("torch", patch)


def set_in_optimizer(values: dict[str, Any]) -> None:
    """Has one of torch's optimizers run fused."""

    def patch(torch: Any) -> None:
        kind, init = (
            getattr(torch.optim, values["kind"]),
            getattr(torch.optim, values["kind"]).__init__,
        )

        @functools.wraps(init)
        def fused(*given: Any, **named: Any) -> None:
            init(*given, **{**named, "fused": True, "foreach": None})

        kind.__init__ = fused

    after_import("torch", patch)


def set_in_batches(values: dict[str, Any]) -> None:
    """Sorts the samples of each of the Trainer's steps by length, or lays them end to end."""

    def is_plain(batch: Any, size: int) -> bool:
        """True if it has a row for each sample, padded on the right."""
        torch, mask = sys.modules["torch"], batch.get("attention_mask")
        has_rows = all(torch.is_tensor(x) and x.ndim and len(x) == size for x in batch.values())
        return has_rows and getattr(mask, "ndim", 0) == 2 and bool((mask.int().diff() <= 0).all())

    def in_order(batches: list[Any]) -> list[Any]:
        torch, masks = sys.modules["torch"], [each["attention_mask"] for each in batches]
        padded = next((place for place, mask in enumerate(masks) if not mask.all()), None)
        if padded is None:
            return batches
        lengths, order = torch.cat([x.sum(1) for x in masks]).sort(descending=True, stable=True)
        size, widest = len(masks[0]), max(each.shape[1] for each in masks)
        multiple = 8 if all(each.shape[1] % 8 == 0 for each in masks) else 1
        widths = [-(-length // multiple) * multiple for length in lengths[::size].tolist()]
        for name in list(batches[0]):
            parts = [each[name] for each in batches]
            has_tokens = all(x.shape == mask.shape for x, mask in zip(parts, masks))  # noqa: B905
            if has_tokens:
                filler = parts[padded][masks[padded] == 0][0].item()
                pad = torch.nn.functional.pad
                parts = [pad(x, (0, widest - x.shape[1]), value=filler) for x in parts]
            for batch, rows, width in zip(batches, torch.cat(parts)[order].split(size), widths):  # noqa: B905
                batch[name] = rows[:, :width].contiguous() if has_tokens else rows
        return batches

    def end_to_end(batch: Any) -> Any:
        mask = batch["attention_mask"].bool()
        if {*batch} != {"input_ids", "attention_mask", "labels"} or batch["labels"].ndim != 2:
            return batch
        places = (mask.cumsum(1) - 1)[mask][None]
        labels = batch["labels"][mask][None].masked_fill(places == 0, -100)
        flat = {"input_ids": batch["input_ids"][mask][None], "labels": labels}
        return {**flat, "position_ids": places, "use_cache": False}  # a cache would join samples

    def patch(module: Any) -> None:
        original = module.Trainer.get_batch_samples

        @functools.wraps(original)
        def get_batch_samples(trainer: Any, *given: Any, **named: Any) -> Any:
            batches, count = original(trainer, *given, **named)
            if batches and all(is_plain(x, trainer.args.train_batch_size) for x in batches):
                batches = in_order(batches) if values.get("sort_by_length") else batches
                if values.get("padding_free"):
                    batches = [end_to_end(each) for each in batches]
            return batches, count

        module.Trainer.get_batch_samples = get_batch_samples

    after_import("transformers.trainer", patch)
