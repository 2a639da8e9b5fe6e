"""Numbers and units in cells."""

import re
from collections.abc import Iterable
from typing import Literal

DecimalMark = Literal[".", ","] | None  # the decimal mark, where a table shows it

_GAP = r"[ '\u2019\u2009\u202f\xa0]"  # between thousands
NUMBER = rf"(?:\d{{1,3}}(?:{_GAP}\d{{3}})+(?!\d)(?:[.,]\d+)?|"
NUMBER += r"\d[\d.,]{0,40}|[.,]\d+)(?:[eE][+-]?\d{1,2})?"
_SECOND, _STEP = r"s(?:ec(?:ond)?s?)?", r"(?:it(?:er(?:ation)?)?|step|batch)"
_UNITS = {
    "samples/s": rf"(?:samples?|images?|imgs?|seqs?|sequences?) ?(?:/|per) ?{_SECOND}",
    "tokens/s": rf"tok(?:en)?s? ?(?:/|per) ?{_SECOND}",
    "steps/s": rf"{_STEP}s? ?/ ?{_SECOND}",
    "ms": rf"ms(?:ec)?(?: ?/ ?{_STEP})?",
    "s": rf"{_SECOND}(?: ?/ ?{_STEP})?",
    "mib": r"mi?b",
    "gib": r"gi?b",
}
UNIT = rf"(?:{'|'.join(_UNITS.values())})(?![a-z/])"
# Units and multipliers that are not read. One of them after a number is no remark.
OTHER_UNIT = (
    r"(?:min(?:ute)?s?|h(?:ou)?rs?|days?|[un\xb5\u03bc]s(?:ec)?|(?:milli|micro|nano)sec\w*|[hkmg]"
    r"|[kt]i?b|bytes?|thousands?|[mb]illions?|bn|percent|tokens?|samples?|[ft]ps)\b"
    r"|[%\u2030\u5343\u4e07\u5104\u4ebf\u5206\u6beb]"
)
PER_GPU = re.compile(r"(?i) ?(?:/ ?|(?<![a-z])per[ _-]?)(?:gpu|device)(?![a-z])")
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_PLAIN = re.compile(r"(?<![\w.,/-])\d+(?:[.,]\d+)+(?![\d.,/])")


class UnreadableError(ValueError):
    """A row or a cell cannot be read. The message says why."""


def unit_of(text: str) -> str:
    """Returns the standard name of a unit that matches `UNIT`, such as `ms` for `msec/iter`."""
    return next(unit for unit, pattern in _UNITS.items() if re.fullmatch(pattern, text.lower()))


def decimal_mark(cells: Iterable[str]) -> DecimalMark:
    """Infers the decimal mark from unambiguous numbers; None if they show both or neither."""
    marks: set[DecimalMark] = set()
    for number in (found for cell in cells for found in _PLAIN.findall(cell)):
        last = re.findall(r"[.,]", number)[-1]
        if not _GROUPED.fullmatch(number) and number.count(last) == 1:
            marks.add(last)
    return marks.pop() if len(marks) == 1 else None


def number_of(text: str, mark: DecimalMark, *, is_whole: bool = False) -> float:
    """Parses a number that may have thousands separators or a decimal comma.

    `1,234` and `1.234` are ambiguous. They are 1234 if `is_whole` says that an integer is expected,
    or if the table's decimal `mark` is the other sign. With no `mark`, `1.234` is otherwise a
    decimal and `1,234` raises `UnreadableError`.
    """
    digits = re.sub(_GAP, "", text).rstrip(".,")
    marks = re.findall(r"[.,]", digits)
    decimal = marks[-1] if marks and marks.count(marks[-1]) == 1 else None
    if _GROUPED.fullmatch(digits) and (is_whole or mark not in (None, decimal)):
        decimal = None
    elif _GROUPED.fullmatch(digits) and mark is None and decimal == ",":
        raise UnreadableError(f"{text!r} may have a decimal comma or a thousands comma")
    whole, _, fraction = digits.rpartition(decimal) if decimal else (digits, "", "")
    if not re.fullmatch(r"\d*(?:[eE][+-]?\d+)?|\d{1,3}([.,])\d{3}(?:\1\d{3})*", whole):
        raise UnreadableError(f"{text!r} is not a number")
    return float(re.sub(r"[.,]", "", whole) + (f".{fraction}" if decimal else ""))
