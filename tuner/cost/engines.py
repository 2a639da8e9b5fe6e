"""How training engines differ in cost, from their source and their published peaks.

A trainer is the program that is launched. Its engine is the library that shards and pipelines the
model for it, such as Megatron core, DeepSpeed or FSDP.
"""

from dataclasses import dataclass, replace
from typing import Literal

from tuner.cost.cases import Setting


@dataclass(frozen=True)
class Engine:
    """The costs that follow from how an engine shards, reduces and pipelines.

    The defaults are those of early Megatron, which most engines descend from. Bytes are for one
    parameter.
    """

    # Half-precision gradients: what is kept through the step, what is sent, and the copy that
    # the optimizer makes as it updates.
    gradient_bytes: float = 4
    reduced_bytes: float = 4
    update_bytes: float = 0
    keeps_gradients: bool = True  # between steps
    reduce_halves: int = 1  # under ZeRO 1 and 2: a reduce-scatter, or 2 for a whole all-reduce
    logit_bytes: float = 6  # for each logit, at the peak of the trainer's loss
    overlapped_zero: tuple[int, ...] = (3,)  # the stages whose dp traffic runs beside compute
    balances_head: bool = False  # stages are cut by cost, with the output layer counted
    # What selective recomputes: the attention core; the MLP's activation too; or all but the
    # attention and every other matmul.
    selective: Literal["core", "core and activation", "operations"] = "core"
    is_eager: bool = False  # norms, RoPE and activations are several kernels each, unless compiled
    has_moe_switches: bool = False  # else its experts are grouped, and get tokens by all-to-all
    has_cudnn_attention: bool = False  # from Hopper on, that is faster than FlashAttention-2
    gathers_from_master: bool = False  # when it shards, it keeps no half-precision weights
    # When FSDP puts off its reduction until the step's end, and so holds whole gradients.
    defers_reduction: Literal["never", "while accumulating", "in a pipeline"] = "never"
    keeps_stage_outputs: bool = True  # until their backward
    has_gradient_buffers: bool = False  # a spare weight gradient for each shape of matrix
    # With stages on several nodes, the least time for a micro-batch in a layer, for each mp rank.
    lockstep_s: float = 0.2e-3
    peak_error: float = 0.15  # its reported peak may be one rank's, or reserved, or read too early
    uses_ulysses: bool = False  # cp by all-to-alls, not by a ring of keys and values
    is_built_in: bool = False  # ours, with DeepSpeed's buckets and copies; see state.py


# Not from its source: chosen to match the Ultra-Scale Playbook's runs, so it may be that cluster's
# own. docs/benchmarks.md has what it is worth.
NANOTRON_LOCKSTEP_S = 2.8e-3
_HALF_GRADIENTS = Engine(gradient_bytes=2, reduced_bytes=2, update_bytes=4)
_DDP_OR_FSDP = replace(_HALF_GRADIENTS, overlapped_zero=(0, 1, 2, 3))
_MEGATRON_CORE = Engine(
    keeps_stage_outputs=False,
    has_gradient_buffers=True,
    has_moe_switches=True,
    has_cudnn_attention=True,
)
_ENGINES = {
    "megatron-core": _MEGATRON_CORE,
    "megatron-core-bf16-gradients": replace(_MEGATRON_CORE, gradient_bytes=2, reduced_bytes=2),
    # The half-precision gradient stays beside its fp32 sum. Without ZeRO the model is in DDP.
    "nanotron": Engine(
        gradient_bytes=6,
        reduce_halves=2,
        overlapped_zero=(0,),
        balances_head=True,
        lockstep_s=NANOTRON_LOCKSTEP_S,
        peak_error=0.25,  # it reports rank 0's alone
    ),
    "deepspeed-pipeline": Engine(gradient_bytes=6),  # its bf16 optimizer does the same
    "deepspeed": _HALF_GRADIENTS,
    "ddp-or-fsdp": _DDP_OR_FSDP,
    "fsdp-no-sync": replace(_DDP_OR_FSDP, defers_reduction="while accumulating"),
    "fsdp2": Engine(
        overlapped_zero=(0, 2, 3),
        selective="operations",
        gathers_from_master=True,
        defers_reduction="in a pipeline",
    ),
    "built-in": replace(
        _HALF_GRADIENTS,
        keeps_gradients=False,
        reduce_halves=2,
        selective="core and activation",
        keeps_stage_outputs=False,
        peak_error=0.01,
        uses_ulysses=True,
        is_built_in=True,
    ),
}
# Each trainer's usual engine, and the bytes that its loss holds for each logit.
_TRAINERS = {
    "megatron-lm": ("megatron-core", 4),
    "megatron-bridge": ("megatron-core", 4),
    "megatron-swift": ("megatron-core", 4),
    "nanotron": ("nanotron", 10),
    "megatron-deepspeed": ("deepspeed-pipeline", 12),  # the logits are handed on in fp32
    "llm-foundry-fsdp": ("ddp-or-fsdp", 4),
    "torchtitan": ("fsdp2", 10),
    "hf-trainer": ("ddp-or-fsdp", 14),
    "trials": ("built-in", 10),
}

_EAGER = ("hf-trainer", "torchtitan")


def engine_of(setting: Setting) -> Engine:
    """Returns the setting's engine, adjusted for its precision and its trainer's loss."""
    usual, logit_bytes = _TRAINERS.get(setting.trainer, ("", Engine.logit_bytes))
    engine = replace(_ENGINES.get(setting.engine or usual, Engine()), logit_bytes=logit_bytes)
    if setting.trainer in _EAGER:
        engine = replace(engine, is_eager=True, keeps_gradients=False)
    if not setting.has_master:  # Adam's temporary is then as narrow as the weights
        return replace(engine, update_bytes=setting.element_bytes)
    if setting.precision == "fp32":
        return replace(engine, gradient_bytes=4, reduced_bytes=4, update_bytes=0, logit_bytes=8)
    if setting.precision == "fp16" and engine.gradient_bytes > 2:
        # Only bf16 is summed in fp32 by default.
        return replace(engine, gradient_bytes=2, reduced_bytes=2, update_bytes=4)
    return engine


def has_engine(trainer: str) -> bool:
    """True if the trainer's engine is known by its name."""
    return trainer in _TRAINERS
