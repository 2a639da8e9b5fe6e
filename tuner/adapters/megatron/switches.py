"""Megatron-LM's switches: their flags, and which of them an installation has."""

from collections.abc import Sequence
from pathlib import Path

from tuner.adapters.bindings import Binding, Changes, Settings, in_place_of
from tuner.adapters.context import LaunchContext
from tuner.adapters.megatron import reading, stages
from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.knobs import switches as on
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import Layout
from tuner.spec.models.model import MOST_LAYERS

PACKAGES = ("transformer_engine", "deep_ep")  # that some switches need
ETP, DISPATCHER = "expert-tensor-parallel-size", "moe-token-dispatcher-type"
EP_OVERLAP = "overlap-moe-expert-parallel-comm"
OF_EP_OVERLAP = ("delay-wgrad-compute", "ep-overlap-*")
INSTANCES = "num-distributed-optimizer-instances"
OF_FLEX = ("moe-flex-*", "moe-*deepep*", "moe-*hybridep*")
_METHOD, _MODULES = "recompute-method", "recompute-modules"
_OFFLOADING = ("optimizer-cpu-offload", "overlap-cpu-optimizer-d2h-h2d")
_PRECISION_AWARE = {"use-precision-aware-optimizer": True, "use-distributed-optimizer": True}


def _has_no_dp(x: Layout) -> bool:
    return x.dp * x.cp == 1  # the experts may still have one


def _read_dispatcher(settings: Settings) -> str:
    """A command with no model gets all-to-all with the preset's flags."""
    usual = "allgather" if reading.layers_of(settings.flags) else "alltoall"
    stated = settings.flags.value(DISPATCHER) or usual
    return stated if stated in on.DISPATCHER.values else "alltoall"  # as older alltoall_seq


def _write_dispatcher(flags: Flags, context: LaunchContext) -> Changes:
    return in_place_of(OF_FLEX, {DISPATCHER: context.layout[on.DISPATCHER]})


def _read_block(settings: Settings) -> int | None:
    flags = settings.flags
    return flags.count("recompute-num-layers") if flags.value(_METHOD) == "block" else None


def _write_block(flags: Flags, context: LaunchContext) -> Changes:
    x, block = context.layout, context.layout[on.RECOMPUTE_BLOCK]
    if x.recompute != "full" or not (block or flags.value(_METHOD) == "block"):
        return {}
    method = "block" if block else "uniform"
    return {_METHOD: method, "recompute-num-layers": block or x.recompute_layers}


def _read_modules(settings: Settings) -> str:
    """The kind of the user's own list. A dense MLP among experts is too few layers to count."""
    modules = set((settings.flags.value(_MODULES) or "core_attn").split())
    if ("moe" if settings.flags.has("num-experts") else "mlp") in modules:
        return "mlp"
    return "attention" if modules == {"core_attn"} else "activations"


def _write_modules(flags: Flags, context: LaunchContext) -> Changes:
    value, has_experts = context.layout[on.RECOMPUTE_MODULES], flags.has("num-experts")
    wanted = {
        "core_attn": value == "attention",
        "layernorm": value != "attention",
        "mla_up_proj": value != "attention" and flags.has("multi-latent-attention"),
        "moe_act": value == "activations" and has_experts and flags.has("*grouped-gemm"),
        "mlp": value == "mlp",
        "moe": value == "mlp" and has_experts,
    }
    return {_MODULES: tuple(name for name, is_wanted in wanted.items() if is_wanted)}


