"""Megatron-LM's switches: their flags, their rules, and which of them an installation has."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tuner.adapters.bindings import Binding, Custom, Settings, switch_binding
from tuner.adapters.context import LaunchContext, command_of, flags_of
from tuner.adapters.megatron import reading, stages
from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.knobs.knob import SWITCH, Knob, Value
from tuner.knobs.layout import Layout
from tuner.knobs.switches import (
    DISPATCHER,
    EP_OVERLAP,
    ETP,
    FP8,
    FUSED_LOSS,
    GROUPED_GEMM,
    NARROW_STATE,
    OFFLOAD,
    OVERLAP_GRAD_REDUCE,
    OVERLAP_PARAM_GATHER,
    PERMUTE_FUSION,
    RECOMPUTE_BLOCK,
    RECOMPUTE_MODULES,
    TP_OVERLAP,
)
from tuner.space.rules import Rule, largest_chunk, switch_needs
from tuner.spec.schema import Spec

PACKAGES = ("transformer_engine", "deep_ep")  # that some switches need
_ETP, _DISPATCHER = "expert-tensor-parallel-size", "moe-token-dispatcher-type"
_PRECISION_AWARE = {"use-precision-aware-optimizer": True, "use-distributed-optimizer": True}
_FLAGS = {
    OVERLAP_GRAD_REDUCE: "overlap-grad-reduce",
    OVERLAP_PARAM_GATHER: "overlap-param-gather",
    TP_OVERLAP: "tp-comm-overlap",
    FUSED_LOSS: "cross-entropy-loss-fusion",
    ETP: _ETP,
    DISPATCHER: _DISPATCHER,
    GROUPED_GEMM: "moe-grouped-gemm",
    PERMUTE_FUSION: "moe-permute-fusion",
    RECOMPUTE_BLOCK: "recompute-method",
    RECOMPUTE_MODULES: "recompute-modules",
    EP_OVERLAP: "overlap-moe-expert-parallel-comm",
}


def _has_no_dp(x: Layout) -> bool:
    return x.dp * x.cp == 1  # the experts may still have one


def _plain(knob: Knob, *dependents: str) -> Custom:
    """A switch with one flag, which takes `dependents` with it when it goes."""

    def write(flags: Flags, is_on: bool, context: LaunchContext) -> Flags:
        return (flags if is_on else flags.without(*dependents)).setting([(_FLAGS[knob], is_on)])

    is_of_dp = knob in (OVERLAP_GRAD_REDUCE, OVERLAP_PARAM_GATHER)
    return switch_binding(
        knob, lambda s: s.flags.has(_FLAGS[knob]), write, lambda x: is_of_dp and _has_no_dp(x)
    )


def _read_dispatcher(settings: Settings) -> str:
    """A command with no model gets all-to-all with the preset's flags."""
    usual = "allgather" if reading.layers_of(settings.flags) else "alltoall"
    stated = settings.text(_DISPATCHER, usual)
    return stated if stated in DISPATCHER.values else "alltoall"  # as older alltoall_seq


def _write_dispatcher(flags: Flags, value: str, context: LaunchContext) -> Flags:
    return flags.without("moe-flex-*", "moe-*deepep*", "moe-*hybridep*").setting(
        [(_DISPATCHER, value)]
    )


def _read_block(settings: Settings) -> dict[str, int]:
    is_block = settings.text("recompute-method") == "block"
    return {RECOMPUTE_BLOCK.name: (settings.count("recompute-num-layers") or 0) * is_block}


def _write_block(flags: Flags, context: LaunchContext) -> Flags:
    x, block = context.layout, context.layout[RECOMPUTE_BLOCK]
    if x.recompute != "full" or not (block or flags.value("recompute-method") == "block"):
        return flags
    method, layers = ("block", block) if block else ("uniform", x.recompute_layers)
    return flags.setting([("recompute-method", method), ("recompute-num-layers", layers)])


def _read_modules(settings: Settings) -> str:
    """The kind of the user's own list. A dense MLP among experts is too few layers to count."""
    modules = set(settings.text("recompute-modules", "core_attn").split())
    if ("moe" if settings.flags.has("num-experts") else "mlp") in modules:
        return "mlp"
    return "attention" if modules == {"core_attn"} else "activations"


def _write_modules(flags: Flags, value: str, context: LaunchContext) -> Flags:
    wanted = {
        "core_attn": value == "attention",
        "layernorm": value != "attention",
        "mla_up_proj": value != "attention" and flags.has("multi-latent-attention"),
        "moe_act": value == "activations"
        and flags.has("num-experts")
        and flags.has("*grouped-gemm"),
        "mlp": value == "mlp",
        "moe": value == "mlp" and flags.has("num-experts"),
    }
    modules = [name for name, is_wanted in wanted.items() if is_wanted]
    return Flags((*flags.without("recompute-modules").words, "--recompute-modules", *modules))


def _write_fp8(flags: Flags, is_on: bool, context: LaunchContext) -> Flags:
    if is_on:  # the default recipe, delayed scaling, excludes most recomputed modules
        return flags.setting([("fp8-format", "hybrid"), ("fp8-recipe", "tensorwise")])
    return flags.without("*fp8*", "first-last-layers-bf16", "moe-router-padding-*")


def _write_narrow_state(flags: Flags, is_on: bool, context: LaunchContext) -> Flags:
    moments = dict.fromkeys(("exp-avg-dtype", "exp-avg-sq-dtype"), is_on and "bf16")
    return flags.setting([*(_PRECISION_AWARE.items() if is_on else ()), *moments.items()])


