"""What each change from the user's layout to the best one was worth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import exp, log
from statistics import fmean
from typing import Literal

from tuner.adapters.registry import problem_of_job
from tuner.cost.cases import guessed_setting
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import CP, DP, EP, GBS, INTERLEAVE, MP, PP, SEQUENCE_PARALLEL, Layout
from tuner.results.ranking import Ranking
from tuner.search.sampling.guided import Guided
from tuner.study.job_search import sampler_inputs

_MOST_FITTED = 200  # the fastest layouts, as fitting a Gaussian process is cubic in them
_SIZES = (MP, PP, CP, DP, EP, GBS, INTERLEAVE, SEQUENCE_PARALLEL)  # none can change alone


@dataclass(frozen=True)
class Change:
    """Knobs that change together, and the factor on speed that they bring to the best layout."""

    before: dict[str, Value]
    after: dict[str, Value]
    speedup: float
    source: Literal["measured", "inferred"]  # measured if trials differ in just these knobs
    is_lossy: bool


def changes_of(ranking: Ranking) -> list[Change]:
    """The changes in the order of their knobs, each valued on top of those before it.

    Their factors multiply to the speed-up: the inferred ones share what the measured leave.
    """
    job, baseline, best = ranking.job, ranking.baseline, ranking.best
    timed = [trial for trial in ranking.trials if trial.measurement]
    if not (baseline and best and baseline in (trial.layout.effective() for trial in timed)):
        return []
    problem, winner = problem_of_job(job), best.layout.effective()
    steps = list(_steps(baseline, winner, problem.knobs))
    if not steps:
        return []
    path = [baseline, *(layout for _, layout in steps)]
    inputs = sampler_inputs(job, guessed_setting(job), (), lambda _: None)
    fitted = {baseline, *(each.layout.effective() for each in ranking.ranked[:_MOST_FITTED])}
    searched = [t for t in timed if t.phase == "search" and t.layout.effective() in fitted]
    forecast = inputs.forecast([inputs.case_of(layout) for layout in path])
    log_step_s = Guided(path, 0, inputs).step_time_posterior(searched).log_step_s(forecast).mean
    inferred = [log(x.gbs) - each for x, each in zip(path, log_step_s, strict=True)]
    speeds = {
        each.key: ranking.speeds.mean(each.key)
        for each in ranking.ranked
        if each.whole_runs
        or each.measurement.source == "measured"
        or each.key in (baseline, winner)
    }
    found = []
    for place, (knobs, after) in enumerate(steps):
        before = path[place]
        gains = _measured_gains(speeds, knobs, before, after, problem.knobs)
        if before in speeds and after in speeds:
            gains = [speeds[after] - speeds[before]]
        found.append(
            Change(
                before={knob.name: before[knob] for knob in knobs},
                after={knob.name: after[knob] for knob in knobs},
                speedup=exp(fmean(gains) if gains else inferred[place + 1] - inferred[place]),
                source="measured" if gains else "inferred",
                is_lossy=any(knob.is_lossy and after[knob] != knob.default for knob in knobs),
            )
        )
    rest = speeds[winner] - speeds[baseline] - sum(log(each.speedup) for each in found)
    # If all were measured, those from beside the path may still disagree with its ends.
    beside = [n for n in range(len(found)) if not {*path[n : n + 2]} <= speeds.keys()]
    loose = [n for n in beside if found[n].source == "inferred"] or beside[-1:] * (abs(rest) > 1e-9)
    for n in loose:
        speedup = found[n].speedup * exp(rest / len(loose))
        found[n] = replace(found[n], speedup=speedup, source="inferred")
    return found


def _steps(
    start: Layout, end: Layout, knobs: Sequence[Knob]
) -> Iterator[tuple[list[Knob], Layout]]:
    """Each group of knobs that differs, and the layout once it and those before it are changed."""
    own_knobs = [knob for knob in knobs if knob.name not in Layout().as_dict()]
    values, layout = {knob.name: start[knob] for knob in knobs}, start
    for group in (_SIZES, *([knob] for knob in knobs if knob not in _SIZES)):
        # A knob that is idle in the end has gone with the change that made it so.
        wanted = [
            k for k in group if values[k.name] != end[k] and (k in _SIZES or k.has_effect(end))
        ]
        values |= {knob.name: end[knob] for knob in wanted}
        changed = Layout.of(values, own_knobs).effective()
        if wanted and changed != layout:
            yield wanted, (layout := changed)


def _measured_gains(
    speeds: dict[Layout, float],
    changed: Sequence[Knob],
    before: Layout,
    after: Layout,
    knobs: Sequence[Knob],
) -> list[float]:
    """The gain in log speed of each pair of timed layouts that differ in just this change."""
    others = [knob for knob in knobs if knob not in changed]

    def speeds_with(values: Layout) -> dict[tuple[Value, ...], float]:
        alike = (x for x in speeds if all(x[knob] == values[knob] for knob in changed))
        return {tuple(x[knob] for knob in others): speeds[x] for x in alike}

    first, second = speeds_with(before), speeds_with(after)
    return [second[rest] - first[rest] for rest in first if rest in second]
