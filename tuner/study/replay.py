"""The real search, with a table's rows as its layouts and as its results.

A sweep is a group of rows that compete with one another, as the layouts of one study do.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tuner.cost.calibration import Calibration
from tuner.cost.cases import Case
from tuner.dispatch.base import SerialDispatcher
from tuner.knobs.knob import Knob, Value, users_knob
from tuner.knobs.layout import Layout
from tuner.knobs.switches import SWITCHES_BY_NAME
from tuner.records import Result, Trial
from tuner.search.candidates import CandidatePool
from tuner.search.loop import Proposal, Search
from tuner.search.sampling.guided import SamplerInputs
from tuner.search.sampling.samplers import make_sampler
from tuner.search.sampling.warm_start import result_of
from tuner.space.dominance import Dominance
from tuner.spec.schema import Budget, TrialLimits
from tuner.store.study import Study
from tuner.tables.rows import Row


@dataclass(frozen=True)
class Replay:
    """The order in which a search tried a sweep's rows, and when and why it stopped."""

    order: tuple[int, ...]  # places in the sweep
    stop: int  # the trials after which the search ended by itself
    reason: str


def replay_sweep(
    rows: Sequence[Row],
    cases: Sequence[Case],
    calibration: Calibration,
    sampler_name: str = "guided",
    seed: int = 0,
    trials: int | None = None,
) -> Replay:
    """Runs the search on one sweep of a table, with each row's result in place of a trial.

    `cases` has the cost models' input for each row, in order. With `trials` it tries that many
    rows, even past the point where it would stop, so that a whole curve can be drawn.
    """
    own_knobs = _own_knobs(rows, cases)
    layouts = _distinct_layouts(rows, cases)
    cases = [replace(case, layout=x) for case, x in zip(cases, layouts, strict=True)]
    inputs = SamplerInputs(
        case_of=dict(zip(layouts, cases, strict=True)).__getitem__,
        limits=TrialLimits(shorten=False),
        own_knobs=own_knobs,
        calibration=calibration,
    )
    search = Search(
        Study.in_memory(),
        CandidatePool(layouts, Dominance(rows[0].layers)),
        make_sampler(sampler_name, layouts, seed, inputs),
        budget=trials or len(rows),
        min_gain=Budget().min_gain,
    )
    dispatcher = TableDispatcher(dict(zip(layouts, rows, strict=True)))
    ending = search.run(dispatcher, lambda _: None)
    stop = len(search.study.trials())
    for _ in range(stop, min(trials or 0, len(rows))):
        left = search.pool.candidates(search.study.trials())
        search.try_one(Proposal(left.next or left.ruled_out, "search"), dispatcher, lambda _: None)
    places = {layout: place for place, layout in enumerate(layouts)}
    return Replay(tuple(places[t.layout] for t in search.study.trials()), stop, ending.reason)


def _own_knobs(rows: Sequence[Row], cases: Sequence[Case]) -> tuple[Knob, ...]:
    """The switches and the user's own knobs in which the rows differ."""
    owns = [_own_of(row, case) for row, case in zip(rows, cases, strict=True)]
    knobs = []
    for name in dict.fromkeys(name for own in owns for name in own):
        values = tuple(dict.fromkeys(own.get(name, "") for own in owns))
        switch = SWITCHES_BY_NAME.get(name)
        if switch and {*values} <= {"", *switch.values}:
            knobs += [switch] * (len(values) > 1)
        else:
            knobs += [users_knob(name, values)] * (len(values) > 1)
    return tuple(knobs)


def _own_of(row: Row, case: Case) -> dict[str, Value]:
    return {**row.own_values(), **dict(case.layout.own)}


def _distinct_layouts(rows: Sequence[Row], cases: Sequence[Case]) -> list[Layout]:
    """Gives each row a layout that no other row has.

    Rows may differ in more than their knobs, or not at all. Each is a candidate of its own.
    """
    settings = {setting: n for n, setting in enumerate(dict.fromkeys(c.setting for c in cases))}
    seen: Counter[Layout] = Counter()
    layouts = []
    for row, case in zip(rows, cases, strict=True):
        layout = case.layout.with_own(tuple(_own_of(row, case).items()))
        # The first of each kind adds nothing, so that it looks like a study's layout.
        apart = {"of setting": settings[case.setting], "of repeat": seen[layout]}
        layouts.append(layout.with_own((*layout.own, *(pair for pair in apart.items() if pair[1]))))
        seen[layout] += 1
    return layouts


@dataclass(frozen=True)
class TableDispatcher(SerialDispatcher):
    """A dispatcher that looks each trial's result up in a table."""

    rows: Mapping[Layout, Row]

    def run(self, trial: Trial) -> Result:
        """Returns the result in the row of the trial's layout. Nothing is trained."""
        row = self.rows[trial.layout]
        return result_of(row, row.seq)
