"""Writing files: whole or not at all, and without losing one that the user has edited."""

import hashlib
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

_LARGEST_OUTPUT_BYTES = 2**28


def write_atomically(path: Path, text: str, *, executable: bool = False) -> None:
    """Writes a file whole or not at all, by renaming a synced draft over it."""
    draft = path.with_name(f".{path.name}.tune-draft")
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        with os.fdopen(os.open(draft, flags, 0o777 if executable else 0o666), "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def replace_keeping(
    path: Path, text: str, digests: Path, label: str, *, executable: bool = False
) -> Path | None:
    """Writes a file, first keeping a copy of the old one unless tune wrote it as it stands.

    `digests` is a file that lists the SHA-256 of each text that tune has written, and gains this
    one. Returns the copy, if it made one, named with `label` as in `name.LABEL-1.sh`.
    """
    digest, copy = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest(), None
    written = digests.read_text(errors="replace").split() if digests.exists() else []
    if path.exists() and _digest_of(path) not in (digest, *written):
        names = (path.with_name(f"{path.stem}.{label}-{n}{path.suffix}") for n in count(1))
        copy = next(name for name in names if not os.path.lexists(name))
        try:
            copy.hardlink_to(path)  # needs no room, however large the file
        except OSError:
            shutil.copy2(path, copy)
    if digest not in written:
        # In a study that is only readable, the next write makes a needless copy.
        with suppress(OSError), digests.open("a") as file:
            file.write(f"{digest}\n")
    write_atomically(path, text, executable=executable)
    return copy


def _digest_of(path: Path) -> str | None:
    """The file's SHA-256, or None if it is unreadable or too large to be an output of tune's."""
    with suppress(OSError), path.open("rb") as file:
        if path.stat().st_size <= _LARGEST_OUTPUT_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None
