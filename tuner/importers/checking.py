"""Builds a run from the values that a row states, and refuses a row that contradicts itself."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.importers.cells import NAMED_GPUS, UNKNOWN, Stated
from tuner.importers.figures import FAILURE, CellValues, says_oom
from tuner.importers.vocabulary import EACH, IGNORED, TOKENS_PER_S
from tuner.spec.units import counted
from tuner.tables.case_names import ACCUMULATION, NODES
from tuner.tables.rows import Run, UnreadableError, validated

_ROUNDING = 0.1  # the relative mismatch allowed between a rounded step time and a rounded rate
# OOM in a remark marks the row only if it opens a clause and no condition follows.
_PLAIN_OOM = re.compile(
    r"(?i)(?:^|; )[\W\d]*(?:(?:cuda|gpu|went|ran|got|hit|then) )*(?:OOM|out.of.memory)"
    r"(?![a-z]| (?:with|without|if|when|unless|fixed)\b)"
)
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
    stated["note"] = "; ".join(filter(None, [remark, str(stated.get(UNKNOWN, ""))]))
    run = validated(Run, _with_gpus(stated))
    gpus = _checked_gpus(run)
    _check_batch(run, int(stated.get(ACCUMULATION, 0)))
    tokens_per_s = _of_all_gpus(stated, TOKENS_PER_S, gpus)
    rate = _of_all_gpus(stated, "samples_per_s", gpus) or (run.seq and tokens_per_s / run.seq)
    run = run.model_copy(update={"samples_per_s": rate or None})
    status = run.status or _status_in(remark, has_a_speed=run.has_run)
    if not (status or run.has_run):
        raise UnreadableError(_lack(stated, gpus))
    run = run.model_copy(update={"status": status or "ok"})
    if run.has_run:
        return _with_rates(run)
    return run.model_copy(update=dict.fromkeys(("step_s", "samples_per_s", "tflops")))


def _of_all_gpus(stated: CellValues, rate: str, gpus: int) -> float:
    """Returns a rate as it is stated, or else that of each GPU times their count; or else 0."""
    return float(stated.get(rate, 0)) or float(stated.get(rate + EACH, 0)) * gpus


def _status_in(remark: str, *, has_a_speed: bool) -> str | None:
    """Returns the failure that a remark states. Raises if the row's speed leaves that in doubt."""
    if _PLAIN_OOM.search(remark):
        return "oom"
    status = "oom" if says_oom(remark) else "failed" if FAILURE.search(remark) else None
    if status and has_a_speed:
        raise UnreadableError(
            f"it has a speed, and its remark speaks of {'OOM' if status == 'oom' else 'a failure'}"
            f": {remark!r}. Say which holds in a column status"
        )
    return status


def _lack(stated: CellValues, gpus: int) -> str:
    """Says why a row gives no speed."""
    if not gpus and any(name.endswith(EACH) for name in stated):
        return "its rate is for one GPU, and it gives no count of GPUs. Add a column gpus"
    if any(name.startswith(TOKENS_PER_S) for name in stated):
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


def _checked_gpus(run: Run) -> int:
    """Returns the count of GPUs, or 0 if it is not known. Raises unless the parallel sizes fit."""
    sizes = {name: size for name in ("dp", "mp", "pp", "cp") if (size := getattr(run, name))}
    product = math.prod(sizes.values())
    is_whole = sizes.keys() >= {"dp", "mp", "pp"}
    if run.gpus and (product != run.gpus if is_whole else run.gpus % product):
        factors = " x ".join(f"{name} {size}" for name, size in sizes.items())
        raise UnreadableError(f"{factors} is {product}, and it has {counted(run.gpus, 'GPU')}")
    return run.gpus or (product if is_whole else 0)


def _check_batch(run: Run, accumulation: int) -> None:
    """Raises unless the batch sizes agree. `accumulation` is a step's micro-batches, or 0."""
    if not (run.gbs and run.mbs):
        return
    batch = f"dp {run.dp} x mbs {run.mbs}" if run.dp else f"mbs {run.mbs}"
    if run.gbs % ((run.dp or 1) * run.mbs):
        raise UnreadableError(f"gbs {run.gbs} is not a multiple of {batch}")
    if run.dp and accumulation and run.gbs != run.dp * run.mbs * accumulation:
        raise UnreadableError(f"gbs {run.gbs} is not {batch} x {accumulation} micro-batches")


def _with_rates(run: Run) -> Run:
    """Derives step time and throughput from each other by gbs, and checks that they agree."""
    step_s, rate = run.step_s, run.samples_per_s
    if run.gbs and step_s and rate and abs(rate * step_s / run.gbs - 1) > _ROUNDING:
        raise UnreadableError(
            f"gbs {run.gbs} in {step_s:g} s is {run.gbs / step_s:.4g} samples/s, not {rate:g}"
        )
    if run.gbs:
        step_s, rate = step_s or (rate and run.gbs / rate), rate or (step_s and run.gbs / step_s)
    return run.model_copy(update={"step_s": step_s, "samples_per_s": rate})
