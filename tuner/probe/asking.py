"""Has a trainer answer questions about its job, and end before it trains."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata, util
from typing import Any, NoReturn

from . import after_import, leave, report

candidates: list[tuple[Sequence[str], Mapping[str, str]]] = []  # each one's flags and variables
_packages: list[str] = []
_judge_s = 0.0


def install(packages: Sequence[str], to_judge: Sequence[Any], judge_s: float) -> None:
    """Takes the packages to look for, the candidates, and the time for judging them."""
    global _judge_s
    _packages[:], candidates[:], _judge_s = packages, to_judge, judge_s
    after_import("torch.distributed", _end_at_a_rendezvous)


def answer(**facts: Any) -> None:
    """Hands facts to tune. Later ones replace earlier ones of the same name."""
    installed = [name for name in _packages if name in sys.modules or util.find_spec(name)]
    report("answer", facts={"packages": {name: _version(name) for name in installed}, **facts})


def _version(package: str) -> str | None:
    """An installed package's version, if it says. It is not imported for that."""
    with suppress(metadata.PackageNotFoundError):
        return getattr(sys.modules.get(package), "__version__", None) or metadata.version(package)
    return None


def plain_fields(holder: Any) -> dict[str, Any]:
    """An object's public attributes that are numbers, switches or text."""
    names = getattr(holder, "__dataclass_fields__", None) or vars(holder)
    values = {name: getattr(holder, name, None) for name in names if not name.startswith("_")}
    return {k: v for k, v in values.items() if isinstance(v, (bool, int, float, str))}


def judge(check: Callable[[], object]) -> NoReturn:
    """Answers why `check` rejects each candidate command, if it does, and ends the process.

    `check` reads `sys.argv` and the environment, as the trainer does.
    """
    script, env, ends_at = sys.argv[0], dict(os.environ), time.monotonic() + _judge_s
    for number, (words, variables) in enumerate(candidates):
        if time.monotonic() > ends_at:
            break
        sys.argv = [script, *words]
        os.environ.update(variables)
        report("answer", facts={f"verdict {number}": _rejection(check)})
        for name in os.environ.keys() - env.keys():
            del os.environ[name]
        os.environ.update({name: env[name] for name in env if os.environ.get(name) != env[name]})
    leave()


def _rejection(check: Callable[[], object]) -> str | None:
    """The reason that the check gives for failing; None if it passes, or fails for a lack here."""
    try:
        check()
    except SystemExit:
        return "its parser does not take the command"
    except (AssertionError, ValueError, NotImplementedError) as error:
        return " ".join(
            (str(error) or str(traceback.extract_tb(error.__traceback__)[-1].line)).split()
        )
    except Exception:
        return None
    return None


def _end_at_a_rendezvous(distributed: Any) -> None:
    """The other ranks will never come, so a script that gets this far has nothing more to say."""
    distributed.init_process_group = lambda *_, **__: leave()
