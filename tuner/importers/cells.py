"""Reads one cell of a pasted table into the values of a run's columns.

A figure is a measured time, throughput or memory peak. `mark` is the table's decimal mark, or None
if its numbers do not show one.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import get_args

from tuner.importers.figures import FAILURE, OUT_OF_MEMORY, CellValues, read_figures, says_oom
from tuner.importers.headings import Heading, heading_of
from tuner.importers.vocabulary import FIGURES, IGNORED, OOM
from tuner.knobs.knob import Recompute
from tuner.spec.fields import Arch
from tuner.tables.case_names import columns_in_name
from tuner.tables.numbers import FRACTIONS, UNIT, DecimalMark, number_under
from tuner.tables.rows import TEXT_COLUMNS, Run, UnreadableError, validated

Stated = Mapping[str, bool | int | float | str]  # `CellValues` that may be shared
UNKNOWN = "unknown"  # the key for cells that were not read, which are added to the note
NAMED_GPUS = "named gpus"  # the 8 of `8xH100`, which may be one node's
A_GPU = re.compile(r"(?i)nvidia|geforce|tesla|rtx|(?<![a-z])(?:g?[abhlv]|mi)\d{2,3}(?!\d)")

_OOM: CellValues = {"status": "oom"}
_MISSING = re.compile(rf"(?i)|(?:[-\u2013\u2014?/]+|\.\.\.|#?n/?a|<na>|null|nan|tbd)\s*(?:{UNIT})?")
_COUNTED_GPUS = re.compile(r"(?i)(\d{1,6})(?: ?[x*\xd7] ?| )(.+)|(.+?) ?(?: x|[*\xd7]) ?(\d{1,6})")
_YES = ("yes", "y", "true", "on", "enabled", "1", *"\u2713\u2714\u2705\u221a是开")
_NO = ("no", "n", "false", "off", "disabled", "none", "0", *"\u2717\u2718\u274c\xd7否关")
_SWITCH = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
_SWITCHES = {name for name, field in Run.model_fields.items() if field.annotation == bool | None}
_USUAL_COUNTS = {*range(1, 8), *range(8, 2049, 8)}  # under `GPU`, 910 and 4090 are names
_BATCH_OF_TOKENS = 2**17  # no global batch has so many sequences
_WORDS = {  # a cell may say more, as in `FP8 (delayed)`
    "arch": "|".join(get_args(Arch)),
    "precision": "fp32|bf16|fp16|fp8",
    "recompute": "|".join(get_args(Recompute)),
}
_OK = re.compile(
    r"(?i)\W*(?:ok(?:ay)?|pass(?:e[sd])?|succe(?:ss(?:ful)?|eded)|completed?|finished|done|works"
    r"|fits|ran|yes|true|stable|成功|通过|正常|[\u2705\u2713\u2714])\W*"
)
_SUMMARY = re.compile(r"(?i)\W*(?:average|avg|(?:geo)?mean|median|total|平均)\W*")
_QUALIFIER = re.compile(r"(?i) vs\b| over |[(\xb1]")


@lru_cache(maxsize=4096)
def is_a_value(cell: str) -> bool:
    """True if the cell looks like data, and not like a heading or a sentence."""
    return bool(
        re.match(r"[~*`<>\u2248]*[\d.,]*\d", cell)
        or (cell.strip(".") and _MISSING.fullmatch(cell))
        or cell.lower() in _SWITCH
        or OUT_OF_MEMORY.match(cell)
        or FAILURE.fullmatch(cell)
        or columns_in_name(cell)
    )


def is_a_mark(cell: str) -> bool:
    """True for a yes or a no, under which a blank may mean the opposite."""
    return cell.lower() in _SWITCH and not cell.isdigit()


@lru_cache(maxsize=4096)
def read_cell(heading: Heading, cell: str, mark: DecimalMark) -> Stated:
    """Returns the column values that a cell states. Raises `UnreadableError` if it is unclear."""
    values = _read(heading, cell, mark)
    validated(Run, values)
    return values


def _read(heading: Heading, cell: str, mark: DecimalMark) -> CellValues:
    """Reads a cell by its column's kind, without checking the values' ranges."""
    field, text = heading.field or "", cell.strip("*` ")
    may_be_the_loss = field == "status" and text.lower() == "nan"
    if field == IGNORED or (_MISSING.fullmatch(text) and not may_be_the_loss):
        return {}
    if heading.is_a_note:
        is_a_remark = FAILURE.fullmatch(text) and not is_a_mark(text)
        noted: CellValues = {"note" if is_a_remark else UNKNOWN: f"{heading.text}: {cell}"}
        return noted | (_OOM if OUT_OF_MEMORY.match(text) else {})
    if "+" in field:
        return _several(heading, text, mark)
    if field in FIGURES:
        return read_figures(heading, text, mark)
    if field in ("status", OOM):
        return _status(heading, text)
    if field in ("gpu", "gpus") and (gpus := _gpus(text)):
        return gpus
    if field in TEXT_COLUMNS:
        return _names(heading, re.sub(r"^'(?=\s*[=+@-])", "", cell))  # `to_csv` quotes formulas
    return _OOM if says_oom(text) else _setting(field, text.lower(), mark)


def _several(heading: Heading, text: str, mark: DecimalMark) -> CellValues:
    """Reads a cell such as `4/2/8` under `TP/PP/DP`. One yes or no holds for all."""
    fields = str(heading.field).split("+")
    parts = (
        [text] * len(fields) if is_a_mark(text) else re.split(r"[/,x*\xd7-]", text.strip("()[]"))
    )
    if len(parts) != len(fields):
        raise UnreadableError(f"{text!r} is not {len(fields)} values")
    values: CellValues = {}
    for field, part in zip(fields, parts, strict=True):
        values |= _read(replace(heading, field=field), part.strip(), mark)
    return values


def _status(heading: Heading, text: str) -> CellValues:
    """Reads whether a run ran. Only a word that is known to be good says that it did."""
    if heading.field == OOM and text.lower() in _SWITCH:
        return _OOM if _SWITCH[text.lower()] else {}
    if says_oom(text):
        return _OOM
    if FAILURE.search(text):
        return {"status": "failed"}
    if _OK.fullmatch(text):
        return {"status": "ok"}
    raise UnreadableError(
        f"{text!r} is not ok, OOM or failed, so the run has no status. "
        f"If it is only a remark, give {heading.option('note')}"
    )


def _gpus(text: str) -> CellValues:
    """Reads a count of GPUs, their name, or both, as in `8xH100`; empty if it is none of them."""
    count = re.fullmatch(r"(?i)(\d{1,6})( ?gpus?| ?\(\d+ nodes?\))?", text)
    if count and (count[2] or int(count[1]) in _USUAL_COUNTS):
        return {"gpus": int(count[1])}
    both = _COUNTED_GPUS.fullmatch(text)
    if both and A_GPU.match(name := both[2] or both[3]):
        return {NAMED_GPUS: int(both[1] or both[4]), "gpu": name}
    return {"gpu": text} if A_GPU.match(text) else {}


def _names(heading: Heading, cell: str) -> CellValues:
    """Reads a cell of text, with any settings that a model's or a case's name states."""
    if heading.field == "model" and (named := re.fullmatch(r"(.*?)\s*\((\d{1,9}) layers\)", cell)):
        return {"model": named[1], "layers": int(named[2])}
    if heading.field in ("case", "model") and _is_a_summary(cell):
        return {IGNORED: cell}
    if heading.field != "case":
        return {str(heading.field): cell}
    is_bare = cell.isdigit() and heading.text != "case"
    return {"case": f"{heading.text} {cell}" if is_bare else cell} | columns_in_name(cell, least=1)


def _is_a_summary(name: str) -> bool:
    """True for the name of a row about other rows, such as `Mean` or `Speedup vs main`."""
    subject = _QUALIFIER.split(name)[0]
    return bool(_SUMMARY.fullmatch(subject)) or heading_of(subject).field == IGNORED


def _setting(field: str, text: str, mark: DecimalMark) -> CellValues:
    """Reads a cell that holds a setting: a word, a yes or no, or a number."""
    switch = _SWITCH.get(text)
    if field == "recompute" and switch is not None:
        return {field: "full" if switch else "none"}
    if field in _SWITCHES:
        if switch is None:
            raise UnreadableError(f"{text!r} is not yes or no")
        return {field: switch}
    if switch is False and field in ("zero", "interleave"):
        return {field: int(field == "interleave")}
    if text == "none":
        return {}
    if field in _WORDS:
        named = set(re.findall(_WORDS[field], text.replace("bfloat", "bf").replace("float", "fp")))
        if len(named) != 1:
            raise UnreadableError(f"{text!r} is not one of {_WORDS[field].replace('|', ', ')}")
        return {field: min(named)} | ({} if text in named else {UNKNOWN: f"{field}: {text}"})
    if field == "zero":
        text = re.sub(r"^(?:zero|stage|z)[ _-]*", "", text)
    if field == "seq" and re.fullmatch(r"\d{1,4}k", text):
        return {field: int(text[:-1]) * 1024}
    number = number_under(field, text, mark)
    if field in FRACTIONS:
        return {field: number}
    if field == "gbs" and number >= _BATCH_OF_TOKENS:
        raise UnreadableError(f"{text!r} seems to count tokens, not sequences")
    if not (number.is_integer() and number >= (field != "zero")):
        raise UnreadableError(f"{text!r} is not a count")
    return {field: int(number)}
