"""Settings that a script has in its code, as a file that trials and the export both carry."""

import inspect
from collections.abc import Mapping
from functools import cache
from pprint import pformat
from typing import Any

from tuner import probe
from tuner.command.launch import OVERRIDES, File
from tuner.probe import overrides

_HEAD = '''"""Changes a few settings as the script starts. The launch script's header lists them."""

from __future__ import annotations

import functools
import itertools
import sys
from importlib import abc, machinery, util
from pathlib import Path

_patches = {}
'''


def carried(values: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """The launch's file for these values, by library and name; none if there are no values."""
    if not (values := {library: own for library, own in values.items() if own}):
        return {}
    calls = ["sys.meta_path.insert(0, _Finder())"]
    for library, own in values.items():
        plain = {k: {"file": v.name} if isinstance(v, File) else v for k, v in own.items()}
        calls.append(f"set_in_{library}({pformat(plain, width=100, sort_dicts=False)})")
    calls.append("run_next_sitecustomize(Path(__file__).parent)")
    return {OVERRIDES: "\n\n".join([_HEAD, *_functions(*values), "\n".join(calls) + "\n"])}


@cache
def _functions(*libraries: str) -> list[str]:
    own = [getattr(overrides, f"set_in_{library}") for library in libraries]
    sources = [inspect.getsource(each) for each in own]
    used = [x for x in (overrides.rebuilt, probe.before) if f"{x.__name__}(" in "".join(sources)]
    common = (probe.run_next_sitecustomize, probe.after_import, probe._Finder)
    return [*sources, *map(inspect.getsource, (*used, *common))]
