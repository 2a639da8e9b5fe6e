"""The user's own Python files, which only suggest what a script does, and their model's config."""

import os
import re
from contextlib import suppress
from pathlib import Path

from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, read_text
from tuner.spec.models.hub import config_path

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


def model_config(line: CommandLine, name: str, settings: Flags) -> Path | None:
    """The config.json of a model that the job names, at its revision, if this machine has it."""
    modelscope = {**os.environ, **line.env}.get("MODELSCOPE_CACHE", "~/.cache/modelscope/hub")
    revision, cache = settings.value("model_revision") or None, settings.value("cache_dir")
    of_the_hub = {"revision": revision, "cache_dir": str(line.located(cache)) if cache else None}
    for each in (line.located(name), Path(modelscope, "models", name).expanduser(), name):
        if path := config_path(str(each), line.directory, may_download=False, **of_the_hub):
            return path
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
