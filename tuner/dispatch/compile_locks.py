"""torch builds an extension under a file named `lock`. If the builder is killed the file stays,
and older releases of torch then wait for it without end."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

_LONGEST_BUILD_S = 600


def locks_held_by(process: psutil.Process) -> list[Path]:
    """Only the process that made such a lock has it open, and it opens it for reading."""
    paths = [Path(file.path) for file in process.open_files() if file.mode == "r"]
    return [p for p in paths if p.name == "lock" and p.with_name("build.ninja").exists()]


def old_lock(directory: str | None) -> Path | None:
    """In torch's cache, or in a Megatron checkout. It is not ours to remove."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_extensions"
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache)
    with suppress(OSError):
        found = [*root.glob("*/lock"), *root.glob("*/*/lock")]
        if directory:
            for kernels in ("megatron/fused_kernels", "megatron/legacy/fused_kernels"):
                found += Path(directory, kernels).glob("build/lock")
        return next((p for p in found if time.time() - p.stat().st_mtime > _LONGEST_BUILD_S), None)
    return None
