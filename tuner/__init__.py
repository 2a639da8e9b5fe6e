"""Finds the fastest way to train a large model on a given set of GPUs.

The names in `__all__` are public, and docs/python.md describes them. Every module is internal.
"""

from typing import TYPE_CHECKING

from tuner.errors import InputError, TuneError

if TYPE_CHECKING:
    from tuner.api.planning import Plan, Prediction, plan
    from tuner.api.study import NoWinnerError, Study, Trial, load, run

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "NoWinnerError",
    "Plan",
    "Prediction",
    "Study",
    "Trial",
    "TuneError",
    "__version__",
    "load",
    "plan",
    "run",
]


def __getattr__(name: str) -> object:
    """Imports the API on first use, as every rank server imports this package too."""
    from importlib import import_module

    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "planning" if name in ("Plan", "Prediction", "plan") else "study"
    return getattr(import_module(f"tuner.api.{module}"), name)


def __dir__() -> list[str]:
    return __all__
