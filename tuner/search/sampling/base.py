"""The interface that every sampler implements."""

import math
import random
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from tuner.knobs.layout import Layout
from tuner.records import Trial
from tuner.space.coding import Coding


class Prospect(NamedTuple):
    """A layout that has not been tried."""

    layout: Layout
    gain: float  # expected, as a share of the best speed so far
    steps_s: float  # that its trial would spend in steps; 0 if that is not known


class LayoutSampler(BaseSampler):
    """An Optuna sampler that draws a whole layout at once. Subclasses write `choose`.

    Knobs drawn one by one would make invalid layouts and repeats. `space` is every valid layout;
    those "on offer" are the candidates last given to `offer`, or all of `space` before that.
    """

    at_once = 2**20  # the most trials that should run before any of their results is known

    def __init__(self, space: Sequence[Layout], seed: int) -> None:
        self.coding = Coding(space)
        self._seed = seed
        self._offered = space

    def offer(self, candidates: Sequence[Layout], trials: Sequence[Trial]) -> None:
        """Sets the layouts for the next choice. `trials` are the study's so far, ended or not."""
        if candidates is not self._offered:
            self.coding.add(candidates)
        self._offered = candidates

    def reason_to_stop(self) -> str | None:
        """Says why no layout on offer can run, or returns None if one may."""
        return None

    def prospect(self) -> Prospect:
        """What its next choice promises. A sampler that cannot tell promises everything."""
        return Prospect(self._offered[0], math.inf, 0)

    def likeliest(self) -> Sequence[Layout]:
        """The layouts on offer, the most promising first."""
        return self._offered

    @abstractmethod
    def choose(self, study: Study, trial: FrozenTrial, rng: random.Random) -> Layout:
        """Picks the next layout from those on offer, with `rng` as its only source of chance."""

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """Tells Optuna that all knobs are drawn together."""
        return self.coding.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Chooses a layout on offer, and returns it as Optuna's parameters."""
        if len(self._offered) == 1:
            return self.coding.encode(self._offered[0])
        # Seeded by the layouts tried so far, so an interruption does not change what follows.
        finished = {tuple(each.params.items()) for each in study.get_trials(deepcopy=False)}
        tried = sum(len(params) == len(search_space) for params in finished)
        rng = random.Random(f"{self._seed} {tried}")
        return self.coding.encode(self.choose(study, trial, rng))

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """Always raises: Optuna asks this only for a value that `sample_relative` did not give."""
        raise ValueError(f"{param_name} is not a knob, or its value is outside the space")
