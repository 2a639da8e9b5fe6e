"""Takes secrets out of a rank's output, however they are spelled there."""

import os
import re
from collections.abc import Iterable, Iterator

from tuner.trainers.secrets import SHORTEST
from tuner.trainers.spellings import in_base64, pattern_of, plain_part


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        values = dict.fromkeys(form for secret in secrets for form in _forms(secret))
        # Looking for the plain part first keeps a flood of output cheap.
        self._patterns = [(plain_part(value).encode(), pattern_of(value)) for value in values]

    def redacted(self, data: bytes) -> bytes:
        for plain, pattern in self._patterns:
            if plain in data:
                data = re.sub(os.fsencode(pattern), b"***", data)
        return data

    def cut_near(self, data: bytes, place: int) -> int:
        """`place`, or the end of the secret that lies across it."""
        patterns = (os.fsencode(pattern) for plain, pattern in self._patterns if plain in data)
        spans = (match.span() for pattern in patterns for match in re.finditer(pattern, data))
        return max((end for start, end in spans if start < place < end), default=place)


def _forms(secret: str) -> Iterator[str]:
    yield secret
    # Output is read by the line, so a key of many lines is never seen whole.
    yield from (line for line in map(str.strip, secret.splitlines()) if len(line) >= SHORTEST)
    yield from in_base64(secret)
