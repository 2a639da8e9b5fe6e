"""The knobs as the Trainer's settings, and which of its switches a job has.

A name in capitals is one of accelerate's variables, and `section.name` is in a JSON file.
"""

import json
from collections.abc import Sequence
from typing import Any

from tuner.adapters.bindings import Binding, Changes
from tuner.adapters.context import LaunchContext
from tuner.adapters.huggingface import reading
from tuner.adapters.huggingface.dialects import (
    AXOLOTL,
    IMPLY_COMPILE,
    IN_CODE,
    LLAMA_FACTORY,
    TRAINER,
    TRL,
    dialect_in,
)
from tuner.adapters.huggingface.reading import FSDP_RECOMPUTES, MAY_RESHARD, NAMED_STAGE, TrainerJob
from tuner.command import deepspeed_json
from tuner.command.flags import Flags
from tuner.command.launchers import accelerate
from tuner.knobs import levers
from tuner.knobs import switches as on
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import CP, GBS, MBS, MP, RECOMPUTE, ZERO
from tuner.space.rules import shards_on_a_node

LIGER = on.switch(
    "liger",
    "Liger's fused kernels, whose loss never holds all logits.",
    after=on.FUSED_LOSS,
    needs_gpu=True,
    time_sd=0.06,
    memory_sd=0.1,
    words="liger",
)
# Some switches depend on these.
PACKAGES = ("liger_kernel", "triton", "deepspeed", "trl", "flash_attn")
OPTIONS, _OLD_OPTIONS = "activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"
HAS_FLASH = "has flash-attn"  # a feature: the job can use it
_WORKERS, _ATTENTION = "dataloader_num_workers", "attn_implementation"
_UNUSED = "ddp_find_unused_parameters"
_OF_COMPILE = (*IMPLY_COMPILE, "torch_compile_options")  # axolotl refuses the last without it
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "phi3", "olmo2", "granite", "smollm3")
_USUAL_OPTIONS = {"use_reentrant": False}


def _write_batch(flags: Flags, context: LaunchContext) -> Changes:
    x, command = context.layout, context.command
    changes: dict[str, int | None] = {reading.MBS: x.mbs, reading.ACCUMULATION: x.micro_batches}
    if dialect_in(command.features) is AXOLOTL and command.present:
        stated = Flags((*command.resolved, *flags.words))
        if stated.has("batch_size"):
            changes["batch_size"] = None
        if not (stated.has("eval_batch_size") or context.keeps(MBS)):  # unset, it follows mbs
            changes["eval_batch_size"] = command.present.mbs
    return changes


def _write_zero(flags: Flags, context: LaunchContext) -> Changes:
    """Writes ms-swift's named stage, or FSDP2's resharding. DeepSpeed's JSON has the stage."""
    x, features = context.layout, context.command.features
    changes: dict[str, object] = {"deepspeed": f"zero{x.zero}"} if NAMED_STAGE in features else {}
    if MAY_RESHARD in features and not context.keeps(ZERO) and x.dp > 1:
        changes["fsdp.reshard_after_forward"] = x.zero == 3
    return changes


def _write_recompute(flags: Flags, context: LaunchContext) -> Changes:
    """Writes the layout's recomputation, under the name that wins in this command."""
    if context.keeps(RECOMPUTE):
        return {}
    command, is_on, changes = context.command, context.layout.recompute == "full", {}
    dialect = dialect_in(command.features)
    if FSDP_RECOMPUTES in command.features:
        section = "fsdp_config__" if dialect is AXOLOTL else "fsdp."
        changes[f"{section}activation_checkpointing"] = False
    stated = Flags((*command.resolved, *dialect.overrides(flags).words))
    changes[dialect.checkpointing_name(stated)] = is_on
    if dialect is LLAMA_FACTORY:
        changes["disable_gradient_checkpointing"] = not is_on
    return changes


def _checkpointing_options(job: TrainerJob) -> dict[str, Any] | None:
    """The options that the job gives checkpointing; None if they cannot be read."""
    try:
        return dict(json.loads(job.stated.value(OPTIONS, _OLD_OPTIONS) or "{}"))
    except (ValueError, TypeError):
        return None


