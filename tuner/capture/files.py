"""Keeps what a script wrote for its launch, which would go away with the overlay."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tuner.capture.isolation import MOST_MIB, Changes
from tuner.capture.stamps import JOB, START, Stamps
from tuner.command.outputs import is_output_name
from tuner.errors import InputError, Notify
from tuner.spec.document import MAX_MIB

_CONFIGS = (".json", ".jsonnet", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".py")
_LOGS = (".log", ".out", ".err")
_OF_INPUTS = re.compile(r"(?i)conf|cfg|recipe|data|tokenizer|pythonpath|^-c[pd]$")
_NAME = re.compile(r"""[^\s"',:;=@\[\]{}()]+""")  # a path inside a longer text
_MOST_NEIGHBOURS = 500


class Copies:
    """Lasting copies of the written files that a launch names, directly or through one of them."""

    def __init__(self, changes: Changes, directory: str, stamps: Stamps) -> None:
        self._changes, self._directory, self._stamps = changes, directory, stamps
        self._written = {
            Path(name): text
            for name, text in changes.files.items()
            if "__pycache__" not in name
            if text is None or _on_disk(Path(name)) != text
        }
        self._kept: set[Path] = set()
        self._outputs: set[Path] = set()
        self._named: dict[tuple[str, str], dict[str, Path]] = {}  # what `_find` gave a setting
        self.root = Path()
        self.is_dated = False  # a copy holds a mark
        self.folders: list[str] = []  # that the script made, and that the launch names

    def keep(self, settings: Iterable[tuple[str, str]], notify: Notify) -> None:
        """Makes the copies for the launch's settings, each a name and a value."""
        self._named = {setting: self._find(*setting) for setting in settings}
        whole = repr([(path, self._written[path]) for path in sorted(self._kept)])
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tune/captured")
        self.root = cache.absolute() / hashlib.sha256(whole.encode()).hexdigest()[:16]
        self._account_for_the_rest(notify)
        for path in sorted(self._kept):
            self._write(path)
            notify(
                f"The script writes {self._shown(path)}. Trials and the export read its copy, "
                f"{self._copy(path)}"
            )
        inputs = {path for paths in self._named.values() for path in paths.values()} - self._outputs
        for path in self._kept:
            above = [each for each in path.parents if each in inputs]
            for folder in (p for p in path.parents if p.is_relative_to([path.parent, *above][-1])):
                self._link_neighbours(folder)

    def for_the_export(self) -> dict[str, str]:
        """The variables that name the folders to make, and the copies that hold marks."""
        variables = {"TUNE_FOLDERS": "\n".join(dict.fromkeys(self.folders))} if self.folders else {}
        return variables | ({"TUNE_COPIES": str(self.root)} if self.is_dated else {})

    def _located(self, text: str) -> Path:
        """The real path of a name, through the links that the script made too."""
        path = Path(os.path.normpath(Path(self._directory, text)))
        for link, target in self._changes.links.items():
            if path.is_relative_to(link):
                return Path(target, path.relative_to(link))
        return Path(os.path.realpath(path))

    def _find(self, name: str, value: str) -> dict[str, Path]:
        """The parts of a value that name what the script wrote. Those files are then kept."""
        found = {}
        for text in filter(None, dict.fromkeys([value, *_NAME.findall(value)])):
            path = self._located(text)
            typed = Path(os.path.normpath(Path(self._directory, text)))
            if any(map(typed.is_relative_to, self._changes.links)):
                found[text] = path
            is_output = is_output_name(name) or path.suffix in _LOGS
            if is_output and path.suffix not in _CONFIGS:
                self._outputs.add(path)
                continue
            inside = [path] if path in self._written else []
            is_too_wide = Path(self._directory).is_relative_to(path)
            if _OF_INPUTS.search(name) and "cache" not in name.lower() and not is_too_wide:
                inside = [each for each in self._written if each.is_relative_to(path)]
            if inside:
                found[text] = path
            for each in inside:
                if each not in self._kept:
                    self._kept.add(each)
                    for word in _paths_in(self._config_text(each)):
                        self._find("", word)
        return found

    def _config_text(self, path: Path) -> str:
        """A written config's words, which may name other files. Empty for any other file."""
        text = self._written[path] or ""
        is_config = path.suffix in (*_CONFIGS, "") and len(text) <= MAX_MIB * 2**20
        return text if is_config and "\0" not in text else ""

    def _copy(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def _shown(self, path: Path) -> Path:
        return path.relative_to(self._directory) if path.is_relative_to(self._directory) else path

    def lasting(self, name: str, value: str) -> str:
        """The value of a setting that `keep` was given, with the copies' paths and with marks."""
        paths = self._named[name, value]

        def place(text: str) -> str:
            path = paths[text]
            if path not in self._outputs and any(x.is_relative_to(path) for x in self._kept):
                return str(self._copy(path))
            self._note_folders(name, [str(path)])
            return self._stamps.marked(name, str(path))

        if value in paths:
            return place(value)
        if paths:
            return _NAME.sub(lambda m: place(m[0]) if m[0] in paths else m[0], value)
        self._note_folders(name, [value])
        return self._stamps.marked(name, value)

    def _note_folders(self, name: str, texts: Iterable[str]) -> None:
        for text in texts:
            for each in (text, text.rpartition("/")[0]) if text and "\n" not in text else ():
                path = self._located(each)
                if each and str(path) in self._changes.folders and not os.access(path, os.F_OK):
                    self.folders.append(self._stamps.marked(name, each))
                    break

    def _write(self, path: Path) -> None:
        if (text := self._written[path]) is None:
            raise InputError(
                f"--capture: the script writes {self._shown(path)} for its launch, and over "
                f"{MOST_MIB} MiB cannot be kept. Make it first, and have the script leave it alone."
            )
        if self._config_text(path):
            self._note_folders("output_dir", dict.fromkeys(_NAME.findall(text)))
            copies = {
                x: str(self._copy(p))
                for x in _paths_in(text)
                if (p := self._located(x)) in self._kept
            }
            copies = {self._stamps.marked("", x): copy for x, copy in copies.items()} | copies
            text = _NAME.sub(lambda m: copies.get(m[0], m[0]), self._stamps.in_text(text))
            self.is_dated |= START in text or JOB in text
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (copy := self._copy(path)).parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)  # never write through a link to the user's own
            copy.write_bytes(os.fsencode(text))
            copy.chmod(0o700)
        except OSError as error:
            raise InputError(
                f"--capture: cannot keep a copy of {self._shown(path)} in {self.root}: "
                f"{error.strerror}. Set XDG_CACHE_HOME to a folder that every node can read."
            ) from None

    def _link_neighbours(self, folder: Path) -> None:
        """Links the files around a copy, since a config may include them by a relative path."""
        with suppress(OSError):
            neighbours = list(folder.iterdir())
            for each in neighbours if len(neighbours) <= _MOST_NEIGHBOURS else ():
                if not self.root.is_relative_to(each):
                    with suppress(FileExistsError):
                        self._copy(each).symlink_to(each)

    def _account_for_the_rest(self, notify: Notify) -> None:
        """Refuses a changed config that no copy can replace, and names the other lost files."""
        lost = [
            path
            for path in sorted(self._written.keys() - self._kept)
            if path.is_relative_to(self._directory) and path.suffix not in _LOGS
            if not any(part.startswith(".") for part in self._shown(path).parent.parts)
            if not any(map(path.is_relative_to, self._outputs - {Path(self._directory)}))
        ]
        for path in (each for each in lost if each.suffix in _CONFIGS and each.exists()):
            raise InputError(
                f"--capture: the script changes {self._shown(path)}, which no flag or variable of "
                "the launch names, so trials would read the old one. Make that change first, or "
                "pass the file to the trainer by a flag or a variable."
            )
        if lost:
            names = ", ".join(str(self._shown(path)) for path in lost[:5])
            names += ", ..." * (len(lost) > 5)
            notify(f"The launch does not name {names}, so what the script writes there is dropped")


def _paths_in(config: str) -> set[str]:
    """The words that may be paths. One with no dot or slash is more likely a key or a choice."""
    return {word for word in _NAME.findall(config) if "." in word or "/" in word}


def _on_disk(path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= MOST_MIB * 2**20:
            return os.fsdecode(path.read_bytes())
    return None
