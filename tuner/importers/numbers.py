"""Numbers and units in cells."""

import re
from collections.abc import Iterable
from typing import Literal

DecimalMark = Literal[".", ","] | None  # the decimal mark, where a table shows it

_GAP = r"[ '\u2019\u2009\u202f\xa0]"  # between thousands
NUMBER = rf"(?:\d{{1,3}}(?:{_GAP}\d{{3}})+(?!\d)(?:[.,]\d+)?|"
NUMBER += r"\d[\d.,]{0,40}|[.,]\d+)(?:[eE][+-]?\d{1,2})?"
_SECOND, _STEP = r"s(?:ec(?:ond)?s?)?", r"(?:it(?:er(?:ation)?)?|step|batch)"
_PER = r" ?(?:/|per) ?"
_UNITS = {
    "samples/s": rf"(?:samples?|examples?|images?|imgs?|seqs?|sequences?){_PER}{_SECOND}",
    "tokens/s": rf"tok(?:en)?s?{_PER}{_SECOND}",
    "steps/s": rf"{_STEP}s?{_PER}{_SECOND}",
    "ms": rf"(?:ms(?:ec)?|milliseconds?)(?:{_PER}{_STEP}s?)?",
    "s": rf"{_SECOND}(?:{_PER}{_STEP}s?)?",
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
PER_GPU = re.compile(r"(?i) ?(?:/ ?|(?<![a-z])per[ _-]?)(?:gpu|device|rank)(?![a-z])")
SCALES = {"k": 1000, "m": 1000_000}  # of a rate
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


def number_of(text: str, mark: DecimalMark, *, is_large: bool = False) -> float:
    """Parses a number that may have thousands separators or a decimal comma.

    `1,234` and `1.234` are ambiguous. They are 1234 if the table's decimal `mark` is the other
    sign. With no `mark`, `1.234` is a decimal, and `1,234` raises `UnreadableError` unless
    `is_large` says that no such figure is near 1.
    """
    digits = re.sub(r"[.,]$", "", re.sub(_GAP, "", text))
    marks = re.findall(r"[.,]", digits)
    decimal = marks[-1] if marks and marks.count(marks[-1]) == 1 else None
    if _GROUPED.fullmatch(digits) and decimal != (mark or "."):
        if mark is None and not is_large:
            raise UnreadableError(f"{text!r} may have a decimal comma or a thousands comma")
        decimal = None
    whole, _, fraction = digits.rpartition(decimal) if decimal else (digits, "", "")
    if not re.fullmatch(r"\d*(?:[eE][+-]?\d+)?|\d{1,3}([.,])\d{3}(?:\1\d{3})*", whole):
        raise UnreadableError(f"{text!r} is not a number")
    return float(re.sub(r"[.,]", "", whole) + (f".{fraction}" if decimal else ""))


def count_of(text: str, mark: DecimalMark) -> float:
    """Parses what should be a whole number, so that `4.096` is 4096, although `2.000` is 2."""
    number = number_of(text, mark, is_large=True)
    is_grouped = _GROUPED.fullmatch(text) and not number.is_integer()
    return float(re.sub(r"[.,]", "", text)) if is_grouped else number
