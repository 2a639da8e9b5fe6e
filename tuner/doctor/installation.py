"""The packages in this Python, and who owns the `tune` command."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import tuner
from tuner.dispatch.node.descendants import old_lock
from tuner.doctor.finding import Finding, Level

INSTALL_TRAIN = 'Install the `train` extra: pip install ".[train]" in a clone.'


def version_of(package: str) -> str | None:
    """Returns a package's installed version, or None if it is missing."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def missing_for_training() -> list[str]:
    """Lists the packages that the built-in trainer needs and that are not installed."""
    return [name for name in ("torch", "deepspeed") if not version_of(name)]


def check_packages(*, needs_ray: bool) -> Iterator[Finding]:
    """Reports the installed versions, missing packages and any old compile lock.

    A missing Ray or Optuna is an error if `needs_ray`, and else a warning.
    """
    found = {name: version_of(name) for name in ("ray", "optuna", "torch", "deepspeed")}
    listed = "".join(f"{name} {version}, " for name, version in found.items() if version)
    python = f"Python {sys.version.split()[0]}, in {sys.executable}"
    yield Finding("installation", "ok", f"tune {tuner.__version__}, {listed}{python}")
    level: Level = "error" if needs_ray else "warning"
    for name in ("ray", "optuna"):
        if not found[name]:
            detail = f"{name.title()} is missing, so no study can run"
            yield Finding("installation", level, detail, "Install tune again.")
    if missing := missing_for_training():
        detail = f"without {' and '.join(missing)}, only a trainer of your own can be tuned"
        yield Finding("installation", "warning", detail, INSTALL_TRAIN)
    if lock := old_lock(str(Path.cwd())):
        detail = f"{lock} is an old compile lock, which a trainer may wait for without end"
        yield Finding("installation", "warning", detail, "Remove it if no build is running.")


def check_command() -> Finding:
    """Checks that `tune` on the PATH is this program, as Ray has a command of that name too."""
    path = shutil.which("tune")
    if path is None:
        fix = f"Add {Path(sys.executable).parent} to the PATH, or use `python -m tuner`."
        return Finding("command", "warning", "there is no `tune` on the PATH", fix)
    with Path(path).open("rb") as file:
        text = file.read(2**14)
    if b"tuner" in text:
        return Finding("command", "ok", f"`tune` is this program: {path}")
    owner = "Ray's" if b"ray.tune" in text else "another program"
    fix = "Use `ptune`, or install this package again after Ray."
    return Finding("command", "warning", f"`tune` is {owner}: {path}", fix)
