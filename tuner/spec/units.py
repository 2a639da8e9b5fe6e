"""Sizes and durations as people write them."""

import re

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_MIB = {"k": 2**-10, "m": 1, "g": 2**10, "t": 2**20}
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def parse_size_mib(text: str) -> float:
    """GB means GiB, as it does on a GPU's data sheet."""
    match = re.fullmatch(rf"{_NUMBER}\s*([kmgt])(?:i?b|i)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a size above 0 with a unit, such as 16GiB or 200MiB")
    return float(match[1]) * _MIB[match[2]]


def parse_duration_s(text: str) -> float:
    cleaned = text.strip().lower()
    if match := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", cleaned):
        return 3600.0 * int(match[1]) + 60 * int(match[2]) + int(match[3])
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", cleaned)
    if not match or match[2] not in _SECONDS:
        raise ValueError(f"{text!r} is not a duration, such as 90s, 10m, 2h or 1:30:00")
    return float(match[1]) * _SECONDS[match[2]]


def parse_share(text: str) -> float:
    number, percent, rest = text.strip().partition("%")
    try:
        share = float(number) / (100 if percent else 1)
    except ValueError:
        share = -1
    if rest or not 0 <= share < 1:
        raise ValueError(f"{text!r} is not a share below the whole, such as 5% or 0.05")
    return share
