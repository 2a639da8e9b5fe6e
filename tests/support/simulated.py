"""Whole studies of a simulated trainer, whose true speeds and faults are known.

Its lines go through the real log reader, stopwatch, loop and final. Only the ranks are missing.
"""

import json
import math
import random
from dataclasses import dataclass
from functools import cache
from itertools import count

from tests.support.jobs import make_job
from tests.support.searches import run_search
from tuner.dispatch.trial.observer import Observer
from tuner.dispatch.trial.stopwatch import Stopwatch
from tuner.logs.own import OwnLog
from tuner.records import Outcome, Result
from tuner.results.notes import warnings
from tuner.results.ranking import Ranking
from tuner.spec.schema import Spec
from tuner.store.study import Study
from tuner.trainers.specs import load_spec

SIZES = (1, 2, 4, 8, 16, 32)  # each layout is known by its micro-batch size; 1 is the baseline
TROUBLES = (
    *("warm-ups", "stalls", "drift", "neighbours", "rounding"),
    *("chance failures", "wrong losses", "another day"),
)
WRONG_LOSSES = ("higher", "lower", "nan", "skips", "diverges", "scaled gradient")


@cache
def _template():
    return load_spec(None, ["t.py", "{mbs}"], 1, 32).model_dump()


def template_job(sizes=SIZES, **changes):
    content = _template() | {"knobs": {"mbs": list(sizes)}, "baseline": {"mbs": 1}} | changes
    return make_job(Spec.model_validate(content), 1, sampler="grid")


def timed(job, trial, hints, lines, launch_s=0):
    """The result of a trial that prints these `[tune]` lines, and how many of them it took."""
    stopwatch = Stopwatch(trial.layout, job, trial.phase, hints)
    observer, reader, taken = Observer(stopwatch, lambda _: None), OwnLog(), 0
    for line in lines:
        taken += 1
        for reading in reader.read(f"[tune] {json.dumps(line)}"):
            observer.take(0, reading)
        stopwatch.launch_s = launch_s
        if observer.failure:
            return Result(observer.failure.outcome, cause=observer.failure.cause), taken
        if stopwatch.has_enough:
            break
    return Result(Outcome.OK, stopwatch.measurement, steps=stopwatch.records), taken


def study_of(job, lines_of, study=None):
    """`lines_of(trial)` gives a trial's lines, or its result."""

    def script(trial, hints):
        lines = lines_of(trial)
        return lines if isinstance(lines, Result) else timed(job, trial, hints, lines)[0]

    return run_search(job, script, study, with_hints=True)[0]


@dataclass(frozen=True)
class _Layout:
    step_s: float
    warm_steps: int
    warm_s: float  # added to each of those, or to the first of them if it then fades
    fades: bool
    stall_period: int
    stall_s: float
    offset: float  # of the loss, from its own initialisation
    pace: float
    wrong: str | None

    @property
    def true_s(self):
        return self.step_s + self.stall_s / self.stall_period


