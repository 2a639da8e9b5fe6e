"""Writing a file so that a reader, or a crash, sees all of it or none."""

import os
from pathlib import Path


def write_atomically(path: Path, text: str, *, executable: bool = False) -> None:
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
