"""The settings in a case's name, as in `1n8g_dp2_mp4_pp1_mbs16_gbs32_na1_l24_hs1536`.

A case is one model and layout in a benchmark's table.
"""

import re

from tuner.knobs.layout import CORE, CORE_BY_NAME, CP, EP, INTERLEAVE, RECOMPUTE, SYNONYMS, ZERO
from tuner.spec.units import counted
from tuner.tables.rows import Run

NODES, ACCUMULATION = "nodes", "accumulation"  # read from names, but not columns of a `Run`
_SIZES = {name: name for name in ("dp", "mp", "pp", "cp", "ep", "mbs", "gbs", "zero", "interleave")}
_SIZES |= SYNONYMS | {"na": ACCUMULATION, "acc": ACCUMULATION, "stage": "zero"}
_SIZES |= {"l": "layers", "nl": "layers", "hs": "hidden", "nah": "heads", "sl": "seq"}
_WORDS: dict[str, tuple[str, bool | str]] = {
    **{name: ("precision", name) for name in ("fp32", "fp16", "bf16", "fp8")},
    "vit": ("arch", "vit"),
    "gpt": ("arch", "gpt"),
    "gpt2": ("arch", "gpt"),
    "llama": ("arch", "llama"),
    "libai": ("framework", "libai"),
    "actrue": ("recompute", "full"),
    "acfalse": ("recompute", "none"),
    **{RECOMPUTE.word(mode): ("recompute", str(mode)) for mode in RECOMPUTE.values},
    **{knob.word(True): (knob.name, True) for knob in CORE if knob.is_switch},
}
# Knobs also count where they are run together or spaced out, as in `TP2PP4` or `TP 2, PP 4`.
_KNOBS = "|".join(name for name in _SIZES if name in CORE_BY_NAME | SYNONYMS)
_KNOB = re.compile(rf"(?<![a-z])({_KNOBS})(?![a-z])(?: ?[=:-]? ?(\d{{1,9}})(?![\d.]|[kmb]\b))?")


def columns_in_name(name: str, least: int = 2) -> dict[str, bool | int | float | str]:
    """Returns the settings in a case's name, by column; empty if it states under `least` sizes."""
    name = name[:1000].strip("*` ").lower()
    words = re.split(r"[_\s,]+", name)
    knobs = {(_SIZES[word], size) for word, size in _KNOB.findall(name)}
    if len(dict(knobs)) < len(knobs):  # as in `tp2 vs tp4`
        return {}
    is_plain = all(size for _, size in knobs)  # in `2tp4pp`, the 4 is not tp's
    columns: dict[str, bool | int | float | str] = {k: int(n) for k, n in sorted(knobs) if is_plain}
    is_clear = columns.keys() - {"ep", "cp"}  # alone, those may be an epoch or a checkpoint
    for word in words:
        if size := re.fullmatch(r"([a-z]+)[=:]?(\d{1,9})", word):
            if size[1] in _SIZES:
                columns[_SIZES[size[1]]] = int(size[2])
        elif nodes := re.fullmatch(r"(\d{1,9})n(\d{1,9})g", word):
            columns |= {NODES: int(nodes[1]), "gpus_per_node": int(nodes[2])}
        elif span := re.fullmatch(r"recompute=full/(\d{1,9})", word):
            columns |= {"recompute": "full", "recompute_layers": int(span[1])}
    if len(columns) < (least if is_clear else 2):
        return {}
    if "zerofalse" in words:  # LiBai names a stage even when ZeRO is off
        columns["zero"] = 0
    return columns | dict(_WORDS[word] for word in words if word in _WORDS)


def name_of(run: Run) -> str:
    """Returns the run's case name, or builds one that `columns_in_name` can read back."""
    if run.case:
        return run.case
    words = [run.model]
    if run.gpus and not run.dp:
        words.append(counted(run.gpus, "GPU"))
    for word in ("l", "hs", "sl", "dp", "mp", "pp", "mbs", "gbs"):
        if size := getattr(run, _SIZES[word]):
            words.append(f"{word}{size}")
    for knob in (CP, EP, INTERLEAVE, ZERO):
        if (size := getattr(run, knob.name)) not in (None, knob.default):
            words.append(knob.word(size))
    if run.recompute not in (None, "none"):
        has_span = run.recompute == "full" and (run.recompute_layers or 1) > 1
        words.append(f"recompute={run.recompute}" + f"/{run.recompute_layers}" * has_span)
    words += [word for word, (knob, on) in _WORDS.items() if on is True and getattr(run, knob)]
    return " ".join(filter(None, [*words, run.own])) or run.sweep or "run"
