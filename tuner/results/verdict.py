"""Who won a final, and how sure that is."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import NamedTuple

from scipy.special import stdtrit

from tuner.records import Trial
from tuner.results.entrants import Entrant
from tuner.results.final import Final, Finalist

CONFIDENCE = 0.95
_ALWAYS_TIED = 0.005
# Noise may hide a wider gap, but it would cost too much to give that up for memory.
_NEVER_TIED = 0.03


class Interval(NamedTuple):
    value: float
    low: float | None  # None where one step is all that was timed
    high: float | None


@dataclass(frozen=True)
class Placing:
    entrant: Entrant
    trial: Trial  # the middle one of its runs
    runs: tuple[Trial, ...]
    tokens_per_s: Interval
    is_tied: bool  # for first place

    def __str__(self) -> str:
        searched, speed = self.entrant.measurement, self.tokens_per_s.value
        steps_s = (searched.tokens_per_step / speed,)
        mean = replace(self.trial.measurement or searched, steps_s=steps_s)
        return f"{mean}, over {len(self.runs)} runs" if len(self.runs) > 1 else str(mean)


@dataclass(frozen=True)
class Verdict:
    placings: tuple[Placing, ...]  # the winner, then the others by speed
    speedup: Interval | None  # the winner's, over the baseline
    too_close: tuple[Placing, ...]  # slower and not tied, but not surely slower

    @property
    def winner(self) -> Placing:
        return self.placings[0]


def verdict_of(final: Final) -> Verdict | None:
    """Student's t on the logarithms of speed, with one variance pooled over the finalists."""
    if final.due or not final.finalists:
        return None
    by_run = all(len(each.runs) > 1 for each in final.finalists)
    samples = {each: _log_speeds(each, by_run) for each in final.finalists}
    means = {each: statistics.fmean(logs) for each, logs in samples.items()}
    freedom = sum(len(logs) - 1 for logs in samples.values())
    squares = sum((log - means[each]) ** 2 for each, logs in samples.items() for log in logs)

    def margin(*compared: Finalist) -> float | None:
        if not freedom:
            return None
        variance = squares / freedom * sum(1 / len(samples[each]) for each in compared)
        return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)

    by_speed = sorted(final.finalists, key=lambda each: -means[each])
    fastest = next((each for each in by_speed if each.can_win), None)
    if fastest is None:
        return None
    gaps = {each: means[fastest] - means[each] for each in by_speed if each.can_win}
    close = [e for e, gap in gaps.items() if gap <= max(margin(e, fastest) or 0, _ALWAYS_TIED)]
    tied = [each for each in close if gaps[each] <= _NEVER_TIED]
    winner = min(tied, key=lambda each: each.entrant.peak_mib)
    placings = {
        each: Placing(
            each.entrant,
            trial=sorted(each.runs, key=_speed)[(len(each.runs) - 1) // 2],
            runs=each.runs,
            tokens_per_s=_interval(means[each], margin(each)),
            is_tied=each in tied and len(tied) > 1,
        )
        for each in (winner, *by_speed)
    }
    speedup = None
    if baseline := next((each for each in by_speed if each.entrant.is_baseline), None):
        width = 0 if baseline is winner else margin(winner, baseline)
        speedup = _interval(means[winner] - means[baseline], width)
    too_close = tuple(placings[each] for each in close if each not in tied)
    return Verdict(tuple(placings.values()), speedup, too_close)


def _speed(trial: Trial) -> float:
    return trial.measurement.tokens_per_s if trial.measurement else 0


def _log_speeds(finalist: Finalist, by_run: bool) -> list[float]:
    """Runs differ more than the steps of one do, so steps count only for want of runs."""
    if by_run:
        return [math.log(_speed(run)) for run in finalist.runs]
    measured = [run.measurement for run in finalist.runs if run.measurement]
    return [math.log(each.tokens_per_step / step_s) for each in measured for step_s in each.steps_s]


def _interval(log: float, margin: float | None) -> Interval:
    if margin is None:
        return Interval(math.exp(log), None, None)
    return Interval(math.exp(log), math.exp(log - margin), math.exp(log + margin))
