"""Whether each layout trains the same model: its loss, gradient norm and skips, at equal steps.

A tolerance has to cover rounding, dropout, another initialisation and another order of the data.
It is made of the runs' own scatter from step to step, and between repeats of one layout.

A skip is a step whose update the optimizer did not apply. A short step runs only some of the
batch's micro-batches. The baseline is the user's present layout.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest

from tuner.knobs.layout import Layout
from tuner.records import StepRecord, Trial

_SIGMAS = 4.5  # wide, as a study makes many comparisons and each scatter rests on few steps
_OTHER_INITIALISATION = 0.03  # of the loss
_OTHER_PACE = 0.25  # of how far the loss has fallen
_OTHER_FALL = 0.5  # of the same, where only the falls are compared
_OTHER_NORM, _SAME_NORM = math.log(1.6), math.log(1.25)  # engines count tied weights differently
_EARLY_STEPS = 3  # runs drift apart later: in their norms, and in all if their batches differ
_LEAST_SKIPS, _LEAST_SKIP_SHARE = 4, 0.1
_MOST_CANDIDATES = 9  # for the reference, so that the work stays linear in the layouts


@dataclass(frozen=True)
class LossCheck:
    """Which layouts train the same model as a reference layout, and why the others do not."""

    reference: Layout | None = None  # the baseline, or else the layout that most others agree with
    is_baseline: bool = False
    compared: Mapping[Layout, int] = field(default_factory=dict)  # steps, beside the reference
    faults: Mapping[Layout, str] = field(default_factory=dict)  # why each of these cannot win
    is_off: bool = False  # by `final.check_loss`
    with_norms: frozenset[Layout] = frozenset()  # those whose gradient norms were compared too


@dataclass(frozen=True)
class _Series:
    """One figure of one layout, by applied step: the median over its runs."""

    values: tuple[float, ...]
    noise: float | None  # a step's standard deviation about the trend
    repeats: tuple[float, ...]  # how far its runs' means lie apart


@dataclass(frozen=True)
class _Curves:
    """One layout's loss, gradient norm and skipped steps, over all of its runs."""

    batch: int | None  # None for short steps, whose batch differs from layout to layout
    loss: _Series
    log_norm: _Series
    skips: int  # after the first applied step, in the longest run
    steps: int  # from there on
    sustained_s: float


