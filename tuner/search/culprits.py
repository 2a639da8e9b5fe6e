"""Which values of own knobs are broken on this cluster, judged by the trials that crashed.

A layout crashes if any of its values is broken, or else by chance: a noisy-or model (Pearl 1988),
solved by belief propagation. The user's own values are taken to work.
"""

import re
from collections.abc import Mapping, Sequence
from math import prod

from tuner.knobs.knob import Value
from tuner.knobs.switches import SWITCHES_BY_NAME
from tuner.records import Outcome, Trial

OwnValue = tuple[str, Value]
# All assumed.
BROKEN = 0.02  # the chance that a value is broken, before any trial
_OTHER_CAUSE = 0.03  # that a layout crashes although none is
_RUNS_ANYWAY = 0.02  # that a layout runs although one is, as it breaks only some structures
_NAMED = 100  # how much likelier an error is to name the culprit than another switch
_ROUNDS = 8
_CRASHES = (Outcome.UNKNOWN, Outcome.INVALID_CONFIG, Outcome.HANG_TIMEOUT, Outcome.NUMERIC)


def has_crashed(trial: Trial) -> bool:
    """True if the trial failed in a way that a switch may have caused."""
    return trial.outcome in _CRASHES


def chances_broken(trials: Sequence[Trial], trusted: Mapping[str, Value]) -> dict[OwnValue, float]:
    """The chance that each tried value is broken. One that is not listed has `BROKEN`."""
    odds: dict[OwnValue, float] = {}
    crashes: list[dict[OwnValue, float]] = []  # each one's factor on its values' odds
    ran = {trial.layout for trial in trials if trial.measurement}
    for trial in trials:
        values = [pair for pair in trial.layout.own if trusted.get(pair[0]) != pair[1]]
        is_crash = has_crashed(trial) and trial.layout not in ran
        cause = (is_crash and trial.result and trial.result.cause) or ""
        for pair in values:
            factor = _RUNS_ANYWAY if trial.measurement else _NAMED if _names(cause, pair[0]) else 1
            odds[pair] = odds.get(pair, BROKEN / (1 - BROKEN)) * factor
        crashes += [dict.fromkeys(values, 1.0)] * is_crash
    for factors in crashes * _ROUNDS:
        apart = {pair: odds[pair] / factor for pair, factor in factors.items()}
        none_broken = prod(1 / (1 + each) for each in apart.values())
        for pair, each in apart.items():
            factors[pair] = 1 / (1 - (1 - _OTHER_CAUSE) * none_broken * (1 + each))
            odds[pair] = each * factors[pair]
    return {pair: each / (1 + each) for pair, each in odds.items()} | dict.fromkeys(
        trusted.items(), 0.0
    )


def _names(cause: str, name: str) -> bool:
    """True if an error's text names this knob."""
    words = name in SWITCHES_BY_NAME and SWITCHES_BY_NAME[name].words
    return re.search(words or rf"\b{name.replace('_', '.')}\b", cause, re.IGNORECASE) is not None
