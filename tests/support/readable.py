"""Long JSON as YAML that a reviewer can read.

Of a list of rows, the first is whole. Each other is one line: its layout, if it has one, and how
the rest differs from the row above. So a change that all rows share shows once.
"""

import json
import math
import re
import shlex
from difflib import SequenceMatcher
from itertools import pairwise

import yaml

# A line names only the knobs that differ from these.
PLAIN = {
    **dict.fromkeys(("mp", "pp", "cp", "dp", "ep", "interleave", "recompute_layers"), 1),
    **dict.fromkeys(("scatter_gather", "partition_activations", "sequence_parallel"), False),
    "zero": 0,
    "recompute": "none",
}


def readable(value):
    return yaml.safe_dump(_folded(_opened(value)), sort_keys=False, width=math.inf)


def _opened(value, key=""):
    """With each flag of a command beside its values, and each JSON file parsed."""
    if isinstance(value, dict):
        return {name: _opened(each, name) for name, each in value.items()}
    if isinstance(value, list):
        if key == "command":
            return re.split(r" (?=--)", shlex.join(value))
        return [_opened(each) for each in value]
    return json.loads(value) if key.endswith(".json") else value


def _folded(value):
    if isinstance(value, dict):
        return {name: _folded(each) for name, each in value.items()}
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        return [_folded(value[0]), *(_line(above, row) for above, row in pairwise(value))]
    return value


def _line(above, row):
    if not (above.get("layout") and row.get("layout")):
        return " ".join(_changes(above, row))
    layout = _changes(PLAIN, row["layout"])
    return " ".join([*layout, "|", *_changes(above | {"layout": row["layout"]}, row)])


def _changes(old, new, prefix=""):
    yield from (f"no {prefix}{key}" for key in old if key not in new)
    for key, value in new.items():
        if key in old and repr(old[key]) == repr(value):  # as 1 == True
            continue
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            yield from _changes(old[key], value, f"{prefix}{key}.")
        elif key == "command" and value and old.get(key):
            yield from _edits(old[key], value)
        else:
            yield f"{prefix}{key}={json.dumps(value, separators=(',', ':'))}"


def _edits(old, new):
    """As `[old flags => new flags]`. Flags that replace none name the one that they follow."""
    for kind, i, j, k, m in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "insert" and i:
            yield f"[after {old[i - 1].split()[0]} => {' '.join(new[k:m])}]"
        elif kind != "equal":
            yield f"[{' '.join([*old[i:j], '=>', *new[k:m]])}]"