def check_losses(trials: Sequence[Trial], baseline: Layout | None) -> LossCheck:
    """Compares each layout's loss, gradient norm and skipped steps with the reference layout's.

    The reference is `baseline` if it logged steps, and else the layout that most others agree with.
    `baseline` must be in the form that `Layout.effective` gives.
    """
    runs: defaultdict[Layout, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.result and trial.result.steps and trial.measurement:
            runs[trial.layout.effective()].append(trial)
    curves = {layout: _curves(own) for layout, own in runs.items()}
    if not curves:
        return LossCheck()
    judge = _Judge(list(curves.values()))
    reference = baseline if baseline and baseline in curves else judge.consensus(curves)
    theirs = curves.pop(reference)
    name = "the baseline" if reference == baseline else str(reference)
    faults = {layout: judge.fault(own, theirs, name) for layout, own in curves.items()}
    compared = {layout: _common_steps(own, theirs) for layout, own in curves.items()}
    agreeing = [steps for layout, steps in compared.items() if not faults[layout]]
    compared[reference] = max(agreeing, default=0)
    found = {layout: fault for layout, fault in faults.items() if fault}
    with_norms = frozenset(x for x, own in curves.items() if _norm_pairs(own, theirs))
    return LossCheck(reference, reference == baseline, compared, found, with_norms=with_norms)


class _Judge:
    """Compares two layouts' curves, with tolerances from the noise of all layouts."""

    def __init__(self, curves: Sequence[_Curves]) -> None:
        self._loss = _pooled([each.loss for each in curves])
        self._norm = _pooled([each.log_norm for each in curves])
        self._rounding = min((_last_digit(x) for c in curves for x in c.loss.values[:9]), default=0)

    def consensus(self, curves: Mapping[Layout, _Curves]) -> Layout:
        """Chooses the reference layout where there is no baseline.

        A trial that was stopped early vouches only for its few steps, so the longest curves that
        agree with the majority's choice vote again. There a tie goes to the lower loss, since a
        divergence raises it.
        """
        first = self._majority(curves)
        agreeing = {
            layout: own
            for layout, own in curves.items()
            if own.batch and not self.fault(own, curves[first], "")
        }
        voters = sorted(agreeing, key=lambda x: -len(curves[x].loss.values))[:_MOST_CANDIDATES]
        steps = len(curves[voters[1]].loss.values) if len(voters) > 1 else 0
        if steps <= len(curves[first].loss.values):
            return first

        def doubt(layout: Layout) -> tuple[int, float]:
            own = curves[layout]
            faults = sum(bool(self.fault(curves[other], own, "")) for other in voters)
            return faults, statistics.fmean(own.loss.values[steps // 2 : steps])

        return min((x for x in voters if len(curves[x].loss.values) >= steps), key=doubt)

    def _majority(self, curves: Mapping[Layout, _Curves]) -> Layout:
        """The layout that the most others agree with.

        A tie goes to the slower, since a layout that leaves work out gains by it.
        """
        longest = sorted(curves, key=lambda x: (not curves[x].batch, not curves[x].loss.values))
        candidates = longest[:_MOST_CANDIDATES]

        def support(layout: Layout) -> tuple[object, ...]:
            own = curves[layout]
            faults = sum(bool(self.fault(curves[other], own, "")) for other in candidates)
            is_skipping = _skips_often(own, 0)
            return bool(own.loss.values), not is_skipping, -faults, bool(own.batch), own.sustained_s

        return max(candidates, key=support)

    def fault(self, own: _Curves, theirs: _Curves, name: str) -> str | None:
        """Says how `own` differs from `theirs`, which is called `name`, or None if they agree."""
        if _skips_often(own, theirs.skips / theirs.steps):
            return (
                f"it skipped {own.skips} of {own.steps} steps, "
                f"and {name} {theirs.skips} of {theirs.steps}"
            )
        return self._loss_mismatch(own, theirs, name) or self._norm_mismatch(own, theirs, name)

    def _loss_mismatch(self, own: _Curves, theirs: _Curves, name: str) -> str | None:
        """Says how the mean loss, or its fall, differs beyond the tolerance; None if it does not.

        The means are over all common steps, their first third and their last third.
        """
        steps = _common_steps(own, theirs)
        if not steps:
            return None
        ours, wanted = own.loss.values[:steps], theirs.loss.values[:steps]
        noise, between = self._loss
        noise = max(noise, own.loss.noise or 0, theirs.loss.noise or 0)
        early, late = slice(0, -(-steps // 3)), slice(steps - -(-steps // 3), steps)
        means = [[statistics.fmean(x[part]) for part in (early, late)] for x in (ours, wanted)]
        fall, own_fall = means[1][0] - means[1][1], means[0][0] - means[0][1]
        for part in (slice(0, steps), early, late):
            mine, other = statistics.fmean(ours[part]), statistics.fmean(wanted[part])
            tolerance = math.hypot(
                _SIGMAS * math.hypot(noise * math.sqrt(2 / len(ours[part])), between),
                _OTHER_INITIALISATION * other,
                _OTHER_PACE * max(abs(wanted[0] - other), abs(fall)),
                self._rounding,
            )
            if abs(mine - other) > tolerance:
                return (
                    f"its loss over steps {part.start + 1} to {part.stop} is {mine:.4g}, and "
                    f"that of {name} is {other:.4g} ({tolerance:.2g} apart would pass)"
                )
        scatter = _SIGMAS * math.hypot(noise * math.sqrt(4 / early.stop), between)
        least = _OTHER_INITIALISATION / 3 * means[1][0]
        if fall - own_fall > math.hypot(scatter, _OTHER_FALL * fall, least, self._rounding):
            return f"its loss fell by {own_fall:.3g}, and that of {name} by {fall:.3g}"
        return None

    def _norm_mismatch(self, own: _Curves, theirs: _Curves, name: str) -> str | None:
        """Says how the first steps' gradient norms differ beyond the tolerance, if they do."""
        if not (pairs := _norm_pairs(own, theirs)):
            return None
        noise, between = self._norm
        gaps = [mine - other for mine, other in pairs]
        if max(gaps) - min(gaps) < _OTHER_NORM / 10 and len(gaps) == _EARLY_STEPS:
            noise = 0  # the two move in step, so they saw the same batches
        tolerance = _OTHER_NORM
        losses = list(zip(own.loss.values, theirs.loss.values, strict=False))[:_EARLY_STEPS]
        if len(losses) == _EARLY_STEPS and all(abs(a - b) < self._loss[0] / 10 for a, b in losses):
            noise, tolerance = 0, _SAME_NORM  # the same batches, and the same weights too
        scatter = _SIGMAS * math.hypot(noise * math.sqrt(2 / len(gaps)), between)
        if abs(gap := statistics.median(gaps)) > math.hypot(scatter, tolerance):
            return f"its gradient norm is {math.exp(gap):.3g} times that of {name}"
        return None


def _norm_pairs(own: _Curves, theirs: _Curves) -> list[tuple[float, float]]:
    """The logarithms of the first steps' gradient norms. They compare only at equal batches."""
    pairs = zip(own.log_norm.values, theirs.log_norm.values, strict=False)
    return list(pairs)[:_EARLY_STEPS] if own.batch and own.batch == theirs.batch else []


def _common_steps(own: _Curves, theirs: _Curves) -> int:
    """The number of steps to compare. Only the first few compare unless the batches are equal."""
    steps = min(len(own.loss.values), len(theirs.loss.values))
    return steps if own.batch and own.batch == theirs.batch else min(steps, _EARLY_STEPS)


def _skips_often(own: _Curves, usual_share: float) -> bool:
    """True if the optimizer skipped clearly more of its steps than `usual_share`."""
    least_share = _LEAST_SKIP_SHARE + usual_share + min(usual_share, _LEAST_SKIP_SHARE)
    return own.skips >= _LEAST_SKIPS and own.skips / own.steps >= least_share


def _curves(runs: Sequence[Trial]) -> _Curves:
    """Merges one layout's trials, using short steps only if no trial ran whole ones.

    Each trial must have a measurement and an applied step.
    """
    measured = [(t.measurement, t.result.steps) for t in runs if t.result and t.measurement]
    whole = [each for each in measured if each[0].source == "measured"]
    steps = [own for _, own in whole or measured]
    longest = max(steps, key=len)
    # fp16 skips its first steps, and a few more soon after, while it finds its loss scale.
    applied = [place for place, step in enumerate(longest) if step.is_applied]
    later = longest[applied[0] :]
    is_over = len(later) > 15 and all(step.is_applied for step in later[len(later) // 2 :])
    return _Curves(
        batch=runs[0].layout.gbs if whole else None,
        loss=_series(steps, lambda step: step.loss),
        log_norm=_series(steps, _log_norm),
        skips=0 if is_over else len(later) - len(applied),
        steps=len(later),
        sustained_s=measured[0][0].sustained_s,
    )


def _log_norm(step: StepRecord) -> float | None:
    return math.log(step.grad_norm) if step.grad_norm and step.grad_norm > 0 else None


def _series(
    runs: Sequence[Sequence[StepRecord]], figure: Callable[[StepRecord], float | None]
) -> _Series:
    """Builds the series of the value that `figure` reads from each applied step of the runs."""
    lists = [
        [x for step in run if step.is_applied and (x := figure(step)) is not None] for run in runs
    ]
    lists = [each for each in lists if each]
    columns = ([x for x in column if x is not None] for column in zip_longest(*lists))
    # Second differences, so that a falling loss does not pass for noise.
    diffs = [abs(a - 2 * b + c) for x in lists for a, b, c in zip(x, x[1:], x[2:], strict=False)]
    common = min(map(len, lists), default=0)
    means = [statistics.fmean(each[:common]) for each in lists]
    return _Series(
        values=tuple(map(statistics.median, columns)),
        noise=statistics.fmean(diffs) / math.sqrt(12 / math.pi) if diffs else None,
        repeats=tuple(abs(after - before) for before, after in pairwise(means)),
    )


def _pooled(series: Sequence[_Series]) -> tuple[float, float]:
    """The usual scatter from step to step, and between two runs of one layout."""
    noises = [each.noise for each in series if each.noise is not None]
    gaps = [gap for each in series for gap in each.repeats]
    return statistics.median(noises or [0]), statistics.median(gaps or [0])


def _last_digit(value: float) -> float:
    """The place of the last decimal, as in 0.01 for 6.93; 0 if there are more than three.

    The log rounds to that or finer.
    """
    return next((10.0**-n for n in range(1, 4) if round(value, n) == value), 0)
