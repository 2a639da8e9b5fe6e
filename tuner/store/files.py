"""A study's files: written whole or not at all, and named in the error if they are damaged."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

from pydantic import ValidationError

from tuner.errors import InputError
from tuner.spec.fields import Frozen

FORMAT = 1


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


@contextmanager
def naming_damage(path: Path, fix: str) -> Iterator[None]:
    """Turns a failure to make sense of the file into an `InputError` that ends with `fix`."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AssertionError) as error:
        problem = f"{type(error).__name__}: {error}"
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise InputError(f"{path} is damaged ({problem}). {fix}") from None


class JsonFile(Frozen):
    """The content of one of a study's JSON files, which also holds the version of the format."""

    fix: ClassVar[str]  # what the user can do if it is damaged

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads the file. If there is none, each field has its default."""
        with naming_damage(path, cls.fix):
            content = {**json.loads(path.read_bytes())} if path.exists() else {}
            if (version := content.pop("format", FORMAT)) != FORMAT:
                raise InputError(
                    f"{path} has format {version}, and this tune reads format {FORMAT}. "
                    "Upgrade tune to open it."
                )
            return cls.model_validate(content)

    def write(self, path: Path, *, is_terse: bool = False) -> None:
        """Replaces the file. A terse one is a single line, without the values that are defaults."""
        content = {"format": FORMAT} | self.model_dump(mode="json", exclude_defaults=is_terse)
        write_atomically(path, json.dumps(content, indent=None if is_terse else 2) + "\n")
