"""The limits in time: the study's wall time and GPU-hours, and the end of the allocation.

The allocation is the scheduler's job that tune runs in. The final, or `confirm` phase, follows the
search and measures its best few layouts, the finalists, again.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tuner.knobs.layout import Layout
from tuner.records import Phase, Trial
from tuner.results.final import USUAL_ROUNDS
from tuner.results.layout_results import LayoutResult
from tuner.results.ranking import Ranking
from tuner.spec.job import Request
from tuner.spec.units import clock
from tuner.store.ledger import CostMeter

_LEAVING_S = 15.0  # to save the study and end Ray before the scheduler does
_MARGIN = 1.2  # on a trial's expected length
_RECENT = 3  # trials whose lengths predict the next one's
_TICK_S = 0.2


@dataclass
class TimeBudget:
    """Decides whether more trials fit in the wall time, the GPU-hours and the allocation."""

    job: Request  # the limits hold before its hardware is known
    meter: CostMeter
    ends_at: float | None = None  # the allocation's end, in seconds since the epoch
    cold_start_s: float = 0  # of the trainer, as measured
    _closed: str | None = None  # why the search has made way for the final

    def __str__(self) -> str:
        budget, spent = self.job.spec.budget, self.meter.read()
        parts = [f"up to {budget.trials} trials"]
        if budget.time:
            parts.append(f"{clock(budget.time)} of wall time ({clock(spent.wall_s)} spent)")
        if budget.gpu_hours:
            parts.append(f"{budget.gpu_hours:g} GPU-hours ({spent.gpu_hours:.3g} spent)")
        text = f"Budget: {', '.join(parts)}"
        if self.ends_at:
            text += f"; the allocation ends in {clock(self.ends_at - time.time())}"
        return text

    def used_up(self) -> str | None:
        """Names the limit that has been reached, if any. Running trials must then stop."""
        return self._budget_lacks(0, 0) or self._allocation_lacks(0)

    def closes_search(self, ranking: Ranking, steps_s: float) -> str | None:
        """Says why the search must end now to leave enough of the budget for its final, if so.

        `steps_s` is the predicted time of the next trial's steps. Once closed, it stays closed.
        """
        if self._closed is None:
            trial_s = self._search_s(ranking.trials, steps_s)
            self._closed = self._budget_lacks(trial_s, self._final_s(ranking))
        return self._closed

    def refuses(self, ranking: Ranking, phase: Phase, layout: Layout, steps_s: float) -> str | None:
        """Names the limit that this trial would not end within, if any.

        `steps_s`, the predicted seconds of its steps, is read only in the search, where only the
        allocation can refuse. `layout` is read only in the final, and must be in the ranking.
        """
        if phase == "search":
            return self._allocation_lacks(self._search_s(ranking.trials, steps_s))
        trial_s = self._confirm_s(next(e for e in ranking.ranked if e.layout == layout))
        return self._budget_lacks(0, trial_s) or self._allocation_lacks(trial_s)

    def _budget_lacks(self, search_s: float, final_s: float) -> str | None:
        """Names the budget that these further seconds of search and final would use up, if any."""
        budget, spent, gpus = self.job.spec.budget, self.meter.read(), self.job.gpus
        verb = "leaves no room for another trial" if search_s + final_s else "is spent"
        if budget.time and spent.wall_s + search_s + final_s >= budget.time:
            return f"the budget of {clock(budget.time)} {verb}"
        gpu_hours = (search_s * max(gpus, self.meter.devices()) + final_s * gpus) / 3600
        if budget.gpu_hours and spent.gpu_hours + gpu_hours >= budget.gpu_hours:
            return f"the budget of {budget.gpu_hours:g} GPU-hours {verb}"
        return None

    def _allocation_lacks(self, trial_s: float) -> str | None:
        """Says so if the allocation would end before `trial_s` more seconds and a clean exit."""
        if self.ends_at and time.time() + trial_s + _LEAVING_S >= self.ends_at:
            return "the allocation ends before another trial would. Submit the study again"
        return None

    def _search_s(self, trials: tuple[Trial, ...], steps_s: float) -> float:
        """The expected seconds of the next search trial, with a margin.

        `steps_s` is the predicted time of its steps alone, or 0 if there is no prediction.
        """
        ran = [t.result for t in trials if t.phase == "search" and t.measurement]
        recent = [result.wall_s for result in ran[-_RECENT:] if result and result.wall_s]
        return _MARGIN * max(steps_s, max(recent, default=self.cold_start_s + steps_s))

    def _confirm_s(self, layout_result: LayoutResult) -> float:
        """The expected seconds of one run of this layout in the final, with a margin."""
        for repeat in reversed(layout_result.repeats):
            if repeat.result and repeat.measurement and repeat.result.wall_s:
                return _MARGIN * repeat.result.wall_s
        limits, step_s = self.job.spec.trial, layout_result.measurement.step_s
        searched_s = (layout_result.trial.result and layout_result.trial.result.wall_s) or 0
        if self.job.spec.trainer:  # its search trial was as cold, and ran whole steps
            searched_s -= self.cold_start_s + step_s * limits.warmup_steps
        steps = limits.steps_in_final(step_s)
        return _MARGIN * (self.cold_start_s + max(0, searched_s) + steps * step_s)

    def _final_s(self, ranking: Ranking) -> float:
        """The expected seconds of the final, with the next trial as one more finalist."""
        final, most = ranking.final, self.job.spec.final.finalists
        runs_s = [self._confirm_s(each.layout_result) for each in final.finalists]
        rounds = final.rounds or USUAL_ROUNDS
        return rounds * (sum(runs_s) + (len(runs_s) < most) * max(runs_s, default=0))


class LimitReachedError(Exception):
    """A time limit interrupted an `until` block. Its text names the limit."""


@contextmanager
def until(limit_reached: Callable[[], str | None]) -> Iterator[None]:
    """Interrupts the block with `LimitReachedError` once `limit_reached` names a limit.

    The block is left as by Ctrl-C, which Ray's waits and all of our clean-up handle. Use it only in
    the main thread, as it takes over SIGALRM.
    """
    main, ended, reached = threading.get_ident(), threading.Event(), list[str]()

    def interrupt(*_: object) -> None:
        if reached and not ended.is_set():
            raise KeyboardInterrupt

    def watch() -> None:
        while not (reached or ended.wait(_TICK_S)):
            if limit := limit_reached():
                reached.append(limit)
                signal.pthread_kill(main, signal.SIGALRM)

    before, watcher = signal.signal(signal.SIGALRM, interrupt), threading.Thread(target=watch)
    try:
        try:
            watcher.start()
            yield
        finally:
            ended.set()
    except KeyboardInterrupt:
        if not reached:
            raise
        raise LimitReachedError(reached[0]) from None
    finally:
        watcher.join()
        signal.signal(signal.SIGALRM, before)
