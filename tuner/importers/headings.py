"""What a column's heading means, as people write it.

A figure is a measured time, throughput or memory peak. A build is a software variant that a table
compares side by side, such as `nightly`.
"""

import difflib
import re
from dataclasses import dataclass, replace
from functools import lru_cache

from tuner.importers.numbers import PER_GPU, UNIT, unit_of
from tuner.knobs.layout import SYNONYMS
from tuner.tables.case_names import ACCUMULATION, NODES
from tuner.tables.rows import Run

# Fields that a table may have, but that are not columns of a `Run`.
TOKENS_PER_S = "tokens_per_s"
SPEED = "speed"  # its unit tells which figure it is
SPLIT_RECOMPUTE = "recompute+partition_activations"  # one yes or no for both
OOM = "oom"  # yes or no
EACH = " of each GPU"  # the suffix of a per-GPU rate's name
DERIVED = "derived"  # follows from the other columns

_NAMES = {
    "case": "case casename name test testcase config experiment run benchmark",
    "model": "size modelsize modelname params parameters",
    "build": "version commit branch",
    "gpu": "gpuname gputype device hardware",
    "gpus": "ngpus numgpus gpucount worldsize devices",
    NODES: "nodes nnodes numnodes",
    "layers": "numlayers nlayers",
    "hidden": "hiddensize hs dmodel",
    "heads": "numheads attentionheads nah",
    "seq": "sl seqlen seqlength sequencelength sequence",
    "vocab": "vocabsize vocabulary",
    "precision": "dtype",
    "dp": "dataparallel dpsize",
    "mp": "tensorparallel modelparallel tpsize mpsize",
    "pp": "pipelineparallel ppsize",
    "cp": "contextparallel",
    "ep": "expertparallel",
    "mbs": "microbatch microbatchsize",
    "gbs": "globalbatch globalbatchsize",
    ACCUMULATION: "gas acc accumulation gradacc gradaccum gradientaccumulation microbatches",
    "interleave": "interleaved vp vpp",
    "scatter_gather": "scattered",
    "sequence_parallel": "sp",
    "zero": "zerostage",
    "recompute": "ac checkpointing activationcheckpointing recomputation",
    "recompute_layers": "acchunk acchunks",
    "partition_activations": "dac partitioned",
    SPLIT_RECOMPUTE: "acdac",
    "mem_alloc_mib": "maxmemallocated memallocated memoryallocated allocated maxallocated",
    "mem_reserved_mib": "maxmemreserved memreserved memoryreserved reserved maxreserved "
    "memory mem maxmem peakmemory gpumemory maxmemory peakmem",
    "step_s": "latency time steptime itertime iterationtime timeperiteration timeperstep",
    SPEED: "throughput speed",
    "tflops": "tflop tflopsgpu tflopspergpu",
    "status": "result state",
    OOM: "oom outofmemory",
    "note": "notes comment comments remark remarks",
    DERIVED: "btokens btokensday estaggrpetaflops mfu",
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names.split()}
_FIELDS |= {name.replace("_", ""): name for name in Run.model_fields} | SYNONYMS
_UNITS_IN_NAMES = {"memallocmib": "mib", "memreservedmib": "mib"}
_FIELDS.pop("steps")  # a count of steps, unless it is spelt step_s
_IMPLIED = {"step_s": "s", "samples_per_s": "samples/s", TOKENS_PER_S: "tokens/s"}
_WITH_UNIT = re.compile(rf"(?i)(?P<name>.*?)(?:^|[\s(\[,_]+)(?:in )?(?P<unit>{UNIT})[)\]]?")
FIGURES = {  # the measured fields, each with its possible units
    "mem_alloc_mib": ("mib", "gib"),
    "mem_reserved_mib": ("mib", "gib"),
    "step_s": ("s", "ms"),
    SPEED: ("samples/s", "tokens/s", "steps/s"),
}
_THOUSANDS = re.compile(r"(?i)(?<![a-z])k ?(?=tok|sample|im)")
# A figure with one of these words measures something other than a training step on a GPU.
_OTHER_FIGURE = re.compile(
    r"(?i)(?<![a-z])(?:per|epochs?|total|wall|fwd|forward|bwd|backward|optimizer|comm\w*|data"
    r"|load\w*|wait\w*|start\w*|eval\w*|cpu|host|std\w*|min)(?![a-z0-9])"
)
_LONGEST = 200


