"""The model in a Megatron command, read and written, and what the checkout can do."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.adapters.bindings import release_of
from tuner.adapters.context import flags_of
from tuner.adapters.megatron import batch, stages
from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.errors import InputError
from tuner.spec.fields import Precision
from tuner.spec.models.model import COST_ONLY, GPT2_VOCAB, MOST_LAYERS, Model
from tuner.spec.schema import PLAIN_ATTENTION, Spec

# Features of a checkout. One that cannot be read is taken to be current.
HAS_SCATTER_GATHER = "scatter-gather"
OLD_CHECKOUT = "no-core"  # from before the trainer moved to megatron/training, or a fork of one
HAS_SCHEDULE = "batch-schedule"
TP_OVERLAP_IS_WRONG = "tp-overlap-is-wrong"  # in this Transformer Engine
LACKS = "lacks-"  # followed by a flag of the next two lines
_LATER_FLAGS = ("recompute-granularity", "sequence-parallel", "use-distributed-optimizer")
RESHARDABLE, PER_TOKEN = "dist-ckpt-optim-fully-reshardable", "calculate-per-token-loss"  # advised
_LAYERS = ("num-layers", "encoder-num-layers")  # Megatron takes either, and refuses both
FSDP = ("use-megatron-fsdp", "use-custom-fsdp", "use-torch-fsdp2")
# What the script may have resolved otherwise than its flags say, by Megatron's names.
_RESOLVED = (
    *("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "seq_length"),
    *("micro_batch_size", "swiglu", "bf16", "fp16", "untie_embeddings_and_output_weights"),
    *(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")),
    *("num_experts", "moe_router_topk", "moe_ffn_hidden_size", "use_distributed_optimizer"),
)
_TRAINING_CONFIG = "training/config/training_config.py"
_SYMBOLS = str.maketrans("GD+", "M**")  # a hybrid's other layers, as the nearest that we model


def is_megatron(line: CommandLine) -> bool:
    """True if the command's script name or flags are Megatron's."""
    has_layers = line.flags.has(*_LAYERS, *stages.PATTERN)
    has_shape = has_layers and line.flags.has("num-attention-heads")
    is_named = Path(line.program).name.startswith("pretrain_gpt")
    return is_named or has_shape or line.flags.has("tensor-model-parallel-size")


def is_current(spec: Spec) -> bool:
    """True unless the command runs an old Megatron-LM or Megatron-DeepSpeed."""
    return OLD_CHECKOUT not in spec.command.features


def megatron_flags(spec: Spec) -> Flags:
    """The command's flags; for a wrapper, those of Megatron-LM that its settings amount to."""
    return Flags(spec.command.resolved) if spec.command.resolved else flags_of(spec)


def old_source(line: CommandLine, name: str) -> str:
    """The text of `megatron/<name>` in the command's checkout, or "" if there is none.

    Only checkouts from before the trainer moved to megatron/training have these files.
    """
    for folder in (line.located(line.program).parent, line.located(".")):
        if (path := folder / "megatron" / name).is_file():
            return path.read_text(errors="replace")
    return ""


def features_of(line: CommandLine, *, is_fork: bool) -> tuple[str, ...]:
    """What the checkout has or lacks, by its source or its answer, and what the flags use."""
    flags, old, known = line.flags, old_source(line, "arguments.py"), known_flags(line)
    has_layouts = not is_fork and (not known or stages.LAYOUT.replace("-", "_") in known)
    has_layouts |= flags.has(stages.LAYOUT)
    is_hybrid, is_old = flags.has(*stages.PATTERN), is_fork or bool(old)
    is_uneven = has_layouts and flags.has(*stages.UNEVEN) and not is_hybrid
    is_plain = flags.value("attention-backend", "transformer-impl") in ("local", "unfused")
    # Later checkouts still parse the flag for scatter-gather, and ignore it.
    sends = old and old_source(line, "p2p_communication.py")
    features = {
        OLD_CHECKOUT: is_old,
        **{LACKS + flag: old and f"--{flag}" not in old for flag in _LATER_FLAGS},
        **{
            LACKS + flag: flag.replace("-", "_") not in known if known else is_fork
            for flag in (RESHARDABLE, PER_TOKEN)
        },
        HAS_SCATTER_GATHER: "scatter_gather_tensors_in_pipeline" in sends,
        stages.ANY_STAGES: is_uneven or flags.has(stages.PATTERN[0]),
        stages.ANY_PP: has_layouts and not (is_uneven or is_hybrid),
        HAS_SCHEDULE: not known or batch.SCHEDULE.replace("-", "_") in known,
        batch.EVALUATION: batch.EVALUATION.replace("-", "_") in known,
        TP_OVERLAP_IS_WRONG: (2,) <= release_of(line, "transformer_engine") < (2, 2),
        PLAIN_ATTENTION: (is_plain or is_old) and not flags.has("use-flash-attn*"),
    }
    return tuple(name for name, is_so in features.items() if is_so)


