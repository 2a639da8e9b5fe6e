"""The ways in which programs write one value: as it is, escaped, quoted or encoded."""

import base64
import os
import re

from tuner.trainers.secrets import SHORTEST

_CONTROLS = {"\n": "n", "\r": "r", "\t": "t"}
_ESCAPES = r"\\{1,8}"  # each round of quoting doubles them


def pattern_of(value: str) -> str:
    """As it is, or as JSON, `repr`, a shell, a URL or HTML has it."""
    pattern = "".join(map(_character, value))
    # A short one must not be found inside a word or a number, such as a step's time.
    return pattern if len(value) >= SHORTEST else rf"(?<![\w.]){pattern}(?!\w|\.\d)"


def plain_part(value: str) -> str:
    """The longest stretch that every one of those spellings has."""
    parts: list[str] = re.findall(r"[A-Za-z0-9]*", value)
    return max(parts, key=len)


def in_base64(value: str) -> list[str]:
    """At each of the three offsets, as in a Basic header, less the ends that neighbours change."""
    if len(value) < SHORTEST:
        return []
    raw = os.fsencode(value)
    whole = (raw[skip : skip + (len(raw) - skip) // 3 * 3] for skip in range(3))
    return [base64.b64encode(each).decode() for each in whole]


def _character(one: str) -> str:
    if one.isascii() and one.isalnum():
        return one
    raw, units = os.fsencode(one), one.encode("utf-16-be", "surrogatepass").hex()
    coded = [
        "".join(f"%(?:25)?{byte:02x}" for byte in raw),
        "".join(f"{_ESCAPES}(?:x{byte:02x}|{byte:03o})" for byte in raw),
        "".join(f"{_ESCAPES}u{units[at : at + 4]}" for at in range(0, len(units), 4)),
        f"{_ESCAPES}(?:x{ord(one):02x}|U{ord(one):08x})",
        f"&#(?:0*{ord(one)}|x0*{ord(one):x});",
    ]
    others = {
        "'": ["'\"'\"'", r"'\\''", "''", "&apos;"],
        '"': ['""', "&quot;"],
        " ": [r"\+"],
        "&": ["&amp;"],
        "<": ["&lt;"],
        ">": ["&gt;"],
    }.get(one, [])
    control = [_ESCAPES + _CONTROLS[one]] if one in _CONTROLS else []
    # The plain one first would take the & of &amp; and leave the rest.
    plain = rf"\\{{0,8}}{re.escape(one)}" if one != "\\" else r"(?:\\{8}|\\{4}|\\{2}|\\)"
    return f"(?:(?i:{'|'.join(coded)})|{'|'.join([*others, *control, plain])})"
