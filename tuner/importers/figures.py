"""Reads a cell that holds figures: measured times, throughputs or memory peaks.

`mark` is the table's decimal mark, or None if its numbers do not show one.
"""

import re

from tuner.importers.headings import Heading
from tuner.importers.vocabulary import EACH, MEMORY, SIZES, TOKENS_PER_S, words_of
from tuner.tables.numbers import (
    NUMBER,
    OTHER_UNIT,
    PER_GPU,
    SCALES,
    UNIT,
    DecimalMark,
    number_of,
    unit_of,
)
from tuner.tables.rows import UnreadableError

CellValues = dict[str, bool | int | float | str]

OUT_OF_MEMORY = re.compile(
    r"(?i)(?<!\bno )(?<!\bnot )(?<!\bwithout )(?<![a-z])(?:OOM|out.of.memory)(?![a-z])"
)
FAILURE = re.compile(
    r"(?i)(?<!\bno )\b(?:fail(?:s|ed|ure)?|error|crash(?:e[sd])?|hangs?|hung|time(?:d )?out|killed"
    r"|diverg\w+|(?!^nan$)nan)\b|\u274c|失败"  # alone, NaN may be a blank
)
_FIGURE = re.compile(rf"(?i)(?<![\w.,-])({NUMBER})\s*({UNIT})?")
_SPREAD = re.compile(rf"(?i)\s*(?:\xb1|\+/?-)\s*{NUMBER}(?: ?%|(?P<unit> ?{UNIT}))?")
_SCALED = re.compile(rf"(?i)({NUMBER}) ?([km])(?=tok|\b)")
_ON_EACH_GPU = re.compile(r"^\d+ ?[x*\xd7] ?(?=[\d.,]+ ?[MG])|(?<=[BG]) ?[x*\xd7] ?\d+$")
# All that may touch a number that has no unit: a separator, a bracket, an error or a footnote.
_ENDS_A_NUMBER = r"$|[\s(\[;!?*/\u2020\u2021\u2190-\u21ff\u2600-\u27bf\U0001f300-\U0001faff]"
# The rest of a sum, a product, a power, a fraction or a clock's time.
_CONTINUES_A_NUMBER = r"(?!\.\d)[x*:^+.\xb7\xd7\xf7]+\s*\d|e[+-]?\d|[$\\\xbc-\xbe\u2150-\u215e]"
_NOT_PLAIN = "is not one plain number; write it as in 90 or 1.5e3"
# What may not follow a figure, and the reason. Anything else there is a remark.
_NO_REMARKS = {
    # As in `3 s/sample`, `200 s for 100 steps` or `1 fwd + 2 bwd`.
    r"\s*(?:[a-z]*\s*/\s*[a-z]|(?:per|for|vs|total)\b|\w+ \+ \d)": "is not one figure for a step",
    r"[ /,;]*(?:[-\u2010-\u2014\u2212~\u2192]>?|to|or|\.\.+) *\d": "is a range",
    rf"(?<=[\d.,])(?!{_ENDS_A_NUMBER})|\s*(?:{_CONTINUES_A_NUMBER})": _NOT_PLAIN,
    rf"[ /,;]*(?:\(?(?:{OTHER_UNIT}|{UNIT})(?:\)|$)|{OTHER_UNIT})": "has a unit that is not known",
}
_NOT_AFTER_A_FIGURE = {re.compile(after, re.I): reason for after, reason in _NO_REMARKS.items()}


def says_oom(text: str) -> bool:
    """True if the text mentions running out of memory, other than as in `no OOM`."""
    return OUT_OF_MEMORY.search(text) is not None


def unit_in(cell: str) -> str | None:
    """Returns the unit, as it is written, of the figure that a cell starts with."""
    found = _FIGURE.match(_without_spread(_ON_EACH_GPU.sub("", cell)))
    return found and found[2]


def read_figures(heading: Heading, text: str, mark: DecimalMark) -> CellValues:
    """Reads a cell that holds one measurement, or several with units, and perhaps a remark."""
    if says_oom(text):  # the figures of a failed run are kept only as a note
        return {"status": "oom", "note": text} if _FIGURE.search(text) else {"status": "oom"}
    columns: CellValues = {"note": text} if _SPREAD.search(text) else {}
    rest, is_per_gpu = PER_GPU.subn("", _without_spread(text.lstrip("~\u2248 ")))
    scale = None
    if heading.field in MEMORY:
        rest = re.sub(r"(?<=\d) ?([MG])\b", r"\1B", _ON_EACH_GPU.sub("", rest))
    elif scaled := _SCALED.match(rest):
        rest, scale = scaled[1] + rest[scaled.end() :], SCALES[scaled[2].lower()]
    start = rest
    while found := _FIGURE.match(rest):
        name, value = _figure(heading, found, mark, scale)
        if name in ("samples_per_s", TOKENS_PER_S):
            name += EACH * bool(is_per_gpu or heading.is_per_gpu)
        if name in columns:
            raise UnreadableError(f"{text!r} has two values for one figure")
        for after, reason in _NOT_AFTER_A_FIGURE.items():
            if after.match(rest, found.end()):
                raise UnreadableError(f"{text!r} {reason}")
        if scale and not name.startswith(("samples", "tokens")):
            raise UnreadableError(f"{text!r} {_NOT_PLAIN}")
        columns[name], rest, scale = value, rest[found.end() :].lstrip(" /,;"), None
    if rest == start:
        if FAILURE.search(text):
            return {"status": "failed", "note": text}
        raise UnreadableError(f"{text!r} is not a figure")
    return ({"note": rest} if rest else {}) | columns


def _without_spread(text: str) -> str:
    """Drops the `b` of `a +- b`. A unit after `b` is also that of `a`, if `a` has none."""
    return _SPREAD.sub(lambda b: (b["unit"] or "") * text[: b.start()][-1:].isdigit(), text)


def _figure(
    heading: Heading, found: re.Match[str], mark: DecimalMark, scale: int | None
) -> tuple[str, float]:
    """Returns a measurement's column, and its value in MiB, seconds or items per second.

    The unit decides the column. `scale` is what a `k` or an `M` after the number stood for.
    """
    unit = unit_of(found[2]) if found[2] else heading.unit
    is_memory = heading.field in MEMORY
    if unit is None:
        likely = "samples/s" if "throughput" in words_of(heading.text) else "step_ms"
        fix = heading.option("memory GiB" if is_memory else likely)
        raise UnreadableError(f"{found.string!r} has no unit that is known. Name it, as in {fix}")
    if is_memory and unit not in SIZES:
        raise UnreadableError(f"{found[0]!r} is not an amount of memory")
    scale = scale or (1 if found[2] else heading.scale)
    value = number_of(found[1], mark, is_large=scale == 1 and unit in ("mib", "tokens/s"))
    if unit in SIZES:
        return MEMORY[heading.field != MEMORY[0]], value * (1024 if unit == "gib" else 1)
    if unit in ("s", "ms"):
        return "step_s", round(value / 1000, 12) if unit == "ms" else value
    if unit == "steps/s":
        return "step_s", value and 1 / value
    return ("samples_per_s" if unit == "samples/s" else TOKENS_PER_S), value * scale
