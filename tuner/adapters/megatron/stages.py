"""How Megatron's flags cut the layers into pipeline stages, read and written."""

import re
from functools import cache

from tuner.adapters.bindings import Changes, Settings, in_place_of
from tuner.adapters.context import LaunchContext
from tuner.command.flags import Flags
from tuner.errors import InputError
from tuner.knobs.layout import INTERLEAVE, PP
from tuner.spec.models.model import MOST_LAYERS

ANY_STAGES = "any-stages"  # a feature: the user's stages are uneven, and so may ours be
ANY_PP = "any-pp"  # a feature: a pp that does not divide the layers gets a layout string
LAYOUT = "pipeline-model-parallel-layout"
PATTERN = ("hybrid-layer-pattern", "hybrid-override-pattern")
_ENDS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
_ACCOUNTED = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")
# Flags that give pipeline stages unequal numbers of layers.
UNEVEN = (*_ENDS, *_ACCOUNTED, LAYOUT, "standalone-embedding-stage", "pp-partition-method")
_SPAN, _CHUNKS = "num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"


def hybrid_layers(flags: Flags) -> str:
    """A hybrid model's layers, one symbol each, without its stages and its MTP layers; or ""."""
    return (flags.value(*PATTERN) or "").partition("/")[0].replace("|", "")


def _unrolled(layout: str) -> str:
    """A layout string with each `x*3` and `(tt|)*3` written out."""

    def repeated(match: re.Match[str]) -> str:
        if len(match[1]) * int(match[2]) > 4 * MOST_LAYERS:
            raise InputError(f"--{LAYOUT}: has over {MOST_LAYERS:,} layers. Correct it.")
        return match[1] * int(match[2])

    text = re.sub(r"\(([^)]+)\)\*(\d{1,9})", repeated, layout.replace(",", ""))
    text = re.sub(r"(.)\*(\d{1,9})", repeated, text)
    if stray := re.search(r"[^Etm|L]", text):
        raise InputError(f"--{LAYOUT}: {stray[0]!r} is none of E, t, m, L and |. Check its quotes.")
    return text


def read_interleave(settings: Settings) -> int:
    """Reads the model chunks on each stage. Refuses a split that would drop layers."""
    flags, pp = settings.flags, settings.flags.count("pipeline-model-parallel-size") or 1
    layers = flags.count("num-layers") or 0
    layout, pattern = flags.value(LAYOUT), flags.value(*PATTERN) or ""
    if layout or "|" in pattern:
        stages = (_unrolled(layout) if layout else pattern.partition("/")[0]).count("|") + 1
        if stages % pp:
            name = LAYOUT if layout else PATTERN[0]
            raise InputError(f"--{name} has {stages} stages, no multiple of pp {pp}. Correct one.")
        return stages // pp
    _refuse_lost_layers(flags, layers, pp)
    span, slots = flags.count(_SPAN), layers + sum(map(flags.has, _ACCOUNTED))
    if span and slots % (pp * span) and not flags.without(*_ACCOUNTED).has(*UNEVEN):
        raise InputError(
            f"--num-layers {layers} is not a multiple of pp {pp} x {span} layers a virtual stage. "
            "Some Megatrons then drop layers without a word. Fix that flag, or remove it."
        )
    return (-(-slots // (pp * span)) if span else flags.count(_CHUNKS)) or 1


def _refuse_lost_layers(flags: Flags, layers: int, pp: int) -> None:
    """Refuses first and last stages that leave layers with no stage to hold them."""
    ends = [count for name in _ENDS if (count := flags.count(name)) is not None]
    rest, middle = layers - sum(ends), pp - len(ends)
    if ends and layers and (rest % middle or rest <= 0 if middle > 0 else rest or middle):
        raise InputError(
            f"at pp {pp}, {' and '.join(f'--{name}' for name in flags.only(*_ENDS).names)} cannot "
            f"hold {layers} layers. Some Megatrons then train a smaller model without a word. "
            "Correct the split, or remove it."
        )


def write_interleave(flags: Flags, context: LaunchContext) -> Changes:
    """Cuts the stages for the layout's pp and interleave, in the user's own way where that fits."""
    if context.keeps(PP, INTERLEAVE):
        return {}
    x, layers = context.layout, context.job.spec.layers
    chunks, accounted = x.pp * x.interleave, dict.fromkeys(flags.only(*_ACCOUNTED).names, True)
    has_any_stages = ANY_STAGES in context.command.features
    old, slots = (*UNEVEN, _SPAN, _CHUNKS, "microbatch-group-size-per-*"), layers + len(accounted)
    if name := next(filter(flags.has, PATTERN), None):
        _, slash, mtp = str(flags.value(name)).partition("/")
        symbols = iter(hybrid_layers(flags))
        sizes = _balanced(layers, chunks if has_any_stages else 1, 0, 0)
        stages = ("".join(next(symbols) for _ in range(size)) for size in sizes)
        return in_place_of(old, {name: "|".join(stages) + slash + mtp})
    if x.pp > 1 and has_any_stages and slots % chunks == 0:
        return in_place_of(old, {**accounted, _SPAN: x.interleave > 1 and slots // chunks})
    if layers % chunks == 0:
        return in_place_of(old, {_SPAN: x.interleave > 1 and layers // chunks})
    mtp_layers = flags.count("mtp-num-layers") or 0
    cut = "|".join("t" * size for size in _balanced(layers, chunks, 1, 1 + mtp_layers))
    return in_place_of(old, {LAYOUT: f"E{cut}{'m' * mtp_layers}L"})


@cache
def _balanced(layers: int, chunks: int, first: int, last: int) -> tuple[int, ...]:
    """The layers of each chunk, if the first and the last already carry that many layers' work."""
    loads = [0] * chunks
    loads[0] += first
    loads[-1] += last
    sizes = [0] * chunks
    for _ in range(layers):
        # Among equals a later chunk takes it, as it holds fewer micro-batches at once.
        place = min(reversed(range(chunks)), key=lambda n: loads[n] + sizes[n])
        sizes[place] += 1
    return tuple(sizes)
