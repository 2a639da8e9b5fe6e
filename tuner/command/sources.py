"""The user's own Python files, which only suggest what a script does."""

import os
import re
from contextlib import suppress
from pathlib import Path

from tuner.command.line import CommandLine
from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, read_text

_IMPORTED = re.compile(r"^\s*(?:from|import) \.?([\w.]+)", re.MULTILINE)


def sources_of(line: CommandLine) -> dict[str, str]:
    """The script, and then the files beside it that it imports, by name. Any may be missing."""
    script = _module_file(line) if "-m" in line.command[1:2] else Path(line.program)
    found = _read(line, [script])
    modules = (
        name.replace(".", "/") for text in found.values() for name in _IMPORTED.findall(text)
    )
    return found | _read(line, [script.parent / f"{name}.py" for name in modules])


def line_with(pattern: str, sources: dict[str, str]) -> str | None:
    """The first place that matches a pattern, as `file:line`."""
    for name, text in sources.items():
        if found := re.search(pattern, text):
            return f"{name}:{1 + text.count(chr(10), 0, found.start())}"
    return None


def _module_file(line: CommandLine) -> Path:
    """The file that `-m` runs: here, on PYTHONPATH, or installed beside the command's Python."""
    name = line.program.replace(".", "/")
    listed = {**os.environ, **line.env}.get("PYTHONPATH", "").split(os.pathsep)
    installed = Path(line.command[0]).parent.parent.glob("lib/python*/site-packages")
    folders, ends = ("", *listed, *map(str, installed)), (".py", "/__main__.py")
    paths = [Path(folder, name + end) for folder in folders for end in ends]
    return next((path for path in paths if os.access(line.located(str(path)), os.R_OK)), paths[0])


def _read(line: CommandLine, paths: list[Path]) -> dict[str, str]:
    found = {}
    for path in paths:
        with suppress(InputError):
            found[str(path)] = read_text(line.located(str(path)), MAX_MIB, "script")
    return found
