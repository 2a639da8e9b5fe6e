"""Who won a study, and how sure that is. The baseline is the user's present layout."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.measure.speeds import Interval, Run, Speeds
from tuner.records import Trial
from tuner.results.layout_results import LayoutResult

CLOSE = 0.02  # a verdict says how sure it is that the winner is within this of the fastest
_FAR, _SURE = 0.05, 0.9  # it is in doubt unless it is this sure to be within the first
_WIDEST_TIE = 0.03
_FOR_MEMORY = 0.01  # the most speed that a tie gives up for a lower peak


@dataclass(frozen=True)
class Finalist:
    """A layout that has run whole, among the fastest or as the baseline."""

    layout_result: LayoutResult
    tokens_per_s: Interval
    runs: tuple[Trial, ...]  # those that count
    set_aside: tuple[Trial, ...]  # far slower than their repeats
    is_tied: bool  # for first place
    trial: Trial  # the run that stands for it


@dataclass(frozen=True)
class Verdict:
    """The winner among the layouts that have run whole."""

    results: tuple[Finalist, ...]  # the winner, then the others by speed
    speedup: Interval | None  # the winner's, over the baseline
    sure: float  # the chance that no layout that ran, and may win, is faster by more than `CLOSE`
    too_close: tuple[LayoutResult, ...]  # if it is in doubt, the likeliest to be far faster

    @property
    def winner(self) -> Finalist:
        """The finalist that won."""
        return self.results[0]


def verdict_of(
    speeds: Speeds,
    ranked: Sequence[LayoutResult],
    allowed: Sequence[LayoutResult],
    most: int,
    won: Trial | None,
) -> Verdict | None:
    """Picks the winner among `allowed`, or returns None if none of them has run whole.

    Both lists are fastest first. The `most` fastest are finalists, with all that were repeated.
    `won` is the winning trial of a study that has ended, and no other is picked then.
    """
    proven = [each for each in allowed if each.whole_runs]
    if not proven:
        return None
    fastest, baseline = proven[0], next((e for e in ranked if e.is_baseline), None)
    chosen = [
        each
        for each in ranked
        if each.whole_runs and not each.has_failed
        if each in proven[:most] or each is baseline or (each.repeats and each in proven)
    ]
    rivals = (each for each in chosen[1:] if each in proven and each is not fastest)
    leads = {each: speeds.interval(fastest.key, each.key) for each in rivals}
    leads = {each: x for each, x in leads.items() if x.low <= 1 and x.value <= 1 + _WIDEST_TIE}
    near = (each for each, lead in leads.items() if lead.value <= 1 + _FOR_MEMORY)
    winner = min((fastest, *near), key=lambda each: each.peak_mib)
    winner = next((each for each in proven if won in each.whole_runs), winner)
    tied = {fastest, *leads} if leads and winner in (fastest, *leads) else set()
    aside = {
        r.trial.number for r, is_so in zip(speeds.runs, speeds.is_disturbed, strict=True) if is_so
    }

    def finalist(each: LayoutResult) -> Finalist:
        runs = tuple(run for run in each.whole_runs if run.number not in aside)
        return Finalist(
            each,
            speeds.interval(each.key),
            runs,
            tuple(run for run in each.whole_runs if run.number in aside),
            is_tied=each in tied,
            trial=won if won and won in each.whole_runs else _median(runs),
        )

    speedup = None
    if baseline in chosen:
        assert baseline is not None
        speedup = (
            Interval(1, 1, 1) if baseline is winner else speeds.interval(winner.key, baseline.key)
        )
    others = [each for each in allowed if each is not winner]

    def chance_within(share: float, *rivals: LayoutResult) -> float:
        return speeds.chance_within(share, winner.key, [each.key for each in rivals])

    is_in_doubt = chance_within(_FAR, *others) < _SURE
    too_close = sorted(others, key=lambda e: chance_within(_FAR, e))[:2] if is_in_doubt else []
    results = tuple(map(finalist, dict.fromkeys([winner, *chosen])))
    return Verdict(results, speedup, chance_within(CLOSE, *others), tuple(too_close))


def _median(runs: Sequence[Trial]) -> Trial:
    """The run of median speed, among those of the final if it has any; of two, the slower."""
    runs = [run for run in runs if run.phase == "confirm"] or runs
    return sorted(runs, key=lambda trial: Run.of(trial).speed)[(len(runs) - 1) // 2]
