"""torchtitan's switches: their flags, their rules, and which of them a release has."""

from collections.abc import Callable, Sequence
from typing import Any

from tuner.adapters.bindings import Binding, Custom, Settings, switch_binding
from tuner.adapters.context import LaunchContext
from tuner.adapters.torchtitan.reading import COUNTS_TOKENS, size_of
from tuner.command.flags import Flags
from tuner.knobs.knob import SWITCH, Knob, Value
from tuner.knobs.switches import COMPILE, FP8, HSDP, RECOMPUTE_EVERY, SCHEDULE, TP_OVERLAP
from tuner.space.rules import HSDP_NEEDS_NODES, shards_on_a_node, switch_needs

REPLICAS = "parallelism.data_parallel_replicate_degree"
SCHEDULE_FLAG = "parallelism.pipeline_parallel_schedule"
SCHEDULES = {
    "1f1b": "Interleaved1F1B",
    "zero_bubble": "InterleavedZeroBubble",
    "zbv": "ZBVZeroBubble",
    "dualpipe_v": "DualPipeV",
}
_EVERY, _CONVERTERS = "activation_checkpoint.selective_ac_option", "model.converters"
_FLOAT8 = "quantize.linear.float8"


def _toggle(knob: Knob, flag: Callable[[Sequence[str]], str]) -> Custom:
    """A switch whose flag depends on the release. Its `no_` form goes over the config's."""

    def off(name: str) -> str:
        return name.replace(".", ".no_")

    def read(settings: Settings) -> bool:
        name, flags = flag(settings.features), settings.flags
        return (flags.has(name) or settings.config.get(name) is True) and not flags.has(off(name))

    def write(flags: Flags, is_on: bool, context: LaunchContext) -> Flags:
        name = flag(context.command.features)
        return flags.setting([(name, is_on), (off(name), not is_on)])

    return switch_binding(knob, read, write)


def _async_tp_flag(features: Sequence[str]) -> str:
    section = "compile" if COUNTS_TOKENS in features else "parallelism"
    return f"{section}.enable_async_tensor_parallel"


def _read_every(settings: Settings) -> dict[str, Any]:
    """0.2's selective recomputation is by operation, or else of every Nth layer."""
    is_selective = settings.text("activation_checkpoint.mode", "selective") == "selective"
    option = settings.text(_EVERY, 2)
    is_by_layer = is_selective and COUNTS_TOKENS not in settings.features and option.isdecimal()
    return {RECOMPUTE_EVERY.name: int(option[:9]) if is_by_layer else 0}


def _write_every(flags: Flags, context: LaunchContext) -> Flags:
    is_offered = RECOMPUTE_EVERY.name in context.command.offered
    if context.layout.recompute != "selective" or not is_offered:
        return flags
    return flags.setting([(_EVERY, context.layout[RECOMPUTE_EVERY] or "op")])


def _read_schedule(settings: Settings) -> str:
    stated = settings.text(SCHEDULE_FLAG).lower()
    return next((value for value, name in SCHEDULES.items() if name.lower() == stated), "1f1b")


def _write_hsdp(flags: Flags, is_on: bool, context: LaunchContext) -> Flags:
    x = context.layout
    shards = shards_on_a_node(x, context.job.hardware.gpus_per_node) // x.cp
    return flags.setting(
        [(REPLICAS, x.dp // shards), ("parallelism.data_parallel_shard_degree", shards)]
    )


BINDINGS: tuple[Binding, ...] = (
    _toggle(COMPILE, lambda _: "compile.enable"),
    _toggle(TP_OVERLAP, _async_tp_flag),
    Custom((RECOMPUTE_EVERY,), _read_every, _write_every),
    switch_binding(
        SCHEDULE,
        _read_schedule,
        lambda flags, value, _: flags.setting([(SCHEDULE_FLAG, SCHEDULES[value])]),
        stays=lambda x: x.interleave == 1,
    ),
    switch_binding(HSDP, lambda _: False, _write_hsdp),  # the user's own replicas are a size
    switch_binding(
        FP8,
        lambda settings: "float8" in settings.text(_CONVERTERS),
        lambda flags, is_on, _: flags.setting([(_CONVERTERS, _FLOAT8 if is_on else "")]),
    ),
)
RULES = (
    switch_needs(TP_OVERLAP, lambda x, p: x[COMPILE], "compile"),
    switch_needs(
        RECOMPUTE_EVERY, lambda x, p: x.recompute == "selective", "selective recomputation"
    ),
    switch_needs(SCHEDULE, lambda x, p: not x[COMPILE], "a model that is not compiled"),
    HSDP_NEEDS_NODES,
    switch_needs(
        FP8,
        lambda x, p: p.spec.trainer and COUNTS_TOKENS not in p.spec.trainer.features,
        "torchtitan 0.2; later releases set it in the config function",
    ),
)


def offered(settings: Settings, packages: Sequence[str] | None) -> dict[Knob, Sequence[Value]]:
    """The switches for this command. `packages` are its Python's, if it was asked."""
    compiles = packages is None or "triton" in packages
    has_budget = "budget" in settings.text("activation_checkpoint.mode")
    found: dict[Knob, Sequence[Value]] = {SCHEDULE: ("1f1b", "zero_bubble", "zbv")}
    found |= dict.fromkeys((COMPILE, TP_OVERLAP), SWITCH) if compiles else {}
    found |= {HSDP: SWITCH} if size_of(settings, REPLICAS) == 1 else {}
    if not (COUNTS_TOKENS in settings.features or has_budget):
        found[RECOMPUTE_EVERY] = (0, 2, 3, 4)
    return found
