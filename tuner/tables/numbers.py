"""Numbers and units in cells."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

from tuner.tables.rows import UnreadableError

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
# The columns that may hold a fraction. Any other number is a count.
FRACTIONS = {"gpu_mem_gib", "mem_alloc_mib", "mem_reserved_mib", "dropout"}
FRACTIONS |= {"step_s", "step_error", "samples_per_s", "tflops"}
_NUMBER = re.compile(NUMBER)
_DECIMAL = re.compile(r"\d*\.\d+")
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_PLAIN = re.compile(r"(?<![\w.,/-])\d+(?:[.,]\d+)+(?![\d.,/])")


def unit_of(text: str) -> str:
    """Returns the standard name of a unit that matches `UNIT`, such as `ms` for `msec/iter`."""
    return next(unit for unit, pattern in _UNITS.items() if re.fullmatch(pattern, text.lower()))


def decimal_mark(
    rows: Iterable[Sequence[str]], figures: Sequence[int], others: Sequence[int] = ()
) -> DecimalMark:
    """Infers a table's decimal mark; None if its numbers show both marks or neither.

    The columns at the places `figures` decide, or else the bare numbers of the `others`.
    """
    cells, more = set[str](), set[str]()
    for row in rows:
        cells.update([row[place] for place in figures if place < len(row)])
        more.update([row[place] for place in others if place < len(row)])
    bare = (cell for cell in more if re.fullmatch(r"[\d.,]+ ?[%x]?", cell))
    return _mark_in(cells) or _mark_in(cells.union(bare))


def _mark_in(cells: Iterable[str]) -> DecimalMark:
    """Returns the one decimal mark that the cells' unambiguous numbers have, if there is one."""
    marks: set[DecimalMark] = set()
    for number in _PLAIN.findall("\n".join(cells)):
        last: Literal[".", ","] = "." if number.rfind(".") > number.rfind(",") else ","
        if number.count(last) == 1 and not _GROUPED.fullmatch(number):
            marks.add(last)
    return marks.pop() if len(marks) == 1 else None


def number_of(text: str, mark: DecimalMark, *, is_large: bool = False) -> float:
    """Parses a number that may have thousands separators or a decimal comma.

    `1,234` and `1.234` are ambiguous. They are 1234 if the table's decimal `mark` is the other
    sign. With no `mark`, `1.234` is a decimal, and `1,234` raises `UnreadableError` unless
    `is_large` says that no such figure is near 1.
    """
    if mark != "," and _DECIMAL.fullmatch(text):  # nearly every number, so it must be quick
        return float(text)
    digits = re.sub(r"[.,]$", "", re.sub(_GAP, "", text))
    marks = re.findall(r"[.,]", digits)
    decimal = marks[-1] if marks and marks.count(marks[-1]) == 1 else None
    if _GROUPED.fullmatch(digits) and decimal != (mark or "."):
        if mark is None and not is_large:
            raise UnreadableError(
                f"{text!r} may have a decimal comma or a thousands comma. "
                f"Write {digits.replace(',', '.')} or {digits.replace(',', '')}"
            )
        decimal = None
    whole, _, fraction = digits.rpartition(decimal) if decimal else (digits, "", "")
    if not re.fullmatch(r"\d*(?:[eE][+-]?\d+)?|\d{1,3}([.,])\d{3}(?:\1\d{3})*", whole):
        raise UnreadableError(f"{text!r} is not a number")
    return float(re.sub(r"[.,]", "", whole) + (f".{fraction}" if decimal else ""))


def number_under(column: str, text: str, mark: DecimalMark) -> float:
    """Parses a cell that holds only a number. As a count, `4.096` is 4096, but `2.000` is 2."""
    if not _NUMBER.fullmatch(text):
        raise UnreadableError(f"{text!r} is not a number")
    if column in FRACTIONS:
        return number_of(text, mark, is_large=column.endswith("_mib"))
    number = number_of(text, mark, is_large=True)
    is_grouped = _GROUPED.fullmatch(text) and not number.is_integer()
    return float(re.sub(r"[.,]", "", text)) if is_grouped else number
