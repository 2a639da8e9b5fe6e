"""The final: the fastest few, measured again at the full batch and in turns.

The fastest of many noisy trials was partly lucky, so its search figure is never used to crown it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.records import Trial
from tuner.results.entrants import Entrant
from tuner.space.layout import Layout
from tuner.spec import schema

_WITHIN_REACH = 0.05  # of the leader's speed, beyond the errors of both


@dataclass(frozen=True)
class Finalist:
    entrant: Entrant
    runs: tuple[Trial, ...]  # complete, and from this final
    can_win: bool  # False for a baseline that is here only to be compared with


@dataclass(frozen=True)
class Final:
    finalists: tuple[Finalist, ...]
    rounds: int

    @classmethod
    def of(cls, entrants: Sequence[Entrant], settings: schema.Final) -> "Final":
        field = contenders(entrants)
        chosen = [each for each in field[: settings.finalists] if _is_in_reach(each, field[0])]
        chosen += [e for e in entrants if e.is_baseline and not e.has_failed and e not in chosen]
        # A new finalist starts the final again: times from different days do not compare.
        start = max((each.trial.number for each in chosen), default=0)
        finalists = (
            Finalist(
                each,
                runs=tuple(t for t in each.repeats if t.measurement and t.number > start),
                can_win=each in field,
            )
            for each in chosen
        )
        return cls(tuple(finalists), settings.rounds)

    @property
    def planned(self) -> int:
        return self.rounds * len(self.finalists)

    @property
    def done(self) -> int:
        return sum(min(self.rounds, len(each.runs)) for each in self.finalists)

    @property
    def due(self) -> Layout | None:
        """Every other round goes backwards, so that a steady drift favours none."""
        if self.done == self.planned:
            return None
        round_ = min(len(each.runs) for each in self.finalists)
        waiting = [each for each in self.finalists if len(each.runs) == round_]
        return waiting[-(round_ % 2)].entrant.layout


def contenders(entrants: Sequence[Entrant]) -> list[Entrant]:
    """Those that may win. Headroom is asked only if some layout has it."""
    sound = [each for each in entrants if each.is_eligible and not each.has_failed]
    return [each for each in sound if each.has_headroom] or sound


def _is_in_reach(entrant: Entrant, leader: Entrant) -> bool:
    own, leaders = entrant.measurement, leader.measurement
    reach = _WITHIN_REACH + 2 * (own.error + leaders.error)
    return own.tokens_per_s * (1 + reach) >= leaders.tokens_per_s
