"""The stock samplers. They know nothing about training, and so do try layouts that will not fit."""

import math
import random
from collections.abc import Sequence

from optuna import Study
from optuna.distributions import IntDistribution
from optuna.samplers import TPESampler
from optuna.trial import FrozenTrial, TrialState

from tuner.errors import InputError, suggest
from tuner.knobs.layout import Layout
from tuner.search.sampling.base import LayoutSampler
from tuner.search.sampling.guided import Guided, SamplerInputs


class Grid(LayoutSampler):
    """Tries the layouts in the order in which they were enumerated."""

    def choose(self, study: Study, trial: FrozenTrial, rng: random.Random) -> Layout:
        return self._offered[0]


class Random(LayoutSampler):
    """Picks a layout uniformly at random."""

    def choose(self, study: Study, trial: FrozenTrial, rng: random.Random) -> Layout:
        return rng.choice(self._offered)


class Tpe(LayoutSampler):
    """Optuna's TPE proposes a point, and the nearest candidate is taken."""

    STARTUP_TRIALS = 4

    def choose(self, study: Study, trial: FrozenTrial, rng: random.Random) -> Layout:
        judged = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        if len(judged) < self.STARTUP_TRIALS:
            return rng.choice(self._offered)
        tpe = TPESampler(n_startup_trials=0, seed=rng.getrandbits(32))
        point = {
            knob: (tpe.sample_independent(study, trial, knob, bounds), bounds)
            for knob, bounds in self.coding.distributions.items()
            if isinstance(bounds, IntDistribution) and not bounds.single()
        }

        def distance(layout: Layout) -> float:
            values = self.coding.encode(layout)
            return sum(_gap(values[knob], *target) ** 2 for knob, target in point.items())

        return min(self._offered, key=distance)


def _gap(a: int, b: int, bounds: IntDistribution) -> float:
    """The distance between two values of a knob, as a share of its range."""
    if bounds.log:
        return math.log(a / b) / math.log(bounds.high / bounds.low)
    return (a - b) / (bounds.high - bounds.low)


_STOCK: dict[str, type[LayoutSampler]] = {"tpe": Tpe, "random": Random, "grid": Grid}
SAMPLERS = ("guided", *_STOCK)


def check_sampler(name: str) -> None:
    """Raises `InputError` unless a sampler has this name."""
    if name not in SAMPLERS:
        raise InputError(f"--sampler: there is no {name!r}. {suggest(name, SAMPLERS)}")


def make_sampler(
    name: str, space: Sequence[Layout], seed: int, inputs: SamplerInputs
) -> LayoutSampler:
    """Builds the sampler of this name. Only `guided` reads `inputs`."""
    check_sampler(name)
    return Guided(space, seed, inputs) if name == "guided" else _STOCK[name](space, seed)
