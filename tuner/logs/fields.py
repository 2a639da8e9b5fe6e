"""Numbers in a line."""

import re
from datetime import datetime
from decimal import Decimal
from functools import cache

NUMBER = r"(?:[-+]?\d{1,30}(?:\.\d*)?(?:[eE][-+]?\d{1,2})?|-?(?:nan|inf)\b)"
WHOLE = r"\d{1,18}"
_STAMP = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d[.,]\d{1,6})")


@cache
def _pattern(name: str) -> re.Pattern[str]:
    words = name.replace(" ", "[ _-]")
    return re.compile(rf"(?<![\w.]){words}['\"]?\s*[:=]\s*['\"]?({NUMBER})([KMBGT]\b)?", re.I)


def number_after(name: str, text: str) -> float | None:
    """As in `name: 1`, `name=1` or `'name': '1'`. A space in the pattern may be _ or -."""
    match = _pattern(name).search(text)
    if match is None:
        return None
    thousands = {"K": 1, "M": 2, "B": 3, "G": 3, "T": 4}.get(match[2], 0)
    return float(match[1]) * 1000.0**thousands


def positive_after(name: str, text: str) -> float | None:
    number = number_after(name, text)
    return number if number and 0 < number < float("inf") else None


def resolution_after(name: str, text: str) -> float:
    """The place of that number's last digit, or 0 if there is no such number."""
    match = _pattern(name).search(text)
    return resolution_of(match[1]) if match else 0


def resolution_of(number: str) -> float:
    """0.01 for `1.20`, and 1 for `120`."""
    exponent = Decimal(number).as_tuple().exponent
    return 10.0**exponent if isinstance(exponent, int) else 0


def stamp_s(text: str) -> float | None:
    """The last time stamp that has parts of a second."""
    for day, time in reversed(_STAMP.findall(text)):
        try:
            return datetime.fromisoformat(f"{day}T{time}+00:00").timestamp()
        except ValueError:
            continue
    return None
