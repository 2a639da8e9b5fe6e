"""Reads one cell of a pasted table into the values of a run's columns.

A figure is a measured time, throughput or memory peak. `mark` is the table's decimal mark, or None
if its numbers do not show one.
"""

import re
from collections.abc import Callable

from tuner.importers import headings
from tuner.importers.headings import Heading
from tuner.importers.numbers import (
    NUMBER,
    OTHER_UNIT,
    PER_GPU,
    UNIT,
    DecimalMark,
    UnreadableError,
    number_of,
    unit_of,
)
from tuner.tables.case_names import columns_in_name
from tuner.tables.rows import Run

CellValues = dict[str, bool | int | float | str]
UNKNOWN = "unknown"  # the key for cells under an unknown heading, which are added to the note

_MISSING = re.compile(rf"(?i)(?:[-\u2013\u2014?]*|n/?a|null|nan|#n/a)\s*(?:{UNIT})?")
_OOM = re.compile(
    r"(?i)(?<!\bno )(?<!\bnot )(?<!\bwithout )(?<![a-z])(?:OOM|out.of.memory)(?![a-z])"
)
# OOM in a remark marks the row only if it opens a clause and no condition follows.
_PLAIN_OOM = re.compile(
    r"(?i)(?:^|; )[\W\d]*(?:(?:cuda|gpu|went|ran|got|hit|then) )*(?:OOM|out.of.memory)"
    r"(?![a-z]| (?:with|without|if|when|unless|fixed)\b)"
)
_FAILED = re.compile(r"(?i)\b(?:fail(?:ed|ure)?|error|crash(?:ed)?|hang|hung|timeout)\b")
_FIGURE = re.compile(rf"(?i)(?<![\w.,-])({NUMBER})\s*({UNIT})?")
# All that may touch a number that has no unit: a separator, a bracket, an error or a footnote.
_ENDS_A_NUMBER = re.compile(
    r"$|[\s(\[;!?*\u2020\u2021\xb1\u2190-\u21ff\u2600-\u27bf\U0001f300-\U0001faff]|\+/?-|/"
)
# After a gap: the rest of a sum, a product, a power, a fraction or a clock's time.
_NUMBER_CONTINUES = re.compile(r"(?i)[x*:^+.\xb7\xd7\xf7]\s*\d|e[+-]?\d|[\d\xbc-\xbe\u2150-\u215e]")
_RANGE = re.compile(r"(?:[-\u2010-\u2014\u2212~\u2192]>?|to|or|\.\.+) *\d")
_SWITCH = dict.fromkeys(("yes", "y", "true", "on", "1", *"\u2713\u2714\u2705"), True)
_SWITCH |= dict.fromkeys(("no", "n", "false", "off", "none", "0", *"\u2717\u274c"), False)
_SWITCHES = {name for name, field in Run.model_fields.items() if field.annotation == bool | None}
_TEXTS = {name for name, field in Run.model_fields.items() if field.annotation is str}
_FRACTIONS = {"gpu_mem_gib", "dropout", "step_error", "tflops"}
_WORDS = {"arch", "precision"}
_STATUS = dict.fromkeys(("ok", "pass", "passed", "success", "complete", "done", "\u2705"), "ok")


def is_a_value(cell: str) -> bool:
    """True if the cell looks like data, and not like a heading or a sentence."""
    return bool(
        re.match(r"[\d.,]*\d", cell)
        or (cell and _MISSING.fullmatch(cell) and not re.fullmatch(f"(?i){UNIT}", cell))
        or cell.lower() in _SWITCH
        or _OOM.match(cell)
        or columns_in_name(cell)
    )


def has_a_unit(cell: str) -> bool:
    """True if the cell starts with a number and a known unit, as in `120 ms`."""
    found = _FIGURE.match(cell)
    return bool(found and found[2])


def read_cell(heading: Heading, cell: str, mark: DecimalMark) -> CellValues:
    """Returns the column values that a cell states. Raises `UnreadableError` if it is unclear."""
    field, text = heading.field, cell.strip("*` ")
    if _MISSING.fullmatch(text) or field == headings.DERIVED:
        return {}
    if field is None:
        return {UNKNOWN: f"{heading.text}: {cell}"} | _oom_status(text, _OOM.match)
    if field == headings.OOM and text.lower() in _SWITCH:
        return {"status": "oom"} if _SWITCH[text.lower()] else {}
    if field in headings.FIGURES:
        return _figures(heading, text, mark)
    if field in ("status", headings.OOM):
        if found := _oom_status(text) or (text.lower() in _STATUS and {"status": "ok"}):
            return found
        if _FAILED.search(text):
            return {"status": "failed"}
        raise UnreadableError(f"{text!r} is not ok, OOM or failed")
    if field in _TEXTS:
        cell = re.sub(r"^'(?=\s*[=+@-])", "", cell)  # `to_csv` quotes formulas for spreadsheets
        layers = re.fullmatch(r"(.*?)\s*\((\d+) layers\)", cell) if field == "model" else None
        return {"model": layers[1], "layers": int(layers[2])} if layers else {field: cell}
    return _oom_status(text) or _setting(field, text.lower(), mark)


