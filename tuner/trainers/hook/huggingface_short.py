"""Short steps in Hugging Face's Trainer: each runs only some of the micro-batches that it fetches.

The Trainer already averages a shorter step correctly, as an epoch's last step is one. The whole
step is still fetched, so that loading takes its true time and the inputs their true memory.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from . import say_whole_steps, settings, source_of

# What the Trainer's loop and its training step must contain.
_LOOP = (
    r"self\.get_batch_samples\(epoch_iterator, num_batches, ",
    r"self\.current_gradient_accumulation_steps = len\(batch_samples\)",
    r"do_sync_step = \(step \+ 1\) % (self\.)?args\.gradient_accumulation_steps == 0",
    r"loss = loss / self\.current_gradient_accumulation_steps",
    r"\[\"scale_wrt_gas\"\] = False",
)


class _Window(int):
    """A short step's accumulation count, which takes remainders from that step's beginning.

    The loop finds a step's ends by `micro-batches so far % gradient_accumulation_steps`.
    """

    start = 0

    def __rmod__(self, micro_batches: int) -> int:
        return (micro_batches - self.start) % int(self)


class ShortSteps:
    """Shortens the steps of a Trainer, or says why it cannot and leaves them whole."""

    def __init__(self, trainer: Any, base: type, is_split: bool) -> None:
        self._trainer, self._base, self._is_split = trainer, base, is_split
        self._fetch = getattr(trainer, "get_batch_samples", None)
        self._whole = trainer.args.gradient_accumulation_steps
        self._epoch: Iterator[Any] | None = None
        self._ran = self._applied = 0  # micro-batches in this epoch; steps in all
        self.left_out: list[Any] = []  # of this step's micro-batches
        if self._fetch:
            trainer.get_batch_samples = self._begin
        else:
            say_whole_steps("this transformers has another training loop")

    def end_step(self, is_applied: bool) -> None:
        """Gives the Trainer its own accumulation count back."""
        self._trainer.args.gradient_accumulation_steps = self._whole
        self._applied += is_applied
        self.left_out = []

    def _begin(self, *positional: Any, **named: Any) -> Any:
        """Decides at the first step, since only then does the engine exist."""
        why = _why_whole(self._trainer, self._base)
        if why:
            say_whole_steps(why)
        self._trainer.get_batch_samples = self._fetch if why else self._fetch_some
        return self._trainer.get_batch_samples(*positional, **named)

    def _fetch_some(self, epoch: Iterator[Any], whole: int, device: Any) -> Any:
        assert self._fetch
        if epoch is not self._epoch:
            self._epoch, self._ran = epoch, 0
        batches, (few, many) = list(islice(epoch, whole)), settings["short_counts"]
        # A step of one micro-batch has no gradients beside its activations, so warm-up runs many.
        timed = self._applied - settings["warmup_steps"]
        count = min(few if timed > 0 and timed % 2 else many, len(batches))
        chosen = typical(self._sizes(batches, whole, device), count, with_largest=timed < 0)
        self.left_out = [each for place, each in enumerate(batches) if place not in chosen]
        if count:
            window = self._trainer.args.gradient_accumulation_steps = _Window(count)
            window.start, self._ran = self._ran, self._ran + count
        return self._fetch(iter([batches[place] for place in chosen]), count, device)

    def _sizes(self, batches: Sequence[Any], whole: int, device: Any) -> list[int]:
        """Each micro-batch's size: the largest of all ranks', if they wait for it in each."""
        trainer, torch = self._trainer, sys.modules["torch"]
        sizes = [_size(each) for each in batches]
        plugin = trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin
        waits = self._is_split or trainer.is_fsdp_enabled or (plugin and plugin.zero_stage >= 2)
        if not waits or trainer.args.world_size == 1:
            return sizes
        shared = torch.tensor(sizes + [0] * (whole - len(sizes)), device=device)
        torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
        return list(shared.tolist()[: len(sizes)])


def typical(sizes: Sequence[int], count: int, with_largest: bool) -> list[int]:
    """The places of `count` sizes whose mean is near that of all, from the smallest up.

    Where lengths are uneven, a few micro-batches taken by chance would say little of the rest.
    `with_largest` trades one of them for the largest, which sets the peak of memory.
    """
    chosen: list[int] = []
    left, mean = list(range(len(sizes))), sum(sizes) / max(1, len(sizes))
    for turn in range(1, count + 1):
        wanted = turn * mean - sum(sizes[place] for place in chosen)
        gaps = [abs(sizes[place] - wanted) for place in left]
        chosen.append(left.pop(gaps.index(min(gaps))))
    if with_largest and chosen and (largest := sizes.index(max(sizes))) not in chosen:
        chosen[-1] = largest
    return sorted(chosen, key=sizes.__getitem__)


def _size(batch: Any) -> int:
    """A micro-batch's tokens with their padding, or else the elements of all its tensors."""
    named = dict(batch.items()) if hasattr(batch, "items") else {}
    values = [named["input_ids"]] if "input_ids" in named else named.values()
    return sum(each.numel() for each in values if hasattr(each, "numel"))


def _why_whole(trainer: Any, base: Any) -> str | None:
    """The reason that a short step might not be a true part of a whole one, if there is any."""
    loop = getattr(base, "_run_epoch", base._inner_training_loop)
    text = source_of(loop) + source_of(base.training_step)
    if not all(re.search(pattern, text) for pattern in _LOOP):
        return "this transformers has another training loop"
    # GRPO and its like generate for a whole step at once.
    for kind in inspect.getmro(type(trainer)):
        is_added = kind not in inspect.getmro(base) and any(map(callable, vars(kind).values()))
        if is_added and not (text := source_of(kind)):
            return f"the source of {kind.__name__} cannot be read"
        if is_added and re.search(r"\.(gradient_accumulation_steps|steps_per_generation)\b", text):
            return f"{kind.__name__} counts its micro-batches itself"
    if trainer.is_deepspeed_enabled:
        backward = trainer.accelerator.deepspeed_engine_wrapped.backward
        if "set_gradient_accumulation_boundary" not in source_of(backward):
            return "this accelerate lets DeepSpeed count the micro-batches"
    return None
