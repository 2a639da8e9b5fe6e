"""Which finalists are worth another run, where the spec states no `final.rounds`.

A run that agrees with its layout's search trial is confirmed by it, and needs no repeat to show
that nothing disturbed it. Speeds are logarithms here, so each difference is a share.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from tuner.records import Trial
from tuner.results.screening import log_speed, measured

NEVER_TIED = 0.03
LONE_RUN_ERROR = 0.01  # the least standard error that a verdict gives one run
_RUN_ERROR = 0.005  # between two launches of one layout, beyond the error of their steps
_EXTRAPOLATION_ERROR = 0.01
_AGREEMENT, _WIDEST_AGREEMENT = 2, 0.04  # in standard errors, and as a share
# The expected loss from crowning the wrong layout, as a share of the speed, that is worth a run.
# A second round takes two runs, and between layouts this close the verdict is a tie anyway.
_WORTH_A_FIRST_RUN, _WORTH_A_SECOND_ROUND = 0.0005, 0.004
_FAR_BEHIND = 0.1
_NORMAL = NormalDist()


@dataclass(frozen=True)
class Entry:
    """One finalist's search trial, and its first run in the final."""

    searched: Trial
    run: Trial
    can_win: bool

    @property
    def is_confirmed(self) -> bool:
        """True if the run and the search trial agree, under the same conditions."""
        tolerance = _AGREEMENT * math.hypot(_error(self.searched), _error(self.run))
        gap = abs(log_speed(self.run) - log_speed(self.searched))
        is_comparable = self.searched.conditions == self.run.conditions
        return is_comparable and gap <= min(tolerance, _WIDEST_AGREEMENT)

    @property
    def speed(self) -> NormalDist:
        """Its log speed, from both trials, each weighted by its precision."""
        weights = {each: _error(each) ** -2 for each in (self.searched, self.run)}
        total = sum(weights.values())
        return NormalDist(sum(log_speed(t) * w for t, w in weights.items()) / total, total**-0.5)


def is_beaten(searched: Trial, leader: Entry) -> bool:
    """True if a search trial is too slow to be worth a run, now that the leader's is confirmed."""
    if not leader.is_confirmed or searched.conditions != leader.run.conditions:
        return False
    own = NormalDist(log_speed(searched), 2 * _error(searched))  # one trial may be far off
    return _expected_lead(own, leader.speed) < _WORTH_A_FIRST_RUN


def second_round(entries: Sequence[Entry]) -> list[bool]:
    """For each finalist, whether it needs a second run. One of them must be able to win."""
    racing = [each for each in entries if each.can_win]
    leader = max(racing, key=lambda each: log_speed(each.run))
    is_near = [not _is_far_behind(each, leader) for each in entries]
    if not all(each.is_confirmed for each, near in zip(entries, is_near, strict=True) if near):
        return is_near
    rivals = [each for each in racing if each is not leader and _is_open(each, leader)]
    return [bool(rivals) and (each is leader or each in rivals) for each in entries]


def _is_open(rival: Entry, leader: Entry) -> bool:
    """True if the rival may be faster, or if a gap too wide for a tie is within the runs' noise."""
    gap = log_speed(leader.run) - log_speed(rival.run)
    errors = (measured(rival.run).error, measured(leader.run).error, LONE_RUN_ERROR, LONE_RUN_ERROR)
    is_unsure = NEVER_TIED < gap <= _AGREEMENT * math.hypot(*errors)
    return is_unsure or _expected_lead(rival.speed, leader.speed) > _WORTH_A_SECOND_ROUND


def _is_far_behind(entry: Entry, leader: Entry) -> bool:
    """True if both of its trials were far slower than the leader's, and about as far."""
    gap = log_speed(leader.run) - log_speed(entry.run)
    searched_gap = log_speed(leader.searched) - log_speed(entry.searched)
    is_alike = entry.is_confirmed or abs(gap - searched_gap) <= _WIDEST_AGREEMENT
    return is_alike and min(gap, searched_gap) > _FAR_BEHIND


def _expected_lead(rival: NormalDist, leader: NormalDist) -> float:
    """The expected amount by which the rival is faster, counting 0 where it is slower."""
    lead = rival - leader
    z = lead.mean / lead.stdev
    return lead.stdev * (z * _NORMAL.cdf(z) + _NORMAL.pdf(z))


def _error(trial: Trial) -> float:
    """The standard error of a trial's log speed, as a measure of its layout's."""
    found = measured(trial)
    return math.hypot(found.error, _RUN_ERROR, _EXTRAPOLATION_ERROR * (found.source != "measured"))
