"""Putting a process in the best sandbox that the kernel allows."""

from __future__ import annotations

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import NoReturn

from tuner.sandbox import landlock
from tuner.sandbox.caches import INDUCTOR, inductors, usual_caches
from tuner.sandbox.mounts import Tree

OVERLAY, READ_ONLY, LANDLOCK = KINDS = ("overlay", "read-only", "landlock")  # the best first
VARIABLE = "TUNE_SANDBOX"  # set inside, to the file that lists the caches
# A held process has this value of RLIMIT_LOCKS, which Linux ignores. Descendants inherit it, and
# no daemon, ssh or srun passes it on. probe/held.py has the same numbers.
_RLIMIT_LOCKS, _MARK = 10, 7_414_213
NO_SANDBOX = (
    "tune cannot hold your job here, as the kernel allows it no mount namespace or Landlock. "
    "Nothing was run. With --no-sandbox it runs in place, and may overwrite or delete your files"
)
_ESCAPED = (
    "tune cannot hold this rank, as the prefix starts it outside the sandbox. Run tune inside "
    "that container or host, or pass --no-sandbox, and trials may overwrite your files"
)
_CHECK = f'grep -qs {_MARK} /proc/self/limits || {{ echo "{_ESCAPED}"; exit 1; }}; exec "$@"'
VERIFIED = ("sh", "-c", _CHECK, "sh")  # runs the command that follows only if it is held
REFUSAL = re.compile(
    r"Permission denied|Read-only file system|Value too large for defined data type"
    r"|Invalid cross-device link|Device or resource busy: "
)


@dataclass(frozen=True)
class Hold:
    """What a held job may really write. Paths may be relative to the job's folder."""

    may_write: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()  # its trainer's, beside the usual ones
    outputs: tuple[str, ...] = ()  # a folder that holds one of these is no cache
    fills_caches: bool = True  # if False, an overlay throws away what it writes there too


@cache
def kind_here() -> str | None:
    """The best of `KINDS` on this machine, or None. A new process tries them, as none is undone."""
    command = [sys.executable, "-P", "-m", __package__]
    said = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    return next((kind for kind in KINDS if kind in said), None)


def enter(
    kind: str, hold: Hold, scratch: Path, directory: str, texts: Iterable[str]
) -> Tree | None:
    """Holds this process, which must have one thread, and all that it starts from now on.

    `scratch` is really writable, and `layers_of(scratch)` must be removed after it. `texts` are the
    job's arguments. Returns its file tree, if it has one of its own.
    """

    def located(text: str) -> Path:
        return Path(os.path.realpath(Path(directory, os.path.expanduser(text))))  # noqa: PTH111

    homes, caches = [located("."), located("~")], []
    if hold.fills_caches or kind != OVERLAY:
        kept = [*homes, *map(located, hold.outputs)]
        caches = [located(each) for each in (*usual_caches(os.environ), *hold.caches)]
        caches = [x for x in caches if not any(each.is_relative_to(x) for each in kept)]
    (listing := scratch / "caches.json").write_text(json.dumps(list(map(str, caches))))
    real = [located(str(scratch)), *(path for path in caches if _make(path))]
    real += (path for path in map(located, hold.may_write) if _make(path, bool(path.suffix)))
    os.environ[VARIABLE] = str(listing)
    parts = {part for text in (*texts, *os.environ.values()) for part in re.split("[:=]", text)}
    tree = _confine(kind, real, [*homes, *(located(part) for part in parts if "/" in part)])
    if kind != OVERLAY:
        os.environ.setdefault(INDUCTOR, inductors())
        (scratch / "tmp").mkdir()
        os.environ["TMPDIR"] = str(scratch / "tmp")
    resource.setrlimit(_RLIMIT_LOCKS, (_MARK, resource.getrlimit(_RLIMIT_LOCKS)[1]))
    return tree


def _confine(kind: str, real: list[Path], places: list[Path]) -> Tree | None:
    """`real` starts with the scratch folder."""
    if kind == LANDLOCK:
        landlock.enter(real)
        return None
    (layers := layers_of(real[0])).mkdir()
    return Tree(layers, sorted(set(real)), places, overlays=kind == OVERLAY)


def layers_of(scratch: Path) -> Path:
    """The folder beside `scratch` that takes the writes which are thrown away."""
    return scratch.with_name(f"{scratch.name}.layers")


def caches_of(env: dict[str, str]) -> list[str]:
    """The caches of a held process that has this environment."""
    with suppress(KeyError, OSError):
        return list(json.loads(Path(env[VARIABLE]).read_text()))
    return []


def remove(folder: Path) -> None:
    """Removes a scratch folder. An overlay or a job may have left folders in it that are shut."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _make(path: Path, is_a_file: bool = False) -> bool:
    """Makes a path that is to be writable, if it is missing. Returns whether it is there."""
    with suppress(OSError):
        if not path.exists():
            (path.parent if is_a_file else path).mkdir(parents=True, exist_ok=True)
            if is_a_file:
                path.touch()
    return os.access(path, os.F_OK)


def best_kind() -> str | None:
    """Tries each kind in a child of this process, which must have one thread."""
    for kind in KINDS:
        (scratch := Path(tempfile.mkdtemp(prefix="tune-"), "scratch")).mkdir()
        if (child := os.fork()) == 0:
            status = 1
            try:
                _confine(kind, [scratch.resolve()], [])
                status = 0
            finally:
                os._exit(status)
        works = os.waitpid(child, 0)[1] == 0
        remove(scratch.parent)
        if works:
            return kind
    return None


def output_of(command: Sequence[str], timeout_s: float) -> str:
    """Runs a short command in the sandbox. Raises `SubprocessError` if it fails or is not held."""
    folder = Path(tempfile.mkdtemp(prefix="tune-"))
    settings = [str(kind_here()), json.dumps(asdict(Hold(fills_caches=False))), f"{folder}/held"]
    try:
        words = [sys.executable, "-P", "-m", __package__, *settings, *command]
        done = subprocess.run(words, capture_output=True, text=True, check=True, timeout=timeout_s)
        return done.stdout
    finally:
        remove(folder)


def run_held(kind: str, settings: str, scratch: str, *command: str) -> NoReturn:
    """Becomes a held command. `settings` is a `Hold` as JSON, and `scratch` a folder to make."""
    Path(scratch).mkdir()
    here = Path.cwd()
    try:
        enter(kind, Hold(**json.loads(settings)), Path(scratch), str(here), command)
    except OSError:
        sys.exit(NO_SANDBOX)
    os.chdir(here)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)