def known_flags(line: CommandLine) -> set[str]:
    """The names, with _, in Megatron's answer or else in its source; none if neither is here."""
    if names := line.answer.get("names"):
        return set(names)
    if not (
        source := old_source(line, "training/arguments.py") or old_source(line, "arguments.py")
    ):
        return set()
    # Later checkouts make most flags from their configs' fields.
    configs = ("core/transformer/transformer_config.py", "core/model_parallel_config.py")
    source += "".join(old_source(line, name) for name in (*configs, _TRAINING_CONFIG))
    return set(re.findall(r"\w+", source.replace("--", " ").replace("-", "_")))


def as_resolved(line: CommandLine) -> CommandLine:
    """The command with the flags added that say what Megatron answered, if it was asked."""
    if line.flags.has("yaml-cfg"):
        raise InputError("--yaml-cfg: Megatron then ignores the flags that tune sets. Give flags.")
    if "micro_batch_size" in line.flags.names:
        raise InputError(
            "this fork spells its flags with _, and would refuse those that tune writes. "
            "Use the template form, with its own flags."
        )
    answered = line.answer.get("arguments", {})
    found = [(name.replace("_", "-"), answered[name]) for name in _RESOLVED if answered.get(name)]
    added = Flags(()).setting(found).words
    return replace(line, command=(*line.command, *map(str, added)))


def layers_of(flags: Flags) -> int | None:
    """The number of layers. A hybrid's pattern goes over --num-layers."""
    return len(stages.hybrid_layers(flags)) or flags.count(*_LAYERS)


