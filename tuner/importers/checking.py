"""Builds a run from the values that a row states, and refuses a row that contradicts itself."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import ValidationError

from tuner.importers.cells import UNKNOWN, CellValues, plainly_says_oom, says_oom
from tuner.importers.headings import EACH, TOKENS_PER_S
from tuner.importers.numbers import UnreadableError
from tuner.spec.validation import problem_with
from tuner.tables.case_names import ACCUMULATION, NODES
from tuner.tables.rows import Run

_ROUNDING = 0.1  # the relative mismatch allowed between a rounded step time and a rounded rate


@dataclass(frozen=True)
class ImportedRun:
    """A run that was read from a table, a log or a study, and where it was found."""

    run: Run
    file: str
    line: int | None = None
    steps_s: tuple[float, ...] | None = None  # every step's time, if the run came from a log


@dataclass(frozen=True)
class Skipped:
    """A file, row or column that could not be read, and the reason."""

    file: str
    line: int | None
    reason: str
    is_a_column: bool = False  # True if a column was not understood, and no row was skipped

    def __str__(self) -> str:
        return f"{self.file}{f', line {self.line}' if self.line else ''}: {self.reason}"


def run_of(parts: Iterable[CellValues]) -> Run:
    """Merges the values of a row's cells into a checked run, or raises `UnreadableError`."""
    stated = _merged(parts)
    remark = str(stated.get("note", ""))
    if plainly_says_oom(remark):
        stated.setdefault("status", "oom")
    if unread := stated.pop(UNKNOWN, None):
        stated["note"] = "; ".join(filter(None, [remark, str(unread)]))
    figures = {name: float(v) for name, v in stated.items() if isinstance(v, int | float)}
    if nodes := figures.get(NODES):
        if "gpus_per_node" in figures:
            gpus = int(nodes * figures["gpus_per_node"])
            stated = _merged([stated, {"gpus": gpus}])
        elif "gpus" in figures and figures["gpus"] % nodes == 0:
            stated["gpus_per_node"] = int(figures["gpus"] // nodes)
    for rate in ("samples_per_s", TOKENS_PER_S):
        if figures.get(rate + EACH):
            figures[rate] = float(stated.setdefault(rate, figures[rate + EACH] * _gpus(stated)))
    if figures.get(TOKENS_PER_S) and figures.get("seq"):
        stated.setdefault("samples_per_s", figures[TOKENS_PER_S] / figures["seq"])
    try:
        run = Run.model_validate(stated)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UnreadableError(f"{detail['loc'][0]} {problem_with(detail)[:-1]}") from None
    _check_sizes(run, figures.get(ACCUMULATION))
    if not run.status and says_oom(remark):
        if run.has_run:
            raise UnreadableError(f"it has a speed, and its remark speaks of OOM: {remark!r}")
        run = run.model_copy(update={"status": "oom"})
    if not (run.status or run.has_run):
        lack = "tokens a second, and no sequence length" if TOKENS_PER_S in stated else None
        raise UnreadableError(f"it has {lack or 'no time, no throughput and no mark of failure'}")
    return _with_rates(run)


def _merged(parts: Iterable[CellValues]) -> CellValues:
    """Merges cells' values. Notes are joined, the worst status wins, and other conflicts raise."""
    whole: CellValues = {}
    for name, value in (item for part in parts for item in part.items()):
        before = whole.setdefault(name, value)
        if name in ("note", UNKNOWN) and before != value:
            whole[name] = f"{before}; {value}"
        elif name == "status":
            whole[name] = min(str(before), str(value), key=("oom", "failed", "ok").index)
        elif before != value:
            raise UnreadableError(f"it gives {name} as both {before} and {value}")
    return whole


def _gpus(stated: CellValues) -> float:
    """Returns the row's count of GPUs: the stated one, or the product of its parallel sizes."""
    if "gpus" in stated:
        return float(stated["gpus"])
    if not stated.keys() >= {"dp", "mp", "pp"}:
        raise UnreadableError("its rate is for one GPU, and it gives no count of GPUs")
    return math.prod(float(stated.get(name, 1)) for name in ("dp", "mp", "pp", "cp"))


def _check_sizes(run: Run, accumulation: float | None) -> None:
    """Raises unless the parallel sizes match the GPUs, and the batch sizes each other.

    `accumulation` is the number of micro-batches in a step, if the row states it.
    """
    sizes = {name: size for name in ("dp", "mp", "pp", "cp") if (size := getattr(run, name))}
    product = math.prod(sizes.values())
    is_whole = sizes.keys() >= {"dp", "mp", "pp"}
    if run.gpus and (product != run.gpus if is_whole else run.gpus % product):
        factors = " x ".join(f"{name} {size}" for name, size in sizes.items())
        raise UnreadableError(f"{factors} is {product}, and it has {run.gpus} GPUs")
    if run.gbs and run.mbs and run.dp:
        batch = f"dp {run.dp} x mbs {run.mbs}"
        if run.gbs % (run.dp * run.mbs):
            raise UnreadableError(f"gbs {run.gbs} is not a multiple of {batch}")
        if accumulation and run.gbs != run.dp * run.mbs * accumulation:
            raise UnreadableError(f"gbs {run.gbs} is not {batch} x {accumulation:g} micro-batches")


def _with_rates(run: Run) -> Run:
    """Derives step time and throughput from each other by gbs, and checks that they agree.

    A failed run loses its speed figures.
    """
    if not run.has_run:
        return run.model_copy(update={"step_s": None, "samples_per_s": None, "tflops": None})
    step_s, rate = run.step_s, run.samples_per_s
    if run.gbs and step_s and rate and abs(rate * step_s / run.gbs - 1) > _ROUNDING:
        raise UnreadableError(
            f"gbs {run.gbs} in {step_s:g} s is {run.gbs / step_s:.4g} samples/s, not {rate:g}"
        )
    if run.gbs:
        step_s, rate = step_s or (rate and run.gbs / rate), rate or (step_s and run.gbs / step_s)
    return run.model_copy(update={"status": "ok", "step_s": step_s, "samples_per_s": rate})
