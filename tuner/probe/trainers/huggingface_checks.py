"""The same-job checks that need a Trainer's own step: the worst batch, and a test of neighbours.

They run once, in the second step, which has the optimizer's state and is never timed. Every rank
makes the same passes, as sharded weights need, and none changes the step's gradient.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from .. import report
from ..job import checks

_SCAN_S = 1.0  # for the longest sample of a dataset that is not a table
_ROWS_AT_ONCE = 10_000
_SEPARATE = 2e-5  # of the loss: what fp32's rounding leaves of a second difference
_SEPARATE_WITH_EXPERTS = 1e-3  # an expert's kernel, and so its rounding, follows its load
_Loss = Callable[[Mapping[str, Any]], Any]


def report_plan(trainer: Any, loader: Any) -> None:
    """Reports the run that the Trainer plans, which its optimizer does not show."""
    args, plan = trainer.args, {"planned number of steps": [trainer.state.max_steps]}
    with suppress(TypeError):  # a stream has no length
        plan["steps in an epoch"] = [len(loader) / args.gradient_accumulation_steps]
    settings = {"clipping": [args.max_grad_norm or 0], "number of epochs": [args.num_train_epochs]}
    report("job", schedule=plan, settings=settings)


class Extras:
    """The extra passes beside the last micro-batch of a step."""

    def __init__(self, trainer: Any, stated_length: int | None, evaluates: bool) -> None:
        self._trainer, self._torch = trainer, sys.modules["torch"]
        self._config = getattr(trainer.model, "config", None)
        stated = (getattr(trainer.args, name, None) for name in ("max_length", "max_seq_length"))
        self._stated = stated_length or next(filter(None, stated), None)
        self._evaluates = evaluates or trainer.eval_dataset is not None

    def run(self, step: Callable[[Any], Any], inputs: Any) -> Any:
        """Runs the checks, and then `step` on the micro-batch itself."""
        trainer, worst = self._trainer, inputs
        # An image's placeholders must match its pixels, so such text cannot be stretched or moved.
        has_images = any(hasattr(self._config, f"image_token_{end}") for end in ("id", "index"))
        if has_images or not isinstance(inputs, Mapping):
            return step(inputs)
        if checks["tries_worst"]:
            worst = self._try_the_longest(step, inputs)
        compute_loss = trainer.compute_loss

        def check_and_compute(model: Any, prepared: Any, *more: Any, **named: Any) -> Any:
            del trainer.compute_loss
            with self._apart():
                if checks["tests_neighbours"] and trainer.args.train_batch_size > 1:
                    self._test(lambda x: compute_loss(model, dict(x), *more, **named), prepared)
                if checks["tries_worst"] and self._evaluates:
                    self._evaluate(model, lambda x: compute_loss(model, dict(x)), worst)
            return compute_loss(model, prepared, *more, **named)

        trainer.compute_loss = check_and_compute
        return step(inputs)

    def _try_the_longest(self, step: Callable[[Any], Any], inputs: Mapping[str, Any]) -> Any:
        """Trains on the micro-batch at the longest length, with no weight in the loss."""
        trainer, accelerator, ids = (
            self._trainer,
            self._trainer.accelerator,
            inputs.get("input_ids", ()),
        )
        if getattr(ids, "ndim", 0) != 2:
            return inputs
        length, size = self._longest(), trainer.args.train_batch_size
        is_flat = len(ids) == 1 and "position_ids" in inputs and "attention_mask" not in inputs
        width = max(length * (size if is_flat else 1), ids.shape[1])
        worst = _stretched(inputs, width, length if is_flat else None)
        is_longer = self._torch.tensor(float(width > ids.shape[1]), device=accelerator.device)
        rows, each = (size, width // size) if is_flat else (len(ids), width)
        case = f"a micro-batch of {rows} x {each:,} tokens"
        if not accelerator.reduce(is_longer, "sum"):
            report("job", survived={"longest": case} if length else {})
            return inputs
        with _trying("longest", case):
            backward, accelerator.sync_gradients = accelerator.backward, False
            accelerator.backward = lambda loss, **named: backward(0 * loss, **named)
            try:
                with self._same_noise():
                    step(dict(worst))
            finally:
                accelerator.backward, accelerator.sync_gradients = backward, True
            if trainer.args.gradient_accumulation_steps == 1 and not trainer.is_deepspeed_enabled:
                trainer.model.zero_grad()  # such a job holds no gradient in its forward pass
        return worst

    def _longest(self) -> int:
        """The stated length of a sample, or else that of the data's longest; 0 if it is unknown."""
        length, data = self._stated, self._trainer.train_dataset
        with suppress(Exception), self._same_noise():
            length = (
                length or self._trainer.data_collator([_largest_row(data)])["input_ids"].shape[1]
            )
        return int(min(length or 0, getattr(self._config, "max_position_embeddings", 0) or 2**31))

    def _evaluate(self, model: Any, loss_of: _Loss, worst: Mapping[str, Any]) -> None:
        """Runs a batch of the evaluation's size, which no layout changes."""
        args, torch = self._trainer.args, self._torch
        times = args.eval_batch_size / args.train_batch_size
        batch = dict(worst)
        for name, each in worst.items():
            if torch.is_tensor(each) and each.ndim and len(each) % args.train_batch_size == 0:
                batch[name] = each[torch.arange(round(times * len(each))) % len(each)]
        with _trying("evaluation", f"an evaluation batch of {args.eval_batch_size}"):
            model.eval()
            try:
                loss_of(batch)
            finally:
                model.train()

    def _test(self, loss_of: _Loss, inputs: Mapping[str, Any]) -> None:
        """Reports whether the first and the last sample affect each other's gradient.

        If they do not, the loss is a sum of a part for each, and its second difference is zero.
        Only values move, so that shapes, masks and kernels stay the same.
        """
        torch = self._torch
        names = [
            name
            for name, each in inputs.items()
            if torch.is_tensor(each) and each.ndim > 1 and len(each) > 1
            if "input_ids" in name or (each.is_floating_point() and "mask" not in name)
        ]

        def loss_with(first: int, last: int) -> Any:
            moved = {name: inputs[name].clone() for name in names}
            for name, each in moved.items():
                each[0], each[-1] = inputs[name][first], inputs[name][last]
            with self._same_noise():
                return loss_of({**inputs, **moved})

        with suppress(Exception):
            losses = [loss_with(*rows) for rows in ((0, -1), (-1, 0), (0, 0), (-1, -1))]
            a, b, c, d = (each.item() for each in losses)
            kinds = {type(each).__name__.lower() for each in self._trainer.model.modules()}
            has_experts = any("expert" in kind or "moe" in kind for kind in kinds)
            least = _SEPARATE_WITH_EXPERTS if has_experts else _SEPARATE
            least = max(least, 4 * torch.finfo(losses[0].dtype).eps) * max(map(abs, (a, b, c, d)))
            if names and len({a, b, c, d}) > 1:
                report("job", neighbours="its loss or its model" * (abs(a + b - c - d) > least))

    def _same_noise(self) -> Any:
        """Leaves the random generators as it found them."""
        device = self._trainer.args.device
        return self._torch.random.fork_rng([device] if device.type == "cuda" else [])

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """Passes with no gradient, for which nothing is compiled anew."""
        torch = self._torch
        stance = getattr(torch.compiler, "set_stance", nullcontext)
        with torch.no_grad(), self._same_noise(), stance("force_eager"):
            yield
        torch.clear_autocast_cache()  # it holds weights that were cast with no gradient


