"""Finds the fastest way to train a large model on a given set of GPUs.

The names in `__all__` are public, and docs/python.md describes them. Every module is internal.
"""

from typing import TYPE_CHECKING

from tuner.errors import InputError, TuneError

if TYPE_CHECKING:
    from tuner.api.planning import Plan, Prediction, plan
    from tuner.api.profiling import Finding, Profile, profile
    from tuner.api.study import NoWinnerError, Study, Trial, load, run

__version__ = "0.1.0"
__all__ = [
    "Finding",
    "InputError",
    "NoWinnerError",
    "Plan",
    "Prediction",
    "Profile",
    "Study",
    "Trial",
    "TuneError",
    "__version__",
    "load",
    "plan",
    "profile",
    "run",
]


def __getattr__(name: str) -> object:
    """Imports the API on first use, as every rank server imports this package too."""
    from importlib import import_module

    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = dict.fromkeys(("Plan", "Prediction", "plan"), "planning")
    module = (homes | dict.fromkeys(("Finding", "Profile", "profile"), "profiling")).get(
        name, "study"
    )
    return getattr(import_module(f"tuner.api.{module}"), name)


def __dir__() -> list[str]:
    return __all__