class Simulation:
    def __init__(self, seed, troubles=()):
        self._rng = rng = random.Random(seed)
        self._troubles, self._job = troubles, template_job()
        self._base_s = math.exp(rng.uniform(math.log(0.05), math.log(30)))
        self._launch_s = rng.uniform(20, 120)
        self._step_noise, self._run_noise = rng.uniform(0.002, 0.02), rng.uniform(0, 0.01)
        self._drift = rng.uniform(-0.015, 0.015) * ("drift" in troubles)  # from trial to trial
        # As in pre-training, or in fine-tuning with a small batch.
        self._first_loss, self._fall = rng.choice([(11, 0.3), (1.5, 0.15)])
        self._loss_noise = rng.uniform(0.001, 0.01 if self._first_loss > 2 else 0.06)
        self._has_one_order = rng.random() < 0.5
        self._batches = [rng.gauss(0, 1) for _ in range(200)]
        self._digits = 6 if "rounding" not in troubles else 1 - math.floor(math.log10(self._base_s))
        self._day, self._neighbour = 1.0, (0, 0.0)  # for how many more steps, and by how much
        self._cut_at = rng.randrange(2, 10) if "another day" in troubles else None
        self.layouts = {size: self._layout(size) for size in SIZES}

    def _layout(self, size):
        rng, has = self._rng, self._troubles.__contains__
        wrong = rng.choice(WRONG_LOSSES) if has("wrong losses") and rng.random() < 0.3 else None
        wrong = wrong if size > 1 else None
        # Compiling and stalls take seconds of their own, however long a step is.
        unit_s = min(self._base_s, 3)
        return _Layout(
            step_s=self._base_s * math.exp(rng.uniform(0, 0.35)) * (0.6 if wrong else 1),
            warm_steps=rng.randint(2, 10) if has("warm-ups") else 0,
            warm_s=rng.uniform(0.3, 5) * unit_s,
            fades=rng.random() < 0.5,
            stall_period=rng.randint(2, 10),
            stall_s=rng.uniform(0.3, 3) * unit_s * (has("stalls") and rng.random() < 0.4),
            offset=rng.gauss(0, 0.005),
            pace=rng.uniform(0.9, 1.1),
            wrong=wrong,
        )

    def run(self) -> Ranking:
        study = Study.in_memory()
        try:
            return run_search(self._job, self._trial, study, with_hints=True)[0]
        except KeyboardInterrupt:
            self._day = self._rng.choice([0.7, 0.85, 1.15, 1.4])
            return run_search(self._job, self._trial, study, with_hints=True)[0]

    def true_speed(self, size, trials):
        """In samples a second, under the conditions of these trials and with no neighbour."""
        drifted = math.exp(self._drift * sum(trials) / len(trials))
        return 32 / (self.layouts[size].true_s * self._day * drifted)

    def _trial(self, trial, hints):
        rng = self._rng
        if trial.number == self._cut_at:
            raise KeyboardInterrupt
        if "chance failures" in self._troubles and rng.random() < 0.05:
            outcome = rng.choice([Outcome.UNKNOWN, Outcome.INFRA, Outcome.HANG_TIMEOUT])
            return Result(outcome, cause=rng.choice(["HTTP 503", "connection reset", "no step"]))
        return timed(self._job, trial, hints, self._lines(trial), self._launch_s)[0]

    def _lines(self, trial):
        rng, own = self._rng, self.layouts[trial.layout.mbs]
        factor = self._day * math.exp(self._drift * trial.number + rng.gauss(0, self._run_noise))
        hiccup_at = rng.randint(3, 40) if "stalls" in self._troubles else None
        if "neighbours" in self._troubles and rng.random() < 0.15:
            self._neighbour = rng.randint(5, 60), rng.uniform(0.15, 2)
        applied = 0
        for step in count(1):
            step_s = own.step_s + own.stall_s * (step % own.stall_period == 0)
            step_s += 20 * (step == 1) + 5 * min(self._base_s, 3) * (step == hiccup_at)
            if step <= own.warm_steps:
                step_s += own.warm_s * (1 - own.fades * (step - 1) / own.warm_steps)
            left, slowdown = self._neighbour
            self._neighbour = left - 1, slowdown
            step_s *= 1 + (left > 0) * slowdown * rng.uniform(0.5, 1.5)
            step_s *= factor * math.exp(rng.gauss(0, self._step_noise))
            is_skipped = own.wrong == "skips" and step % 3 != 0
            applied += not is_skipped
            line = {"step": step, "step_s": round(step_s, self._digits), "skipped": is_skipped}
            yield line | self._learning(own, applied)

    def _learning(self, own, step):
        batch = self._batches[step] if self._has_one_order else self._rng.gauss(0, 1)
        dropout = self._rng.gauss(0, 0.3)
        learnt = self._fall * (1 - math.exp(-step * own.pace / 15))
        loss = self._first_loss * (1 + own.offset - learnt + self._loss_noise * (batch + dropout))
        norm = 3 / math.sqrt(1 + step / 10) * math.exp(2 * self._loss_noise * (batch + dropout))
        factors = {"higher": 1.6, "lower": 0.5, "nan": math.nan, "diverges": 1 + 0.25 * step}
        return {
            "loss": round(loss * factors.get(own.wrong, 1), 2 if self._digits < 6 else 6),
            "grad_norm": norm * (4 if own.wrong == "scaled gradient" else 1),
        }


@dataclass(frozen=True)
class Score:
    regret: float  # how much slower the winner is than the fastest honest layout
    is_wrong: bool  # the winner has a wrong loss
    honest: int
    suspected: int  # of those
    covered: tuple[bool, ...]  # for each interval
    is_warned: bool
    launches: int


def score(seed, troubles=()):
    simulation = Simulation(seed, troubles)
    ranking, layouts = simulation.run(), simulation.layouts
    verdict, winner = ranking.verdict, layouts[ranking.best.layout.mbs]
    honest = {size: each.true_s for size, each in layouts.items() if not each.wrong}
    runs = [run.number for each in verdict.results for run in (*each.runs, *each.set_aside)]
    truths = [
        (each.tokens_per_s, simulation.true_speed(each.layout_result.layout.mbs, runs))
        for each in verdict.results
    ]
    if verdict.speedup and not verdict.winner.layout_result.is_baseline:
        truths.append((verdict.speedup, layouts[1].true_s / winner.true_s))
    return Score(
        regret=winner.true_s / min(honest.values()) - 1,
        is_wrong=winner.wrong is not None,
        honest=len(honest) - 1,
        suspected=sum(layout.mbs in honest for layout in ranking.losses.faults),
        covered=tuple(interval.low <= truth <= interval.high for interval, truth in truths),
        is_warned=bool(warnings(ranking)),
        launches=len(ranking.trials),
    )