def model_of(flags: Flags, vocab: int | None = None) -> dict[str, Any]:
    """The keys of a spec's `model` that Megatron's flags give."""
    hidden, is_gated = flags.count("hidden-size"), flags.has("swiglu", "quick-geglu")
    groups = flags.count("num-query-groups") or 1
    model: dict[str, Any] = {
        "layers": layers_of(flags),
        "hidden": hidden,
        "heads": flags.count("num-attention-heads"),
        "ffn": flags.count("moe-ffn-hidden-size")
        or flags.count("ffn-hidden-size")
        or (is_gated and 8 * (hidden or 0) // 192 * 64)
        or None,
        "seq": flags.count("seq-length", "encoder-seq-length"),
    }
    if model["layers"] is None:  # the spec has the model, and its flags are added
        return {key: value for key, value in model.items() if value}
    is_grouped = flags.has("group-query-attention")
    model |= {
        "vocab": vocab or GPT2_VOCAB,
        "dropout": flags.value("hidden-dropout") or 0.1,
        "arch": "llama" if is_gated else "gpt",
        "kv_heads": groups if is_grouped else flags.count("num-key-value-heads"),
        "tied_embeddings": not flags.has("untie-embeddings-and-output-weights"),
        "experts": (flags.value("num-experts") or "1").split()[0],
        "top_k": flags.count("moe-router-topk", "topk") or (1 if flags.has("deepspeed") else None),
        "head_size": flags.count("kv-channels"),
    }
    model |= _newer_layers(flags, model["layers"])
    return {key: value for key, value in model.items() if value is not None}


def _newer_layers(flags: Flags, layers: int) -> dict[str, Any]:
    """The keys for latent attention, shared experts, dense layers, MTP and hybrids."""
    found: dict[str, Any] = {"mtp_layers": flags.count("mtp-num-layers") or None}
    if flags.has("multi-latent-attention"):
        found |= {  # with Megatron's defaults
            "q_rank": flags.count("q-lora-rank"),
            "kv_rank": flags.count("kv-lora-rank") or 32,
            "head_size": flags.count("qk-head-dim") or 128,
            "rope_head_size": flags.count("qk-pos-emb-head-dim") or 64,
            "value_head_size": flags.count("v-head-dim") or 128,
        }
    if flags.value("num-experts") not in (None, "1"):
        found["shared_ffn"] = flags.count("moe-shared-expert-intermediate-size")
        found["dense_layers"] = _dense_layers(flags, layers) or None
    if pattern := stages.hybrid_layers(flags):
        state = (flags.count("mamba-num-groups") or 8) * (flags.count("mamba-state-dim") or 128)
        found |= {"pattern": pattern.translate(_SYMBOLS), "mamba_state": state}
    if found.get("dense_layers") or pattern:
        found["dense_ffn"] = flags.count("ffn-hidden-size")
    return found


def _dense_layers(flags: Flags, layers: int) -> int:
    """The layers without experts, from a frequency or from a list such as `[0]*3+[1]*58`."""
    usual = "2" if flags.has("deepspeed") else "1"
    text = (flags.value("moe-layer-freq", "expert-interval") or usual).replace(" ", "")
    if re.fullmatch(r"[1-9]\d{0,4}", text):
        return layers - -(-layers // int(text))

    def repeated(match: re.Match[str]) -> str:
        return "[" + re.sub(r"\D", "", match[1]) * min(int(match[2] or 1), layers) + "]"

    innermost = r"(\[[01,]*\](?=\*)|\([][01,+]*\))(?:\*(\d{1,5}))?"
    while len(text) < 4 * MOST_LAYERS and (flat := re.sub(innermost, repeated, text)) != text:
        text = flat
    if not re.fullmatch(r"[][01,+]*", text) or text.count("0") + text.count("1") != layers:
        raise InputError(f"--moe-layer-freq must list a 0 or a 1 for each of the {layers} layers.")
    return text.count("0")


def notices(flags: Flags, vocab: int | None, features: Sequence[str]) -> Iterator[str]:
    """What a user should know about this reading of their flags."""
    if vocab is None and layers_of(flags):
        yield (
            "The vocabulary is not known, as the tokenizer's files are not on this machine. The "
            f"cost models take {GPT2_VOCAB:,} tokens, unless a spec sets model.vocab"
        )
    if flags.has("use-checkpoint-args"):
        yield "Trials drop --use-checkpoint-args, and train the model that the flags give"
    if flags.has(batch.SCHEDULE):
        both = (
            f". Megatron refuses --{batch.GLOBAL} beside it, so the export has the schedule alone"
        )
        yield "The batch schedule is tuned at its last batch" + both * flags.has(batch.GLOBAL)
    if flags.has("save"):
        yield "Trials do not save, so only `headroom` guards the memory that a save takes"
    if causes := list(_averaged_in_a_micro_batch(flags, features)):
        yield f"mbs changes the objective, as each micro-batch has its own {' and '.join(causes)}"


def _averaged_in_a_micro_batch(flags: Flags, features: Sequence[str]) -> Iterator[str]:
    if flags.has("sft", "eod-mask-loss") and not flags.has(PER_TOKEN):
        fix = "" if LACKS + PER_TOKEN in features else f" (--{PER_TOKEN} ends that)"
        yield f"mean over unmasked tokens{fix}"
    balancing = (flags.value("moe-router-load-balancing-type") or "aux_loss").split()
    has_weight = (flags.value("moe-aux-loss-coeff") or "0").strip("0.") != ""
    if flags.has("num-experts") and "aux_loss" in balancing and has_weight:
        yield "aux_loss"
    if flags.has("moe-expert-capacity-factor"):
        yield "expert capacity"


def precision_of(flags: Flags) -> Precision | None:
    """The precision that the flags train in; None if they give neither one nor a model."""
    if flags.has("bf16", "fp16"):
        return "bf16" if flags.has("bf16") else "fp16"
    return "fp32" if layers_of(flags) else None


def model_flags(model: Model, *, is_current: bool) -> dict[str, bool | int | str]:
    """Megatron's flags for a model. An old checkout can be given only a plain GPT."""
    is_plain = (model.arch, model.kv_heads, model.experts) == ("gpt", None, 1)
    is_newer = any(getattr(model, name) for name in COST_ONLY)
    if is_newer or model.arch not in ("gpt", "llama") or not (is_plain or is_current):
        raise InputError(
            f"the flags for this {model.arch} cannot be written for this Megatron. "
            "Give the model's own flags in the command."
        )
    flags: dict[str, bool | int | str] = {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.ffn_size,
        "num-attention-heads": model.heads,
        "kv-channels": model.head_size or False,
        "seq-length": model.seq,
        "max-position-embeddings": max(model.positions or 0, model.seq),
        "hidden-dropout": str(model.dropout),
        "attention-dropout": str(model.dropout),
        "untie-embeddings-and-output-weights": not model.is_tied,
    }
    if model.kv_heads:
        flags |= {"group-query-attention": True, "num-query-groups": model.kv_heads}
    if model.arch == "llama":
        flags |= {"swiglu": True, "normalization": "RMSNorm", "disable-bias-linear": True}
        flags |= {"position-embedding-type": "rope", "rotary-base": round(model.rope_theta)}
        flags |= {"add-qkv-bias": model.qkv_bias, "qk-layernorm": model.qk_norm}
    if model.experts > 1:
        flags |= {"num-experts": model.experts, "moe-router-topk": model.top_k}
        flags |= {"moe-token-dispatcher-type": "alltoall", "disable-bias-linear": True}
        flags |= {"moe-router-pre-softmax": model.top_k == 1}  # it refuses top 1 otherwise
    return flags