def says_oom(text: str) -> bool:
    """True if the text mentions running out of memory, other than as in `no OOM`."""
    return _OOM.search(text) is not None


def plainly_says_oom(remark: str) -> bool:
    """True if a clause of the remark opens with OOM and attaches no condition to it."""
    return _PLAIN_OOM.search(remark) is not None


def _oom_status(text: str, find: Callable[[str], object] = _OOM.search) -> CellValues:
    """Returns the status `oom` if `find` matches the text, and else no values."""
    return {"status": "oom"} if find(text) else {}


def _setting(field: str, text: str, mark: DecimalMark) -> CellValues:
    """Reads a cell that holds a setting: a word, a yes or no, or a number."""
    switch = _SWITCH.get(text)
    if field in _WORDS or (field == "recompute" and switch is None):
        return {field: text}
    if field in ("recompute", headings.SPLIT_RECOMPUTE) and switch is not None:
        return {
            **dict.fromkeys(field.split("+"), switch),
            "recompute": "full" if switch else "none",
        }
    if field in _SWITCHES or field == headings.SPLIT_RECOMPUTE:
        if switch is None:
            raise UnreadableError(f"{text!r} is not yes or no")
        return {field: switch}
    if switch is False and field in ("zero", "interleave"):
        return {field: int(field == "interleave")}
    if field == "zero":
        text = re.sub(r"^(?:zero|stage|z)[ _-]*", "", text)
    if field == "seq" and re.fullmatch(r"\d{1,4}k", text):
        return {field: int(text[:-1]) * 1024}
    if not re.fullmatch(NUMBER, text):
        raise UnreadableError(f"{text!r} is not a number")
    number = number_of(text, mark, is_whole=field not in _FRACTIONS)
    return {field: int(number) if number.is_integer() and field not in _FRACTIONS else number}


def _figures(heading: Heading, text: str, mark: DecimalMark) -> CellValues:
    """Reads a cell that holds one measurement, or several with units, and perhaps a remark."""
    if says_oom(text):  # the figures of a failed run are kept only as a note
        return {"status": "oom", "note": text} if _FIGURE.search(text) else {"status": "oom"}
    columns: CellValues = {}
    rest, is_per_gpu = PER_GPU.subn("", text.removeprefix("~"))
    while found := _FIGURE.match(rest):
        unit = unit_of(found[2]) if found[2] else heading.unit
        if unit is None:
            raise UnreadableError(f"{found[1]!r} has no unit, here or in its heading")
        name, value = _in_our_units(heading.field, unit, number_of(found[1], mark))
        if name in ("samples_per_s", headings.TOKENS_PER_S):
            value *= 1 if found[2] else heading.scale
            name += headings.EACH * bool(is_per_gpu or heading.is_per_gpu)
        if name in columns:
            raise UnreadableError(f"{text!r} has two values for one figure")
        if _is_cut_off(found):
            raise UnreadableError(f"{text!r} is not one plain number; write it as in 90 or 1.5e3")
        columns[name], rest = value, rest[found.end() :].lstrip(" /,;")
    if not columns:
        if _FAILED.search(text):
            return {"status": "failed", "note": text}
        raise UnreadableError(f"{text!r} is not a figure")
    if _RANGE.match(rest):
        raise UnreadableError(f"{text!r} is a range")
    if re.match(rf"(?i)\(?(?:{OTHER_UNIT})(?:\)|$)|{OTHER_UNIT}", rest):
        raise UnreadableError(f"{text!r} has a unit that is not known")
    return columns | ({"note": rest} if rest else {})


def _is_cut_off(figure: re.Match[str]) -> bool:
    """True if the matched number is only part of one, as in `1:30`, `1m30s` or `2 x 10^3`."""
    after = figure.string[figure.end() :]
    if _RANGE.match(after):  # a range gets its own error message
        return False
    is_touched = not (figure[2] or figure[0][-1].isspace() or _ENDS_A_NUMBER.match(after))
    if _FIGURE.match(after.lstrip(" /,;")):  # the next figure
        return is_touched
    return is_touched or _NUMBER_CONTINUES.match(after.lstrip()) is not None


def _in_our_units(field: str | None, unit: str, value: float) -> tuple[str, float]:
    """Returns a measurement's column, and its value in MiB, seconds or items per second.

    The unit decides the column. `field`, the heading's, only tells allocated from reserved memory.
    """
    if unit in ("mib", "gib"):
        name = "mem_alloc_mib" if field == "mem_alloc_mib" else "mem_reserved_mib"
        return name, value * (1024 if unit == "gib" else 1)
    if unit in ("s", "ms"):
        return "step_s", round(value / 1000, 12) if unit == "ms" else value
    if unit == "steps/s":
        return "step_s", value and 1 / value
    return ("samples_per_s" if unit == "samples/s" else headings.TOKENS_PER_S), value
