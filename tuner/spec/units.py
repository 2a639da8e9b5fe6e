"""Sizes and durations as people write them."""

import re

LONGEST_S = 365 * 24 * 3600
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_MIB = {"k": 2**-10, "m": 1, "g": 2**10, "t": 2**20}
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_size_mib(text: str) -> float:
    """Parses a size such as `16GiB` into MiB. GB means GiB, as it does on a GPU's data sheet."""
    match = re.fullmatch(rf"{_NUMBER}\s*([kmgt])(?:i?b|i)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a size above 0 with a unit, such as 16GiB or 200MiB")
    return float(match[1]) * _MIB[match[2]]


def parse_duration_s(text: str) -> float:
    """Parses a duration such as `90s`, `1h30m` or `1:30:00` into seconds.

    `1:30` is refused: it is minutes to Slurm, and hours to most people.
    """
    cleaned = text.strip().lower()
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", cleaned):
        days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if re.fullmatch(rf"{_NUMBER}(e[+-]?\d{{1,2}})?", cleaned):
        return float(cleaned)
    parts = re.findall(rf"{_NUMBER}\s*([a-z]+)", cleaned[:100])
    is_whole = "".join(number + unit for number, unit in parts) == cleaned.replace(" ", "")
    if not (parts and is_whole and all(unit in _SECONDS for _, unit in parts)):
        raise ValueError(f"{text[:60]!r} is not a duration, such as 90s, 10m, 1h30m or 1:30:00")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def clock(seconds: float) -> str:
    """Formats seconds as in 1:30:00, which schedulers read too."""
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def counted(count: int, noun: str, ending: str = "s") -> str:
    """Formats a count with its noun, as in `1 trial` and `2 trials`."""
    return f"{count:,} {noun}{ending * (count != 1)}"


def hours_unit(device: str) -> str:
    """What the time of a kind of device is counted in."""
    return "GPU-hours" if device == "cuda" else "rank-hours"


def parse_share(text: str) -> float:
    """Parses `5%` or `0.05` into a share that is at least 0 and below 1."""
    number, percent, rest = text.strip().partition("%")
    try:
        share = float(number) / (100 if percent else 1)
    except ValueError:
        share = -1
    if rest or not 0 <= share < 1:
        raise ValueError(f"{text!r} is not a share below the whole, such as 5% or 0.05")
    return share


def span(hours: float) -> str:
    """Formats hours as days, hours, minutes or seconds, whichever suits."""
    if hours >= 48:
        return f"{hours / 24:,.1f} days"
    if hours >= 1:
        return f"{hours:.1f} hours"
    return f"{hours * 60:.0f} minutes" if hours > 1 / 30 else f"{hours * 3600:.0f} seconds"


def parse_amount(text: str) -> float:
    """Parses a positive number such as `300B`, `1.4T` or `3e11`."""
    match = re.fullmatch(rf"{_NUMBER}(e\d{{1,2}})?\s*([kmbt]?)", text.strip().lower()[:100])
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a number above 0, such as 300B, 1.4T or 3e11")
    return float(match[1] + (match[2] or "")) * 1000.0 ** ("", "k", "m", "b", "t").index(match[3])


def gpus_in(gres: str) -> int:
    """The GPUs in one of Slurm's lists of resources, such as `gpu:a100:4(IDX:0-3),nic:1`."""
    entries = re.sub(r"\([^)]*\)", "", gres).split(",")
    return sum(int(m[1]) for e in entries if (m := re.fullmatch(r"gpu(?::[^:]+)?:(\d+)", e)))
