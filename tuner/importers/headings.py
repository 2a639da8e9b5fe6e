"""What a column's heading means: as people write it, or as `--column` says.

A figure is a measured time, throughput or memory peak. A build is a software variant that a table
compares side by side, such as `nightly`.
"""

import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations
from typing import Self

from tuner.errors import InputError, suggest
from tuner.importers.vocabulary import (
    BATCH,
    FIGURES,
    IGNORED,
    MEMORY,
    RATES,
    SIZES,
    SPEED,
    TIMES,
    TOKENS_PER_S,
    figure_named,
    setting_named,
    words_of,
)
from tuner.tables.case_names import ACCUMULATION, NODES
from tuner.tables.numbers import PER_GPU, SCALES, UNIT, unit_of
from tuner.tables.rows import Run

_JOINT = re.compile(r"_|(?<=[a-z]{2})(?=[A-Z][a-z])")  # in snake_case or camelCase
_UNIT = re.compile(rf"(?<!\S){UNIT}")
_SCALE = re.compile(r"(?i)(?<![a-z0-9])[km](?= ?(?:tok|sample|im))|(?<=\()[km](?=\))")
_REWORDINGS = (
    (re.compile(r"(?i)\b(?:tgs|tps(?= ?(?:/|per) ?gpu)|tokens/s/p)\b"), "tokens/s/gpu"),
    (re.compile(r"(?i)\b(tok|tokens|samples) (?=s(?:ec)?\b)"), r"\1/"),  # as in `tok_s`
    (re.compile(r"(?i)^(?:train|perf|throughput)/(?=\w+ )"), ""),  # a metric logger's group
    # A remark on where a figure was taken, or on how to read it.
    (re.compile(r"(?i)\b(?:(?:over|of|last) )+\d+ (?:steps|iters|iterations|runs)\b(?=\))"), ""),
    (re.compile(r"(?i)\b(?:rank ?0|steps \d+\W\d+|(?:lower|higher) is better)\b"), ""),
)
# A name that ends in one of these is a part of a step, another job or a statistic, and no build.
_OTHER_FIGURE = re.compile(
    r"(?:^| )(?:per(?: \d+)? \w+|epochs?|steps|total|train|wall|elapsed|init|start(?:up)?|warmup"
    r"|fwd|forward|bwd|backward|pass|optimizer|attention|attn|mlp|comm|communication|compute"
    r"|compile|data|(?:data)?load(?:er|ing)?|wait|save|ckpt|cpu|host|cuda"
    r"|eval|val|inference|prefill|decode|input|output"
    r"|std|stddev|min|max|peak|p\d\d|pct|saved|delta|\u03b4|diff|change)(?: time)?$"
)
_A_BUILD = re.compile(
    r"(?i)(?<![a-z])(?:baseline|before|after|old|new|ours|main|master|nightly|pr|commit|v\d)"
    r"(?![a-z])"
)
MOST_COLUMNS = 200
_LONGEST, _MOST_WORDS = 200, 12
_TARGETS = (*Run.model_fields, "step_ms", TOKENS_PER_S, NODES, ACCUMULATION, IGNORED)
_STATED, _BEST, _PLAIN, _DERIVED, VAGUE = range(5)  # ranks


@dataclass(frozen=True)
class Heading:
    """A column's heading as it was written, and the field and unit that it stands for."""

    text: str
    field: str | None  # None if it is not known; `mp+pp` for `TP/PP`
    unit: str | None = None
    build: str = ""  # the column's build, if each build has columns of its own
    is_per_gpu: bool = False
    scale: int = 1  # 1000 for a rate in thousands, as in `k tokens/s`
    rank: int = _PLAIN  # of several columns for one figure, the lowest is read

    @property
    def is_a_note(self) -> bool:
        """True if the column's cells can only be kept as notes."""
        return self.field in (None, BATCH)

    def option(self, target: str = "COLUMN") -> str:
        """Returns the option that says what this column is, quoted for a shell."""
        return f"--column {shlex.quote(f'{self.text}={target}')}"


@lru_cache(maxsize=4096)
def heading_of(text: str) -> Heading:
    """Interprets a heading by its words. One that is not known still has its unit."""
    name = " ".join(_JOINT.sub(" ", text[:_LONGEST]).split())
    if text.lower() == "gpu_mem_gib":  # tune's column is the capacity, but its words say a peak
        return Heading(text, text.lower())
    if setting := _settings_in(name):
        return Heading(text, setting)
    for wording, plain in _REWORDINGS:
        name = wording.sub(plain, name)
    scale = _SCALE.search(name)
    name, per_gpu = PER_GPU.subn("", " ".join(words_of(_SCALE.sub("", name))))
    units = _UNIT.findall(name)
    unit = unit_of(units[0]) if len(set(map(unit_of, units))) == 1 else None
    words = (_UNIT.sub("", name) if unit else name).split()
    figure = figure_named(words, unit, is_per_step=any(" per " in each for each in units))
    if scale and unit not in (None, *RATES):
        figure = None
    times = SCALES[scale[0].lower()] if scale else 1
    return Heading(text, figure, unit, "", bool(per_gpu), times, _rank(words, unit))


