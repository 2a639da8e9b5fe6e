"""What a trainer is asked about its job, and the hook's files. study/asking.py runs it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tuner import hook
from tuner.command.flags import Flags

# A job may also start an older Python, such as its system's. There it gives way to the user's own.
_SITECUSTOMIZE = """import os, sys
if sys.version_info < (3, 8):
    sys.path.remove(os.path.dirname(__file__))
    ours = sys.modules.pop("sitecustomize")  # Python 2 clears a module that nothing holds
    import sitecustomize
else:
    import json, tune_hook
    tune_hook.start(json.loads({settings!r}))
"""


@dataclass(frozen=True)
class Question:
    """How to run a trainer so that it only answers."""

    family: str  # the hook's module for it
    library: str  # that the user's Python must have
    flags: Flags  # the user's, under a trial's guards
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    packages: tuple[str, ...] = ()  # that switches need; the answer lists those that are installed


def hook_files(settings: Mapping[str, object]) -> dict[str, str]:
    """The files that load the hook with these settings, from a folder on PYTHONPATH."""
    start = _SITECUSTOMIZE.format(settings=json.dumps(settings))
    return {"sitecustomize.py": start, **_sources(settings.get("family"))}


@cache
def _sources(family: str | None) -> dict[str, str]:
    folder = Path(hook.__file__).parent
    paths = [folder / f"{name}.py" for name in ("__init__", "held", "trackers")]
    paths += [folder / "clock.py", *sorted(folder.glob(f"{family}*.py"))] if family else []
    return {f"tune_hook/{path.name}": path.read_text() for path in paths}