def _read_every(job: TrainerJob) -> int:
    every: Any = (_checkpointing_options(job) or {}).get("every_n_layers")
    return every if every != 1 and every in on.RECOMPUTE_EVERY.values else 0


def _write_every(flags: Flags, context: LaunchContext) -> Changes:
    every = {"every_n_layers": context.layout[on.RECOMPUTE_EVERY] or 1}
    name = _OLD_OPTIONS if reading.OLD_OPTIONS in context.command.features else OPTIONS
    return {name: json.dumps(_USUAL_OPTIONS | every)}


def _stated_overlap(job: TrainerJob) -> object:
    return deepspeed_json.value_at(job.deepspeed_json or "{}", "zero_optimization", "overlap_comm")


def _write_compile(flags: Flags, context: LaunchContext) -> Changes:
    """Turns it on without TF32, unless the job has that; or off, with all that would turn it on."""
    command = context.command
    if context.layout[on.COMPILE]:
        # The Trainer turns TF32 on with compile. So does accelerate, whatever the flag says.
        exact = {"tf32": False, "NVIDIA_TF32_OVERRIDE": 0}
        return {"torch_compile": True, **(exact if reading.NO_TF32 in command.features else {})}
    stated = Flags((*command.resolved, *dialect_in(command.features).overrides(flags).words))
    implying = dict.fromkeys(name for name in _OF_COMPILE if stated.has(name))
    return {"torch_compile": False, **implying, reading.DYNAMO: "NO"}


def _read_liger(job: TrainerJob) -> bool:
    return job.settings.is_on(job.dialect.names.get("use_liger_kernel", "use_liger_kernel"))


def _write_hsdp(flags: Flags, context: LaunchContext) -> Changes:
    shards = shards_on_a_node(context.layout, context.job.hardware.gpus_per_node)
    return {
        "ACCELERATE_USE_PARALLELISM_CONFIG": True,
        "PARALLELISM_CONFIG_DP_SHARD_SIZE": shards,
        "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": context.layout.dp // shards,
    }


def _offloads_optimizer(text: str | None) -> bool:
    device = deepspeed_json.value_at(
        text or "{}", "zero_optimization", "offload_optimizer", "device"
    )
    return device not in (None, "none")


def _write_offload(flags: Flags, context: LaunchContext) -> Changes:
    if context.layout[on.OFFLOAD]:
        return {"zero_optimization.offload_optimizer": {"device": "cpu"}}
    text = context.command.deepspeed_json or "{}"
    kinds = ("offload_optimizer", "offload_param")
    stated = (name for name in kinds if deepspeed_json.value_at(text, "zero_optimization", name))
    return {f"zero_optimization.{name}": {"device": "none"} for name in stated}


def _read_workers(job: TrainerJob) -> int:
    count = job.settings.count(_WORKERS) if job.settings.value(_WORKERS) != "0" else 0
    return count if count and count in levers.LOADER_WORKERS.values else 0


def _write_attention(flags: Flags, context: LaunchContext) -> Changes:
    return {_ATTENTION: "flash_attention_2" if HAS_FLASH in context.command.features else "sdpa"}


def has_flash(job: TrainerJob) -> bool:
    """True if FlashAttention is installed, and the job's precision is one that it takes."""
    return "flash_attn" in job.line.answer.get("packages", ()) and job.precision != "fp32"


