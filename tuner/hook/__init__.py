"""The hook: code that runs in the user's own Python, and changes none of their files.

This package is copied to a scratch folder as `tune_hook`, beside a `sitecustomize` that calls
`start`. It uses only the standard library of Python 3.8, and only relative imports. It patches a
trainer's modules as they are imported. docs/trainers.md says what it does in a trial.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from importlib import abc, machinery, util
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

settings: dict[str, Any] = {}  # from tune: the trainer's `family`, and what to do in it
_patches: dict[str, list[Callable[[Any], None]]] = {}


def start(given: dict[str, Any]) -> None:
    """Sets the guards, patches the settings' family, and runs the user's `sitecustomize`."""
    settings.update(given)
    sys.meta_path.insert(0, _Finder())
    if is_asking():
        after_import("torch.distributed", _end_at_a_rendezvous)
    for instrument in filter(None, ["held", "trackers", settings.get("family")]):
        importlib.import_module(f"{__name__}.{instrument}").install()
    here = Path(__file__).resolve().parents[1]
    others = [folder for folder in sys.path if Path(folder).resolve() != here]
    theirs = machinery.PathFinder.find_spec("sitecustomize", others)
    if theirs and theirs.loader:
        sys.modules["sitecustomize"] = module = util.module_from_spec(theirs)
        theirs.loader.exec_module(module)


def is_asking() -> bool:
    """True if this process is only to answer questions, and must end before it trains."""
    return "answers" in settings


def answer(**facts: Any) -> None:
    """Hands facts to tune. Later ones replace earlier ones of the same name."""
    if not Path(settings["answers"]).exists():
        facts["packages"] = [
            name for name in settings["packages"] if name in sys.modules or util.find_spec(name)
        ]
    with Path(settings["answers"]).open("a", encoding="utf-8") as file:
        file.write(json.dumps(facts, default=str) + "\n")


def leave(status: int = 0) -> NoReturn:
    """Ends the process at once, so that no `finally` of the script can save anything."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def say(**record: Any) -> None:
    """Prints a `[tune]` line, in one write and on a line of its own."""
    os.write(1, f"\n[tune] {json.dumps(record)}\n".encode())


def say_whole_steps(why: str) -> None:
    """Says in the trial's log why its steps are not shortened."""
    os.write(1, f"\ntune runs whole steps, as {why}\n".encode())


def plain_fields(holder: Any) -> dict[str, Any]:
    """An object's public attributes that are numbers, switches or text."""
    names = getattr(holder, "__dataclass_fields__", None) or vars(holder)
    values = {name: getattr(holder, name, None) for name in names if not name.startswith("_")}
    return {k: v for k, v in values.items() if isinstance(v, (bool, int, float, str))}


def judge(check: Callable[[], object]) -> NoReturn:
    """Answers why `check` rejects each candidate command, if it does, and ends the process.

    `check` reads `sys.argv` and the environment, as the trainer does.
    """
    script, env, ends_at = sys.argv[0], dict(os.environ), time.monotonic() + settings["judge_s"]
    for number, (words, variables) in enumerate(settings.get("candidates", ())):
        if time.monotonic() > ends_at:
            break
        sys.argv = [script, *words]
        os.environ.update(variables)
        answer(**{f"verdict {number}": _rejection(check)})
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
        import traceback

        return " ".join(
            (str(error) or str(traceback.extract_tb(error.__traceback__)[-1].line)).split()
        )
    except Exception:
        return None
    return None


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Calls `patch` with the module `name` as soon as it has been imported."""
    _patches.setdefault(name, []).append(patch)


def _end_at_a_rendezvous(distributed: Any) -> None:
    """The other ranks will never come, so a script that gets this far has nothing more to say."""
    distributed.init_process_group = lambda *_, **__: leave()


class _Finder(abc.MetaPathFinder):
    """Lets the later finders find a module, and has its loader apply our patches."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        if name not in _patches:
            return None
        # An earlier finder has declined, or wraps the others as this one does, and would recurse.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (each for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module"):
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for patch in _patches.pop(module.__name__, ()):
                    patch(module)

            loader.exec_module = execute_and_patch
        return spec
