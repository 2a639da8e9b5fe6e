"""Runs, gathered into the sides and the cases of a comparison.

A side is one of the things compared: a source (a study or a table), or a build (a software variant,
such as `nightly`). A case is one model and layout, which several sides may have run.
"""

import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from tuner.errors import InputError
from tuner.knobs.layout import CORE
from tuner.records import standard_error
from tuner.tables.case_names import name_of
from tuner.tables.rows import MODEL_COLUMNS, SIZE_COLUMNS, Run

_OUTCOME = ("status", "step_s", "step_error", "samples_per_s", "tflops", "source", "note", "sweep")
_SETTINGS = [name for name in Run.model_fields if name not in _OUTCOME and name[:4] != "mem_"]


@dataclass(frozen=True)
class Cell:
    """A summary of one side's runs of one case."""

    status: str
    step_s: float | None = None
    samples_per_s: float | None = None
    peak_mib: float | None = None
    error: float | None = None  # the standard error of its speed as a share, if anything shows it
    source: str = ""

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Cell":
        """Summarises one or more runs by their median speed and highest memory peak.

        Extrapolated runs count only if no other ran. If none ran, it has the last run's status.
        """
        good = [run for run in runs if run.has_run]
        good = [run for run in good if run.source != "extrapolated"] or good
        if not good:
            return cls(runs[-1].status or "failed")
        errors = [run.step_error for run in good if run.step_error]
        error = statistics.median(errors) / math.sqrt(len(good)) if errors else None
        rates = [run.samples_per_s for run in good if run.samples_per_s]
        times = [run.step_s for run in good if run.step_s]
        if len(repeats := max(rates, times, key=len)) > 1:
            error = max(error or 0, standard_error(repeats))
        step_s, rate = (statistics.median(each) if each else None for each in (times, rates))
        peak_mib = max(filter(None, (run.peak_mib for run in good)), default=None)
        return cls("ok", step_s, rate, peak_mib, error, good[0].source)


@dataclass(frozen=True)
class ComparedCase:
    """One model and layout, with each side's result for it."""

    name: str
    cells: Mapping[str, Cell]  # by side; one that lacks the case is missing


def sides_of(sources: Mapping[str, Sequence[Run]], builds: Sequence[str]) -> dict[str, list[Run]]:
    """Groups the runs into sides, by name. Raises `InputError` if there are fewer than two.

    `sources` has each source's runs under its name. `builds` names those to keep; empty keeps all.
    Each build is a side, unless several sources all share one: then each source is. Runs with no
    build take their source's name.
    """
    known = list(dict.fromkeys(run.build for runs in sources.values() for run in runs))
    chosen = [_build_named(name, known) for name in builds] or known
    own = [{run.build for run in runs} & set(chosen) for runs in sources.values()]
    by_source = len(sources) > 1 and bool(set.intersection(*own))
    sides: dict[str, list[Run]] = {}
    pairs = [(source, build) for source in sources for build in chosen]
    if builds and not by_source:
        pairs.sort(key=lambda pair: chosen.index(pair[1]))
    for source, build in pairs:
        for run in (run for run in sources[source] if run.build == build):
            side = source if by_source or not build else build
            kept = run if by_source else run.model_copy(update={"build": ""})
            sides.setdefault(side, []).append(kept)
    if len(sides) < 2:
        raise InputError(
            f"{', '.join(sources)} has only one side. Give a second study or table, or a table "
            "with several builds."
        )
    return sides