def _write_offload(flags: Flags, is_on: bool, context: LaunchContext) -> Flags:
    names = dict.fromkeys(("optimizer-cpu-offload", "overlap-cpu-optimizer-d2h-h2d"), is_on)
    return flags.setting([*(_PRECISION_AWARE.items() if is_on else ()), *names.items()])


BINDINGS: tuple[Binding, ...] = (
    _plain(OVERLAP_GRAD_REDUCE),
    _plain(OVERLAP_PARAM_GATHER, "overlap-param-gather-with-optimizer-step"),
    _plain(TP_OVERLAP),
    _plain(FUSED_LOSS),
    switch_binding(
        ETP,
        lambda settings: settings.count(_ETP) or 0,
        lambda flags, size, _: flags.setting([(_ETP, size or None)]),
        stays=lambda x: x.mp == 1,
    ),
    switch_binding(DISPATCHER, _read_dispatcher, _write_dispatcher),
    _plain(GROUPED_GEMM),
    _plain(PERMUTE_FUSION),
    Custom((RECOMPUTE_BLOCK,), _read_block, _write_block),
    switch_binding(
        RECOMPUTE_MODULES, _read_modules, _write_modules, lambda x: x.recompute != "selective"
    ),
    _plain(EP_OVERLAP, "delay-wgrad-compute", "ep-overlap-*"),
    switch_binding(FP8, lambda settings: settings.flags.has("fp8-format"), _write_fp8),
    switch_binding(
        NARROW_STATE,
        lambda settings: settings.text("exp-avg-dtype", "fp32") != "fp32",
        _write_narrow_state,
        _has_no_dp,
    ),
    switch_binding(
        OFFLOAD, lambda s: s.flags.has("optimizer-cpu-offload"), _write_offload, _has_no_dp
    ),
)


def offered(line: CommandLine, layers: int) -> dict[Knob, Sequence[Value]]:
    """The switches that this checkout has, and that go with the command's other flags.

    Transformer Engine is no extra here, as Megatron's default layers are made of it.
    """
    flags, packages = line.flags, line.answer.get("packages")
    has_engine = flags.value("transformer-impl") != "local"
    has_engine &= packages is None or "transformer_engine" in packages
    is_half = has_engine and reading.precision_of(flags) != "fp32"
    is_plain_dp = not flags.has(*reading.FSDP) and (flags.value("optimizer") or "adam") == "adam"
    has_graphs = flags.has("cuda-graph-impl", "*-cuda-graph")
    is_delayed = flags.has("fp8-format") and (flags.value("fp8-recipe") or "delayed") == "delayed"
    is_gpt = Path(line.program).name == "pretrain_gpt.py" and not flags.has(*stages.PATTERN)
    has_one_length = not flags.has("sft", "*-context-parallel", "variable-seq-lengths")
    is_possible = {
        OVERLAP_GRAD_REDUCE: is_plain_dp,
        OVERLAP_PARAM_GATHER: is_plain_dp,
        TP_OVERLAP: is_half and has_one_length and not flags.has("fp16"),
        GROUPED_GEMM: is_half,
        PERMUTE_FUSION: is_half,
        RECOMPUTE_BLOCK: not flags.has(*stages.PATTERN),
        RECOMPUTE_MODULES: is_half and is_gpt and not (has_graphs or is_delayed),
        EP_OVERLAP: is_half
        and is_gpt
        and is_plain_dp
        and not (has_graphs or flags.has("moe-shared-expert-overlap", "moe-layer-recompute"))
        and (flags.count("mtp-num-layers") or 0) < 2,
    }
    values: dict[Knob, Sequence[Value]] = {
        ETP: (0, 1),
        DISPATCHER: ("alltoall", *["flex"] * ("deep_ep" in (packages or ()))),
        RECOMPUTE_BLOCK: range(min(layers, len(RECOMPUTE_BLOCK.values))),
        RECOMPUTE_MODULES: RECOMPUTE_MODULES.values,
    }
    known = reading.known_flags(line)
    return {
        knob: values.get(knob, SWITCH)
        for knob, flag in _FLAGS.items()
        if is_possible.get(knob, True) and (not known or flag.replace("-", "_") in known)
    }


def rules(spec: Spec) -> Iterator[Rule]:
    """The rules of the switches, from `validate_args`, `TransformerConfig` and the dispatchers."""
    own_block = command_of(spec).switches.get(RECOMPUTE_BLOCK.name)
    has_experts, stated = bool(spec.model and spec.model.experts > 1), flags_of(spec).count(_ETP)
    yield switch_needs(
        TP_OVERLAP, lambda x, p: x.mp <= p.gpus_per_node or spec.mp_across_nodes, "mp on one node"
    )
    yield Rule(
        "flex-needs-ranks",
        DISPATCHER,
        lambda x, p: x[DISPATCHER] != "flex" or x.ep * (x[ETP] or stated or x.mp) > 1,
        "the flex dispatcher needs experts on more than one rank",
        "Allow knobs.dispatcher alltoall",
    )
    yield switch_needs(
        RECOMPUTE_BLOCK,
        lambda x, p: (
            x[RECOMPUTE_BLOCK] == own_block
            or (x[RECOMPUTE_BLOCK] < largest_chunk(x, p) and x.recompute_layers == 1)
        ),
        "fewer layers than a chunk has, and recompute_layers 1",
    )
    yield switch_needs(
        EP_OVERLAP,
        lambda x, p: (
            x[DISPATCHER] != "allgather" and not (has_experts and x[RECOMPUTE_MODULES] == "mlp")
        ),
        "an all-to-all dispatcher, and experts that are not recomputed",
    )
