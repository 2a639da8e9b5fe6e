"""The model in a Megatron command, read and written, and what the checkout can do."""

from pathlib import Path
from typing import Any

from tuner.errors import InputError
from tuner.spec.fields import Precision
from tuner.spec.model import GPT2_VOCAB, Model
from tuner.trainers.command import CommandLine
from tuner.trainers.flags import Flags

# Features of a checkout. One that cannot be read is taken to be current.
HAS_SCATTER_GATHER = "scatter-gather"
OLD_CHECKOUT = "no-core"  # from before the trainer moved to megatron/training, or a fork of one
LACKS = "lacks-"  # followed by one of the flags below
_LATER_FLAGS = ("recompute-granularity", "sequence-parallel", "use-distributed-optimizer")
# Flags that give pipeline stages unequal numbers of layers.
UNEVEN = (
    *("decoder-*-pipeline-num-layers", "account-for-*-in-pipeline-split"),
    *("pipeline-model-parallel-layout", "standalone-embedding-stage", "pp-partition-method"),
)
FSDP = ("use-megatron-fsdp", "use-custom-fsdp", "use-torch-fsdp2")


def is_megatron(line: CommandLine) -> bool:
    """True if the command's script name or flags are Megatron's."""
    has_shape = line.flags.has("num-layers") and line.flags.has("num-attention-heads")
    is_named = Path(line.program).name.startswith("pretrain_gpt")
    return is_named or has_shape or line.flags.has("tensor-model-parallel-size")


def old_source(line: CommandLine, name: str) -> str:
    """The text of `megatron/<name>` in the command's checkout, or "" if there is none.

    Only checkouts from before the trainer moved to megatron/training have these files.
    """
    for folder in ((line.directory / line.program).parent, line.directory):
        if (path := folder / "megatron" / name).is_file():
            return path.read_text(errors="replace")
    return ""


def checkout_features(line: CommandLine) -> list[str]:
    """The features of an old checkout, read from its source; none for a current one."""
    arguments = old_source(line, "arguments.py")
    if not arguments:
        return []
    found = [OLD_CHECKOUT, *(LACKS + flag for flag in _LATER_FLAGS if f"--{flag}" not in arguments)]
    # Later checkouts still parse its flag, and ignore it.
    if "scatter_gather_tensors_in_pipeline" in old_source(line, "p2p_communication.py"):
        found.append(HAS_SCATTER_GATHER)
    return found


def model_of(flags: Flags) -> dict[str, Any]:
    """The keys of a spec's `model` that Megatron's flags give."""
    hidden, is_gated = flags.count("hidden-size"), flags.has("swiglu")
    groups = flags.count("num-query-groups") or 1
    model: dict[str, Any] = {
        "layers": flags.count("num-layers"),
        "hidden": hidden,
        "heads": flags.count("num-attention-heads"),
        "ffn": flags.count("moe-ffn-hidden-size")
        or flags.count("ffn-hidden-size")
        or (is_gated and 8 * (hidden or 0) // 192 * 64)
        or None,
        "seq": flags.count("seq-length"),
    }
    if model["layers"] is None:  # the spec has the model, and its flags are added
        return {key: value for key, value in model.items() if value}
    is_grouped = flags.has("group-query-attention")
    model |= {
        "vocab": flags.count("vocab-size", "padded-vocab-size") or GPT2_VOCAB,
        "dropout": flags.value("hidden-dropout") or 0.1,
        "arch": "llama" if is_gated else "gpt",
        "kv_heads": groups if is_grouped else flags.count("num-key-value-heads"),
        "tied_embeddings": not flags.has("untie-embeddings-and-output-weights"),
        "experts": (flags.value("num-experts") or "1").split()[0],
        "top_k": flags.count("moe-router-topk", "topk") or (1 if flags.has("deepspeed") else None),
        "head_size": flags.count("kv-channels"),
    }
    return {key: value for key, value in model.items() if value is not None}


def precision_of(flags: Flags) -> Precision | None:
    """The precision that the flags train in; None if they give neither one nor a model."""
    if flags.has("bf16", "fp16"):
        return "bf16" if flags.has("bf16") else "fp16"
    return "fp32" if flags.has("num-layers") else None


def model_flags(model: Model, *, is_current: bool) -> dict[str, bool | int | str]:
    """Megatron's flags for a model. An old checkout can be given only a plain GPT."""
    is_plain = (model.arch, model.kv_heads, model.experts) == ("gpt", None, 1)
    if model.arch not in ("gpt", "llama") or not (is_plain or is_current):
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
