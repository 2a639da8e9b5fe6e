"""Builds a run from the values that a row states, and refuses a row that contradicts itself."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import ValidationError

from tuner.importers.cells import NAMED_GPUS, UNKNOWN, Stated, plainly_says_oom
from tuner.importers.figures import FAILURE, CellValues, says_oom
from tuner.importers.numbers import UnreadableError
from tuner.importers.vocabulary import EACH, IGNORED, TOKENS_PER_S
from tuner.spec.validation import problem_with
from tuner.tables.case_names import ACCUMULATION, NODES
from tuner.tables.rows import Run

_ROUNDING = 0.1  # the relative mismatch allowed between a rounded step time and a rounded rate
_JOINED_BY = {"note": "; ", UNKNOWN: "; "} | dict.fromkeys(("case", "model", "build"), " ")


@dataclass(frozen=True)
class ImportedRun:
    """A run that was read from a table, a log or a study, and where it was found."""

    run: Run
    file: str
    line: int | None = None
    steps_s: tuple[float, ...] | None = None  # every step's time, if the run came from a log
    headings: tuple[str, ...] = ()  # its table's, if it came from one


@dataclass(frozen=True)
class Skipped:
    """A file, table, row or column that could not be read, and the reason."""

    file: str
    line: int | None
    reason: str
    is_a_notice: bool = False  # True if it is about a column, and no row was skipped
    headings: tuple[str, ...] = ()  # those of its table

    def __str__(self) -> str:
        return f"{self.file}{f', line {self.line}' if self.line else ''}: {self.reason}"


def run_of(parts: Iterable[Stated]) -> Run:
    """Merges the values of a row's cells into a checked run, or raises `UnreadableError`."""
    stated = _merged(parts)
    if IGNORED in stated:
        raise UnreadableError(f"{stated[IGNORED]!r} is about other rows, and is no run")
    remark = str(stated.get("note", ""))
    if plainly_says_oom(remark):
        stated.setdefault("status", "oom")
    if unread := stated.pop(UNKNOWN, None):
        stated["note"] = "; ".join(filter(None, [remark, str(unread)]))
    stated = _with_gpus(stated)
    figures = {name: float(v) for name, v in stated.items() if isinstance(v, int | float)}
    gpus = _gpus(figures)
    for rate in ("samples_per_s", TOKENS_PER_S):
        if gpus and figures.get(rate + EACH):
            figures[rate] = float(stated.setdefault(rate, figures[rate + EACH] * gpus))
    if figures.get(TOKENS_PER_S) and figures.get("seq"):
        stated.setdefault("samples_per_s", figures[TOKENS_PER_S] / figures["seq"])
    try:
        run = Run.model_validate(stated)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UnreadableError(f"{detail['loc'][0]} {problem_with(detail)[:-1]}") from None
    _check_sizes(run, figures.get(ACCUMULATION))
    if not run.status and (says_oom(remark) or FAILURE.search(remark)):
        status, trouble = ("oom", "OOM") if says_oom(remark) else ("failed", "a failure")
        if run.has_run:
            raise UnreadableError(
                f"it has a speed, and its remark speaks of {trouble}: {remark!r}. "
                "Say which holds in a column status"
            )
        run = run.model_copy(update={"status": status})
    if not (run.status or run.has_run):
        raise UnreadableError(_lack(stated, gpus))
    return _with_rates(run)


def _lack(stated: CellValues, gpus: float | None) -> str:
    """Says why a row gives no speed."""
    if not gpus and any(name.endswith(EACH) for name in stated):
        return "its rate is for one GPU, and it gives no count of GPUs. Add a column gpus"
    if TOKENS_PER_S in stated:
        return "it has tokens a second, and no sequence length. Add a column seq"
    return "it has no time, no throughput and no mark of failure"


def _merged(parts: Iterable[Stated]) -> CellValues:
    """Merges cells' values. Texts are joined, the worst status wins, and other conflicts raise."""
    whole: CellValues = {}
    for name, value in (item for part in parts for item in part.items()):
        before = whole.setdefault(name, value)
        if name in _JOINED_BY and before != value:
            whole[name] = f"{before}{_JOINED_BY[name]}{value}"
        elif name == "status":
            whole[name] = min(str(before), str(value), key=("oom", "failed", "ok").index)
        elif before != value:
            raise UnreadableError(f"it gives {name} as both {before} and {value}")
    return whole


def _with_gpus(stated: CellValues) -> CellValues:
    """Adds the count of GPUs, or of those in a node, where the row's other counts give it."""
    nodes, gpus = int(stated.get(NODES, 0)), int(stated.get("gpus", 0))
    if nodes and "gpus_per_node" in stated:
        return _merged([stated, {"gpus": nodes * int(stated["gpus_per_node"])}])
    if nodes and gpus and gpus % nodes == 0:
        return stated | {"gpus_per_node": gpus // nodes}
    if NAMED_GPUS in stated and nodes <= 1:
        return {"gpus": stated[NAMED_GPUS]} | stated
    return stated


def _gpus(counts: dict[str, float]) -> float | None:
    """Returns the row's count of GPUs: the stated one, or the product of its parallel sizes."""
    if "gpus" in counts or not counts.keys() >= {"dp", "mp", "pp"}:
        return counts.get("gpus")
    return math.prod(counts.get(name, 1) for name in ("dp", "mp", "pp", "cp"))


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
    if run.gbs and run.mbs and not run.dp and run.gbs % run.mbs:
        raise UnreadableError(f"gbs {run.gbs} is not a multiple of mbs {run.mbs}")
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