@dataclass(frozen=True)
class Heading:
    """A column's heading as it was written, and the field and unit that it stands for."""

    text: str
    field: str | None  # None if it is not known
    unit: str | None = None
    build: str = ""  # the column's build, if each build has columns of its own
    is_per_gpu: bool = False
    scale: int = 1  # 1000 for a rate in thousands, as in `k tokens/s`


@lru_cache(maxsize=4096)
def heading_of(text: str) -> Heading:
    """Interprets a heading, allowing for synonyms, misspellings, units and per-GPU rates."""
    name = text[:_LONGEST].strip("*` ")
    name, per_gpu = PER_GPU.subn("", "tokens/s/GPU" if name.lower() == "tgs" else name)
    name, thousands = _THOUSANDS.subn("", name)
    found = _plain_heading(text, name.removesuffix("()").strip())
    return replace(found, is_per_gpu=bool(per_gpu), scale=1000 if thousands else 1)


def _plain_heading(text: str, name: str) -> Heading:
    """Interprets `name`: the heading `text` without its per-GPU and thousands marks."""
    unit = None
    if implied := _IMPLIED.get(name.lower()):
        return Heading(text, SPEED, implied)
    if field := _field_of(name, may_guess=False):
        return Heading(text, field, _UNITS_IN_NAMES.get(_key(name)))
    if match := _WITH_UNIT.fullmatch(name):
        name, unit = match["name"], unit_of(match["unit"])
        if not name and unit not in ("mib", "gib") and "/" in match["unit"]:
            return Heading(text, SPEED, unit)
    field = _field_of(name, may_guess=True)
    if field and unit and unit not in FIGURES.get(field, ()):  # two headings, as in `TFLOPs Sec/it`
        return Heading(text, None)
    return Heading(text, field, unit)


def is_spelt_right(text: str) -> bool:
    """True if the heading, with or without its unit, is a known name and needs no guess."""
    match = _WITH_UNIT.fullmatch(text[:_LONGEST])
    return _key(text) in _FIELDS or bool(match and _key(match["name"]) in _FIELDS)


def as_build_heading(heading: Heading) -> Heading:
    """Reads an unknown heading as a build's name, as in `nightly` or `nightly memory (MiB)`.

    A heading that measures something other than a training step stays unknown.
    """
    match = _WITH_UNIT.fullmatch(heading.text[:_LONGEST])
    name = match["name"] if match else heading.text
    if _OTHER_FIGURE.search(name) and re.search("(?i)time|latency|mem|throughput|speed", name):
        return Heading(heading.text, None)
    build, _, last = name.rpartition(" ")
    if build and (field := _field_of(last, may_guess=True)) in FIGURES:
        return replace(heading, field=field, build=build)
    return replace(heading, field=SPEED, build=name)


def _key(name: str) -> str:
    """Returns a name as `_FIELDS` spells it: in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", name.lower())


def _field_of(name: str, *, may_guess: bool) -> str | None:
    """Looks up a name's field. With `may_guess`, a slightly misspelt long name matches too."""
    key = _key(name)
    if key in _FIELDS or not may_guess or len(key) < 6:
        return _FIELDS.get(key)
    alike = [known for known in _FIELDS if abs(len(known) - len(key)) <= 1 and known[0] == key[0]]
    return next((_FIELDS[known] for known in difflib.get_close_matches(key, alike, 1, 0.84)), None)
