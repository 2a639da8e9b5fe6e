"""The probe: code that runs in the user's own Python, and changes none of their files.

This package is copied to a scratch folder as `tune_probe`, beside a `sitecustomize` that calls
`start`. It uses only the standard library of Python 3.8, the user's torch, and relative imports.
An instrument is a module here with an `install` function, whose keywords are its settings.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import abc, machinery, util
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

CHANNEL = "TUNE_PROBE"  # the variable that names this rank's file of reports
_GUARDS = ("held", "trackers")
_patches: dict[str, list[Callable[[Any], None]]] = {}


def start(instruments: Mapping[str, Mapping[str, Any]]) -> None:
    """Installs the guards and these instruments, and runs the user's `sitecustomize`."""
    sys.meta_path.insert(0, _Finder())
    for name in (*_GUARDS, *instruments):
        importlib.import_module(f"{__name__}.{name}").install(**instruments.get(name, {}))
    run_next_sitecustomize(Path(__file__).parents[1])


def run_next_sitecustomize(own: Path) -> None:
    """Runs the `sitecustomize` that the one in this folder has hidden."""
    folders = [Path(folder).resolve() for folder in sys.path]
    later = [str(each) for each in folders[folders.index(own.resolve()) :] if each != own.resolve()]
    theirs = machinery.PathFinder.find_spec("sitecustomize", later)
    if theirs and theirs.loader:
        sys.modules["sitecustomize"] = module = util.module_from_spec(theirs)
        theirs.loader.exec_module(module)


def report(event: str, **record: Any) -> None:
    """Hands tune a record. It does not go through the log, which a script may redirect or flood."""
    line = json.dumps({"event": event, **record}, default=str) + "\n"
    with Path(os.environ[CHANNEL]).open("ab", buffering=0) as channel:
        channel.write(line.encode())


def leave(status: int = 0) -> NoReturn:
    """Ends the process at once, so that no `finally` of the script can save anything."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Calls `patch` with the module `name` as soon as it has been imported."""
    if name in sys.modules:  # in a rank that was forked warm
        patch(sys.modules[name])
    else:
        _patches.setdefault(name, []).append(patch)


def before(owner: Any, name: str, call: Callable[..., None]) -> None:
    """Has a function or a method first hand its arguments to `call`, if the owner has it."""
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def function(*given: Any, **named: Any) -> Any:
            call(*given, **named)
            return original(*given, **named)

        setattr(owner, name, function)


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
