"""Predicted time and memory of many cases, and their error against a table's results.

A case is one layout in one setting: a model, a precision, a trainer and hardware. Slack is what the
allocator needs beyond the tensors. A sweep is a group of a table's rows that compete.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tuner.cost.arrays import Array, Columns, LayoutColumns, Mask, group_ids, own_columns
from tuner.cost.calibration import Calibration
from tuner.cost.cases import Case, Setting
from tuner.cost.engines import engine_of, has_engine
from tuner.cost.memory.peak import Tensors, limit_mib, tensors_of
from tuner.cost.timing import SPREADS, Timing, timing
from tuner.cost.work import Work, work_of
from tuner.knobs.knob import Knob
from tuner.knobs.layout import Layout
from tuner.knobs.switches import SWITCHES_BY_NAME
from tuner.tables.rows import Row

_ROUGH_MODEL, _STRANGE_TRAINER = 0.25, 0.05  # their `doubt`; assumed
_FEW_VALUES = 8
_CPU_SLACK = 0.06  # malloc's and gloo's, measured by lowering the cap until a run fails


@dataclass(frozen=True)
class OwnColumns(Columns):
    """The own knobs, as the posteriors see them: a row for each value that has an effect to learn.

    A layout that has the value holds that effect's prior standard deviation, and others hold 0.
    """

    time: Array
    memory: Array
    distance: Array  # the same, with the kernel's distance
    unmodelled: Array  # 1 or 0, for the user's knobs alone: each may act on any part of the cost
    structure: Array  # a number that is the same in layouts that differ only in their switches

    @classmethod
    def of(cls, layouts: Sequence[Layout], knobs: Sequence[Knob]) -> "OwnColumns":
        """Builds the rows for these knobs. A dial, such as a number of layers, has one."""
        rows: list[tuple[Knob, Array | Mask]] = []
        for knob, places in zip(knobs, own_columns(layouts, knobs), strict=True):
            if knob.level == "switch" and len(knob.values) > _FEW_VALUES:
                rows.append((knob, places > 0))
            else:  # the default of a switch is what its other values are measured against
                first = int(knob.level == "switch")
                rows += [(knob, places == place) for place in range(first, len(knob.values))]
        has = np.array([row for _, row in rows], dtype=np.float32).reshape(len(rows), len(layouts))
        # Two values of a knob differ in two rows.
        sds = np.array(
            [(k.time_sd, k.memory_sd, k.distance / np.sqrt(2)) for k, _ in rows], has.dtype
        )
        structure = group_ids(layouts, {knob.name for knob in knobs if knob.level == "switch"})
        time, memory, distance = (each[:, None] * has for each in sds.reshape(-1, 3).T)
        unmodelled = has[[knob.name not in SWITCHES_BY_NAME for knob, _ in rows]]
        return cls(time, memory, distance, unmodelled, structure)


@dataclass(frozen=True)
class Forecast(Columns):
    """The predicted step time and memory of many cases, as columns."""

    knobs: LayoutColumns
    work: Work
    scales: Array  # a row for each of `SPREADS`
    tensors: Tensors
    slack_mib: Array
    limit_mib: Array  # on the tensors and the slack together; infinite where there is none
    tokens: Array  # in a step
    peak_error: Array  # of the peak that the trainer would report
    doubt: Array  # 0 for a known trainer and model, and up to 1 for a model that is a guess
    own: OwnColumns

    @classmethod
    def of(
        cls, cases: Sequence[Case], calibration: Calibration, own_knobs: Sequence[Knob] = ()
    ) -> "Forecast":
        """Predicts each case, in the order given. `own_knobs` are those that no model covers."""
        places: defaultdict[Setting, list[int]] = defaultdict(list)
        # Hashing a setting is slow, and a job's cases share theirs.
        for setting, run in groupby(range(len(cases)), key=lambda n: cases[n].setting):
            places[setting] += run
        parts = [
            cls.of_layouts(setting, [cases[n].layout for n in members], calibration, own_knobs)
            for setting, members in places.items()
        ]
        if len(parts) == 1:
            return parts[0]
        return cls.joined(parts).take(np.argsort(np.concatenate(list(places.values()))))

    @classmethod
    def of_layouts(
        cls,
        setting: Setting,
        layouts: Sequence[Layout],
        calibration: Calibration,
        own_knobs: Sequence[Knob] = (),
    ) -> "Forecast":
        """Predicts layouts that share one setting."""
        x = LayoutColumns.of(layouts)
        constants, tensors = calibration.of(setting.trainer), tensors_of(setting, x)
        scales = np.array([[constants.scales[name]] for name in SPREADS])
        slack_mib = constants.state_slack * tensors.state
        slack_mib += constants.activation_slack * (tensors.total - tensors.state)
        return cls(
            knobs=x,
            work=work_of(setting, x),
            scales=np.broadcast_to(scales, (len(scales), len(x.mp))),
            tensors=tensors,
            slack_mib=_CPU_SLACK * tensors.total if setting.profile.kind == "cpu" else slack_mib,
            limit_mib=limit_mib(setting, x),
            tokens=x.gbs * setting.model.units,
            peak_error=np.full_like(x.mp, engine_of(setting).peak_error),
            doubt=np.full_like(x.mp, _doubt_of(setting, calibration)),
            own=OwnColumns.of(layouts, own_knobs),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def timing(self) -> Timing:
        """The predicted seconds of a step, by kind of work."""
        return timing(self.knobs, self.work, self.scales)

    @property
    def step_s(self) -> Array:
        """The predicted seconds of a whole step."""
        return self.timing.total

    @property
    def needed_mib(self) -> Array:
        """The predicted peak of the tensors plus the allocator's slack, in MiB."""
        return self.tensors.total + self.slack_mib

    @property
    def fits(self) -> Mask:
        """True for each layout that is predicted to fit in memory."""
        return self.needed_mib <= self.limit_mib