BINDINGS = (
    Binding(on.OVERLAP_GRAD_REDUCE, "overlap-grad-reduce", stays=_has_no_dp),
    Binding(
        on.OVERLAP_PARAM_GATHER,
        "overlap-param-gather",
        dependents=("overlap-param-gather-with-optimizer-step",),
        stays=_has_no_dp,
    ),
    Binding(on.TP_OVERLAP, "tp-comm-overlap"),
    Binding(on.FUSED_LOSS, "cross-entropy-loss-fusion"),
    Binding(
        on.ETP, ETP, write=lambda _, c: {ETP: c.layout[on.ETP] or None}, stays=lambda x: x.mp == 1
    ),
    Binding(on.DISPATCHER, DISPATCHER, read=_read_dispatcher, write=_write_dispatcher),
    Binding(on.GROUPED_GEMM, "moe-grouped-gemm"),
    Binding(on.PERMUTE_FUSION, "moe-permute-fusion"),
    Binding(on.RECOMPUTE_BLOCK, _METHOD, read=_read_block, write=_write_block, shares_flags=True),
    Binding(
        on.RECOMPUTE_MODULES,
        _MODULES,
        read=_read_modules,
        write=_write_modules,
        stays=lambda x: x.recompute != "selective",
    ),
    Binding(on.EP_OVERLAP, EP_OVERLAP, dependents=OF_EP_OVERLAP),
    Binding(
        on.FP8,
        "fp8-format",
        # The default recipe, delayed scaling, excludes most recomputed modules.
        on={"fp8-format": "hybrid", "fp8-recipe": "tensorwise"},
        dependents=("*fp8*", "first-last-layers-bf16", "moe-router-padding-*"),
    ),
    Binding(
        on.NARROW_STATE,
        "exp-avg-dtype",
        read=lambda settings: (settings.flags.value("exp-avg-dtype") or "fp32") != "fp32",
        on={**_PRECISION_AWARE, "exp-avg-dtype": "bf16", "exp-avg-sq-dtype": "bf16"},
        dependents=("exp-avg-sq-dtype",),
        stays=_has_no_dp,
    ),
    Binding(
        on.OFFLOAD,
        "optimizer-cpu-offload",
        on=_PRECISION_AWARE | dict.fromkeys(_OFFLOADING, True),
        dependents=_OFFLOADING,
        stays=_has_no_dp,
    ),
)


def offered(line: CommandLine) -> dict[Knob, Sequence[Value]]:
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
    has_own_overlap = flags.has("moe-shared-expert-overlap", "moe-layer-recompute")
    may_overlap = is_plain_dp and not has_own_overlap and (flags.count("mtp-num-layers") or 0) < 2
    is_possible = {
        # With several instances it raced between streams, until Megatron-LM's pull request 3693.
        on.OVERLAP_GRAD_REDUCE: is_plain_dp and (flags.count(INSTANCES) or 1) == 1,
        on.OVERLAP_PARAM_GATHER: is_plain_dp,
        on.TP_OVERLAP: is_half and has_one_length and not flags.has("fp16"),
        # It rounds the logits' gradient to bf16, and Megatron calls the `te` kernel unstable.
        on.FUSED_LOSS: reading.precision_of(flags) in ("bf16", None)
        and flags.value("cross-entropy-fusion-impl") != "te",
        on.GROUPED_GEMM: is_half and not flags.has("use-checkpoint-args"),  # the saved value wins
        on.PERMUTE_FUSION: is_half,
        on.RECOMPUTE_BLOCK: not flags.has(*stages.PATTERN),
        on.RECOMPUTE_MODULES: is_half and is_gpt and not (has_graphs or is_delayed),
        on.EP_OVERLAP: is_half and is_gpt and may_overlap and not has_graphs,
    }
    values: dict[Knob, Sequence[Value]] = {
        on.ETP: (0, 1),
        on.DISPATCHER: ("alltoall", *["flex"] * ("deep_ep" in (packages or ()))),
        on.RECOMPUTE_BLOCK: range(reading.layers_of(flags) or MOST_LAYERS),
    }
    known = reading.known_flags(line)
    return {
        each.knob: values.get(each.knob, each.knob.values)
        for each in BINDINGS
        if is_possible.get(each.knob, True) and (not known or each.flag.replace("-", "_") in known)
    }