BINDINGS = (
    Binding(MP, read=lambda job: job.split[0]),
    Binding(CP, read=lambda job: job.split[1]),
    Binding(MBS, read=lambda job: job.mbs, write=_write_batch),
    Binding(GBS, read=lambda job: job.gbs),
    Binding(ZERO, read=lambda job: job.zero, write=_write_zero),
    Binding(RECOMPUTE, read=lambda j: "full" if j.recomputes else "none", write=_write_recompute),
    Binding(
        on.OVERLAP_GRAD_REDUCE,
        "zero_optimization.overlap_comm",
        read=lambda job: _stated_overlap(job) is True,
        stays=lambda x: x.dp == 1,
    ),
    Binding(on.COMPILE, read=lambda job: job.compiles, write=_write_compile),
    Binding(LIGER, "use_liger_kernel", read=_read_liger),
    Binding(
        on.RECOMPUTE_EVERY,
        read=_read_every,
        write=_write_every,
        stays=lambda x: x.recompute != "full",
    ),
    Binding(on.HSDP, write=_write_hsdp),
    Binding(
        on.SKIP_UNUSED_SEARCH,
        read=lambda job: job.settings.has(_UNUSED) and not job.settings.is_on(_UNUSED),
        write=lambda _, context: {_UNUSED: not context.layout[on.SKIP_UNUSED_SEARCH]},
        stays=lambda x: x.dp == 1,
    ),
    Binding(
        on.OFFLOAD,
        read=lambda job: _offloads_optimizer(job.deepspeed_json),
        write=_write_offload,
        stays=lambda x: x.zero == 0,
    ),
    Binding(levers.LOADER_WORKERS, _WORKERS, read=_read_workers),
    Binding(
        levers.PREFETCH,
        write=lambda _, context: {"dataloader_prefetch_factor": levers.PREFETCHED},
    ),
    Binding(levers.FAST_ATTENTION, write=_write_attention),
    Binding(levers.PADDING_FREE),  # the trainer carries these two as overrides
    Binding(levers.SORT_BY_LENGTH),
    Binding(levers.BF16, write=lambda _, context: {"bf16": True}),
)


def offered(job: TrainerJob) -> dict[Knob, Sequence[Value]]:
    """The switches that this installation has, and that go with the job's other settings."""
    env, answer, model = job.line.env, job.line.answer, job.model_at(None) or {}
    packages, options = answer.get("packages"), _checkpointing_options(job)
    is_ddp = not (job.deepspeed_json or job.named_stage is not None or job.fsdp_config)
    is_plain = bool(model) and not model.get("rough")  # a text model of a known family
    # These mix tokens only by plain attention, which their position ids keep apart.
    is_llama = (answer.get("config") or {}).get("model_type") in _LIKE_LLAMA
    attention = job.stated.value(_ATTENTION)
    is_slower = attention == "eager" or (attention in (None, "sdpa") and has_flash(job))
    is_new = int(str(answer.get("version", "0")).partition(".")[0]) >= 5
    pads = answer.get("pads") and job.dialect in (TRAINER, TRL, IN_CODE) and job.split == (1, 1)
    is_possible = {
        levers.LOADER_WORKERS: answer.get("is_indexed"),
        levers.PREFETCH: answer.get("is_indexed") and not job.stated.has("dataloader_prefetch*"),
        levers.SORT_BY_LENGTH: pads,
        levers.PADDING_FREE: pads and is_llama and is_new,
        levers.FAST_ATTENTION: is_llama and is_slower and job.dialect is TRL,
        levers.BF16: answer and job.precision == "fp32" and is_ddp,
        # People write `false` to avoid its races.
        on.OVERLAP_GRAD_REDUCE: job.deepspeed_json and _stated_overlap(job) is not False,
        on.COMPILE: (packages is None or "triton" in packages) and not job.is_quantized,
        LIGER: "liger_kernel" in (packages or ())
        and is_plain
        and job.takes_liger
        and job.dialect is not AXOLOTL,
        on.RECOMPUTE_EVERY: answer.get("recomputes_partly")
        and job.dialect in (TRAINER, TRL, IN_CODE)
        and not (job.fsdp_recomputes or job.forces_recompute)
        and options is not None
        and all(k == "every_n_layers" or _USUAL_OPTIONS.get(k) is v for k, v in options.items()),
        on.HSDP: env.get("FSDP_VERSION") == "2"
        and not accelerate.is_set(env, "ACCELERATE_USE_PARALLELISM_CONFIG"),
        # Only in such a model does every step use every parameter.
        on.SKIP_UNUSED_SEARCH: is_ddp
        and is_plain
        and model.get("experts", 1) == 1
        and not (job.stated.has(_UNUSED) or "text_config" in (answer.get("config") or ())),
    }
    values = {on.RECOMPUTE_EVERY: (0, 2, 3, 4), levers.LOADER_WORKERS: levers.WORKER_COUNTS}
    return {knob: values.get(knob, knob.values) for knob, is_so in is_possible.items() if is_so}