@contextmanager
def _trying(name: str, case: str) -> Iterator[None]:
    """Reports a worst case. Lack of memory ends the trial, and another error leaves it untried."""
    report("job", trying=case)
    try:
        yield
    except Exception as error:
        if "memory" in f"{type(error).__name__} {error}".lower():
            raise
        report("job", trying=None)
    else:
        report("job", trying=None, survived={name: case})


def _stretched(inputs: Mapping[str, Any], width: int, each: int | None) -> dict[str, Any]:
    """The batch with its columns repeated. `each` is a sample's length, if they lie end to end."""
    torch, ids, found = sys.modules["torch"], inputs["input_ids"], dict(inputs)
    columns = torch.arange(width, device=ids.device)
    for name, value in inputs.items():
        if torch.is_tensor(value) and value.shape[:2] == ids.shape:
            found[name] = value[:, (columns % ids.shape[1]).to(value.device)]
    if "position_ids" in found:
        found["position_ids"] = (columns % (each or width)).repeat(len(ids), 1)
    if "cu_seq_lens_q" in found and each:
        ends = torch.cat([columns[::each], columns[-1:] + 1]).int()
        found.update(cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=each, max_length_k=each)
    if getattr(found.get("attention_mask"), "ndim", 0) == 2:
        found["attention_mask"] = torch.ones_like(found["attention_mask"])
        found["attention_mask"][1:, -1] = 0  # with padding, attention may need a whole mask
    return found


def _largest_row(data: Any) -> Any:
    """The dataset's row with the most tokens or text. Of a slow dataset, only a part is read."""
    if "input_ids" in (getattr(data, "column_names", None) or ()):
        compute = __import__("pyarrow.compute").compute
        parts = data.select_columns("input_ids").with_format("arrow").iter(_ROWS_AT_ONCE)
        lengths = [compute.list_value_length(each["input_ids"]).to_numpy() for each in parts]
        return data[int(sys.modules["numpy"].concatenate(lengths).argmax())]
    largest, most, ends_at = None, -1, time.monotonic() + _SCAN_S
    for place in range(len(data)):
        row = data[place]
        sized = [x for x in row.values() if isinstance(x, Sized) and getattr(x, "ndim", 1) != 0]
        size = sum(map(len, sized))
        if size > most:
            largest, most = row, size
        if time.monotonic() > ends_at:
            break
    return largest
