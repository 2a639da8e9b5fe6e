"""The sampler seam."""

import random
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from tuner.space.coding import distributions, encode
from tuner.space.layout import Layout


class LayoutSampler(BaseSampler):
    """An Optuna sampler that draws a whole layout from those on offer.

    Knobs drawn one by one would make invalid layouts and repeats. Subclasses write `choose`.
    """

    def __init__(self, space: Sequence[Layout], seed: int) -> None:
        self.distributions = distributions(space)
        self._seed = seed
        self._offered = space

    def offer(self, candidates: Sequence[Layout]) -> None:
        self._offered = candidates

    @abstractmethod
    def choose(
        self, candidates: Sequence[Layout], study: Study, trial: FrozenTrial, rng: random.Random
    ) -> Layout: ...

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        # Seeded by the layouts tried so far, so an interruption does not change what follows.
        finished = {tuple(each.params.items()) for each in study.get_trials(deepcopy=False)}
        tried = sum(len(params) == len(search_space) for params in finished)
        rng = random.Random(f"{self._seed} {tried}")
        return encode(self.choose(self._offered, study, trial, rng))

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise ValueError(f"{param_name} is not a knob, or its value is outside the space")
