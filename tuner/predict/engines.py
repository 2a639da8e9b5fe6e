"""How trainers differ in ways that the models must know. From their source and their peaks."""

from dataclasses import dataclass, replace

from tuner.predict.setting import Setting


@dataclass(frozen=True)
class Traits:
    """The defaults are Megatron's, which most trainers descend from. Bytes are for a parameter."""

    # Half-precision gradients: what is kept through the step, what is sent, and the copy that
    # the optimizer makes as it updates.
    gradient_bytes: float = 4
    reduced_bytes: float = 4
    update_bytes: float = 0
    keeps_gradients: bool = True  # between steps
    reduce_halves: int = 1  # under ZeRO 1 and 2: a reduce-scatter, or 2 for a whole all-reduce
    logit_bytes: float = 6  # for each logit, at the peak of the loss
    overlapped_zero: tuple[int, ...] = (3,)  # the stages whose dp traffic runs beside compute
    balances_head: bool = False  # stages are cut by cost, with the output layer counted
    recomputes_activation: bool = False  # selective recomputation covers the MLP's, too
    keeps_stage_outputs: bool = True  # until their backward
    has_gradient_buffers: bool = False  # a spare weight gradient for each shape of matrix
    # With stages on several nodes, the least time for a micro-batch in a layer, for each mp rank.
    lockstep_s: float = 0.2e-3
    peak_error: float = 0.25  # its reported peak may be one rank's, or reserved, or read too early
    trades_heads: bool = False  # cp by all-to-alls, not by a ring of keys and values
    is_deepspeed_engine: bool = False  # with its buckets and copies; see state.py


# Not from its source: chosen to match the Ultra-Scale Playbook's runs, so it may be that cluster's
# own. docs/benchmarks.md has what it is worth.
NANOTRON_LOCKSTEP_S = 2.8e-3
_HALF_GRADIENTS = Traits(gradient_bytes=2, reduced_bytes=2, update_bytes=4)
_TRAITS = {
    "megatron-lm": Traits(logit_bytes=4, keeps_stage_outputs=False, has_gradient_buffers=True),
    # The half-precision gradient stays beside its fp32 sum. Without ZeRO the model is in DDP.
    "nanotron": Traits(
        gradient_bytes=6,
        reduce_halves=2,
        logit_bytes=10,
        overlapped_zero=(0,),
        balances_head=True,
        lockstep_s=NANOTRON_LOCKSTEP_S,
    ),
    # DeepSpeed's bf16 optimizer does the same. Its pipeline hands on the logits in fp32, and the
    # loss copies them.
    "megatron-deepspeed": Traits(gradient_bytes=6, logit_bytes=12),
    "llm-foundry-fsdp": replace(_HALF_GRADIENTS, logit_bytes=4, overlapped_zero=(0, 1, 2, 3)),
    "torchtitan": Traits(logit_bytes=10, overlapped_zero=(0, 2, 3)),
    "hf-trainer": replace(_HALF_GRADIENTS, logit_bytes=14, overlapped_zero=(0, 3)),
    "trials": replace(
        _HALF_GRADIENTS,
        logit_bytes=10,
        keeps_gradients=False,
        reduce_halves=2,
        recomputes_activation=True,
        keeps_stage_outputs=False,
        peak_error=0.01,
        trades_heads=True,
        is_deepspeed_engine=True,
    ),
}


def traits_of(setting: Setting) -> Traits:
    traits = _TRAITS.get(setting.trainer, Traits())
    if setting.precision == "fp32":
        return replace(traits, gradient_bytes=4, reduced_bytes=4, update_bytes=0, logit_bytes=8)
    if setting.precision == "fp16" and traits.gradient_bytes > 2:
        # Only bf16 is summed in fp32 by default.
        return replace(traits, gradient_bytes=2, reduced_bytes=2, update_bytes=4)
    return traits