def cases_of(sides: Mapping[str, Sequence[Run]]) -> list[ComparedCase]:
    """Matches the sides' runs into cases, in order of first appearance.

    Raises `InputError` if it is not clear that a side's runs of one case are repeats.
    """
    key = _key_for(sides)
    alike = [runs for by_side in _grouped(sides, key) for runs in by_side.values() if runs[1:]]
    apart = [name for name in _SETTINGS if any(_differ_in(name, runs) for runs in alike)]
    cases = []
    for by_side in _grouped(sides, lambda run: (key(run), *(getattr(run, n) for n in apart))):
        first = next(iter(by_side.values()))[0]
        labels = [first.build, *(f"{n}={v}" for n in apart if (v := getattr(first, n)) is not None)]
        name = name_of(first) + "".join(f" [{label}]" for label in labels if label)
        for side, runs in by_side.items():
            _refuse_unless_repeats(runs, f"{side}: the rows for {name}")
        cases.append(ComparedCase(name, {side: Cell.of(runs) for side, runs in by_side.items()}))
    return cases


def _grouped(
    sides: Mapping[str, Sequence[Run]], key: Callable[[Run], Hashable]
) -> list[dict[str, list[Run]]]:
    """Returns the runs of each key, by side."""
    found: defaultdict[Hashable, dict[str, list[Run]]] = defaultdict(dict)
    for side, runs in sides.items():
        for run in runs:
            found[key(run)].setdefault(side, []).append(run)
    return list(found.values())


def _differ_in(column: str, runs: Sequence[Run]) -> bool:
    """True if the runs state several values of a column, as of `gpu` or `flash`."""
    return len({getattr(run, column) for run in runs} - {None, ""}) > 1


def _refuse_unless_repeats(runs: Sequence[Run], subject: str) -> None:
    """Raises if rows differ in a column that was not read, which may be a setting or a result.

    A note has such a cell as `heading: cell`. A run with a `step_error` was no pasted row.
    """
    rows = [run for run in runs if not run.step_error and run.source in ("", "imported")]
    notes = [dict(p.rsplit(": ", 1) for p in run.note.split("; ") if ": " in p) for run in rows]
    timed = (note for note, run in zip(notes, rows, strict=True) if run.has_run)
    for heading in dict.fromkeys(heading for note in timed for heading in note):
        if len({note.get(heading) for note in notes}) > 1:
            apart, ignored = (shlex.quote(f"{heading}={to}") for to in ("case", "ignore"))
            raise InputError(
                f"{subject} differ in {heading!r}, which was not read. Give --column {apart} to "
                f"keep them apart, or --column {ignored} if they are repeats."
            )


def _build_named(name: str, known: Sequence[str]) -> str:
    """Returns the known build that is `name`, or else the only one that contains it, or raises."""
    alike = [name] if name in known else [each for each in known if name.lower() in each.lower()]
    if len(alike) != 1:
        listed = "; ".join(filter(None, known)) or "none"
        raise InputError(f"--build: {name!r} must name one of the builds. They are: {listed}.")
    return alike[0]


def _key_for(sides: Mapping[str, Sequence[Run]]) -> Callable[[Run], Hashable]:
    """Returns the function whose value is equal for runs of the same case.

    Cases match on the sizes that every side states. A knob that is not stated is off.
    """
    stated = [
        column
        for column in (*MODEL_COLUMNS, *SIZE_COLUMNS)
        if all(any(getattr(run, column) for run in runs) for runs in sides.values())
    ]
    knobs = [knob for knob in CORE if knob.name not in (*stated, "dp", "mbs", "gbs")]

    def settings(run: Run) -> Hashable:
        switches = (getattr(run, knob.name) or knob.default for knob in knobs)
        return (*(getattr(run, column) for column in stated), *switches, run.own, run.build)

    def identity(run: Run) -> Hashable:
        return run.case, *(getattr(run, column) for column in (*MODEL_COLUMNS, *SIZE_COLUMNS))

    def merges_cases(runs: Sequence[Run]) -> bool:
        return len({(settings(run), identity(run)) for run in runs}) > len(set(map(settings, runs)))

    is_named = all(run.case for runs in sides.values() for run in runs)
    if any(map(merges_cases, sides.values())) or (is_named and not stated):
        return lambda run: (settings(run), identity(run))
    return settings