def _settings_in(name: str) -> str | None:
    """Returns the setting that a name stands for, or several joined by `+`, as for `TP/PP/DP`."""
    if setting := setting_named(words_of(name)):
        return setting
    listed = re.sub(r"(?i)^parallel\w*", "", name)
    parts = [setting_named(words_of(part)) for part in re.split(r"[/,+\xd7-]| x ", listed)]
    return "+".join(filter(None, parts)) if all(parts) and not PER_GPU.search(name) else None


def _rank(words: list[str], unit: str | None) -> int:
    """Puts a median and a peak first, and last a `time` in seconds, which may be a whole run's."""
    if set(words) - {"mean", "median"} == {"time"} and unit != "ms":
        return VAGUE
    if {"median", "peak", "max"} & set(words):
        return _BEST
    return _DERIVED if unit == "steps/s" else _PLAIN


def as_build_heading(heading: Heading, *, is_measured: bool = False) -> Heading:
    """Reads an unknown heading as a build's figure, as in `nightly memory (MiB)`, if it is one.

    A bare name is a build if `is_measured`, which says that its cells have units; or if it has a
    unit of time and a word such as `baseline`.
    """
    text = heading.text[:_LONGEST]
    edges = [0, *(gap.end() for gap in re.finditer(r"[\s_]+", text)), len(text)][:_MOST_WORDS]
    found, name = heading, re.sub(rf"(?i)[\s_(\[]+{UNIT}[)\]]?$", "", text)
    for start, end in sorted(combinations(edges, 2), key=lambda span: span[1] - span[0]):
        rest = heading_of(f"{text[:start]} {text[end:]}")
        if rest.field in FIGURES:
            found, name = rest, text[start:end].strip("_ :,-")
            break
    else:
        if is_measured or (heading.unit in TIMES and names_a_build(name)):
            found = replace(heading, field=SPEED)
    if not (found.field and name) or _OTHER_FIGURE.search(" ".join(words_of(name))):
        return heading
    return replace(found, text=heading.text, build=re.sub(r"^\((.*)\)$", r"\1", name))


def names_a_build(name: str) -> bool:
    """True if a name has a word that only a build has, such as `baseline` or `commit`."""
    return _A_BUILD.search(name) is not None


@dataclass(frozen=True)
class Glossary:
    """The meanings that `--column` gives to headings. They come before tune's own reading."""

    stated: Mapping[str, Heading] = field(default_factory=dict)  # by `_key`

    @classmethod
    def parse(cls, options: Iterable[str]) -> Self:
        """Reads options of the form `HEADING=COLUMN` or `HEADING=COLUMN@BUILD`."""
        stated: dict[str, Heading] = {}
        for heading in map(_stated_heading, options):
            if stated.setdefault(_key(heading.text), heading) != heading:
                raise InputError(f"--column: {heading.text!r} is given twice. Keep one.")
        return cls(stated)

    def heading(self, text: str) -> Heading:
        """Interprets a heading."""
        stated = self.stated.get(_key(text))
        return replace(stated, text=text) if stated else heading_of(text)

    def refuse_unused(self, headings: Iterable[str]) -> None:
        """Raises `InputError` if a stated heading is none of the `headings` that tables had."""
        seen = {_key(text): repr(text) for text in headings if text}
        for key, stated in self.stated.items():
            if key not in seen:
                hint = suggest(repr(stated.text), seen.values()) if seen else "No table was found."
                raise InputError(f"--column: no table has the heading {stated.text!r}. {hint}")


def _key(text: str) -> str:
    """Returns a heading without what a user need not type exactly: case, spaces and emphasis."""
    return re.sub(r"[\s*`]", "", unicodedata.normalize("NFKC", text).casefold())


def _stated_heading(option: str) -> Heading:
    """Reads one `--column`. The heading's own unit holds, unless the option spells one out."""
    text, _, target = (part.strip() for part in option.rpartition("="))
    target, _, build = (part.strip() for part in target.partition("@"))
    if not (text and target):
        raise InputError(f"--column: {option!r} must be HEADING=COLUMN, as in 'Micro Bsz=mbs'.")
    meant = Heading(target, IGNORED) if target == IGNORED else heading_of(target)
    if meant.is_a_note:
        raise InputError(f"--column: {target!r} is not a column. {suggest(target, _TARGETS)}")
    own, unit = heading_of(text), meant.unit
    alike = SIZES if meant.field in MEMORY else TIMES if unit in TIMES else (*TIMES, *RATES)
    if own.unit in alike and (unit is None or target in ("step_s", *MEMORY)):
        unit = own.unit
    is_per_gpu, scale = meant.is_per_gpu or own.is_per_gpu, max(meant.scale, own.scale)
    return Heading(text, meant.field, unit, build, is_per_gpu, scale, _STATED)