def _doubt_of(setting: Setting, calibration: Calibration) -> float:
    """How far the posteriors' priors widen for what the cost models do not know of a setting."""
    if setting.is_a_guess or setting.model.is_rough:
        return 1 if setting.is_a_guess else _ROUGH_MODEL
    is_known = setting.trainer in calibration.trainers or has_engine(setting.trainer)
    return 0 if is_known else _STRANGE_TRAINER


class Score(NamedTuple):
    """What `Accuracy` needs of a row. Errors are relative, and None where it has no such result."""

    sweep: str
    rate: float
    time_error: float | None
    memory_error: float | None
    status: str | None  # None too if the row does not state its GPU's memory
    fits: bool


def scores_of(rows: Sequence[Row], forecast: Forecast) -> list[Score]:
    """Compares each row's results with its forecast, which has a case for each row, in order."""
    columns = forecast.step_s.tolist(), forecast.tensors.total.tolist(), forecast.fits.tolist()
    scores = []
    for row, step_s, peak_mib, fits in zip(rows, *columns, strict=True):
        time = step_s / row.step_s - 1 if row.step_s else None
        memory = peak_mib / row.mem_alloc_mib - 1 if row.mem_alloc_mib else None
        status = row.status if row.gpu_mem_gib else None
        scores.append(Score(row.sweep, row.rate, time, memory, status, fits))
    return scores


@dataclass(frozen=True)
class Accuracy:
    """How well a forecast matches a table's results.

    Errors are relative, and medians. Each figure is None where the table has no such result.
    """

    time_error: float | None  # of contenders: runs with at least half their sweep's best speed
    memory_error: float | None
    fit_called_fit: float | None  # the share of runs that fitted and were predicted to
    oom_called_oom: float | None  # the same for runs that ran out of memory

    @classmethod
    def of(cls, scores: Sequence[Score]) -> "Accuracy":
        """Sums up the scores of a table's rows."""
        best: defaultdict[str, float] = defaultdict(float)
        for each in scores:
            best[each.sweep] = max(best[each.sweep], each.rate)
        times, peaks = [], []
        calls: defaultdict[str | None, list[bool]] = defaultdict(list)
        for each in scores:
            if each.time_error is not None and 2 * each.rate >= best[each.sweep] > 0:
                times.append(abs(each.time_error))
            if each.rate and each.memory_error is not None:
                peaks.append(abs(each.memory_error))
            calls[each.status].append(each.fits == (each.status == "ok"))
        return cls(
            *(statistics.median(errors) if errors else None for errors in (times, peaks)),
            *(statistics.fmean(calls[kind]) if calls[kind] else None for kind in ("ok", "oom")),
        )
