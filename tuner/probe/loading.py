"""Puts the probe in a folder, from which any Python with that folder on its path loads it."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# A job may also start an older Python, such as its system's. There it gives way to the user's own.
_SITECUSTOMIZE = """import os, sys
if sys.version_info < (3, 8):
    sys.path.remove(os.path.dirname(__file__))
    ours = sys.modules.pop("sitecustomize")  # Python 2 clears a module that nothing holds
    import sitecustomize
else:
    import json, tune_probe
    tune_probe.start(json.loads({instruments!r}))
"""


def write_probe(folder: Path, instruments: Mapping[str, Mapping[str, Any]]) -> None:
    """Writes the package, and the `sitecustomize` that starts it with these instruments."""
    compiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(__file__).parent, folder / "tune_probe", ignore=compiled)
    start = _SITECUSTOMIZE.format(instruments=json.dumps(instruments))
    (folder / "sitecustomize.py").write_text(start, encoding="utf-8")


if __name__ == "__main__":  # for a trial's own script
    write_probe(Path(sys.argv[1]), json.loads(sys.argv[2]))
