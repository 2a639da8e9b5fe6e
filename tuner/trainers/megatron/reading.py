"""What a Megatron command says, and what its checkout can do."""

from pathlib import Path
from typing import Any

from tuner.spec.fields import Precision
from tuner.spec.model import GPT2_VOCAB
from tuner.trainers.command import CommandLine
from tuner.trainers.flags import Flags

# Features of a checkout. One that cannot be read is taken to be current.
HAS_SCATTER_GATHER = "scatter-gather"
OLD_LAYOUT = "no-core"
LACKS = "lacks-"
_LATER_FLAGS = ("recompute-granularity", "sequence-parallel", "use-distributed-optimizer")
UNEVEN = (
    *("decoder-*-pipeline-num-layers", "account-for-*-in-pipeline-split"),
    *("pipeline-model-parallel-layout", "standalone-embedding-stage", "pp-partition-method"),
)
FSDP = ("use-megatron-fsdp", "use-custom-fsdp", "use-torch-fsdp2")


def is_megatron(line: CommandLine) -> bool:
    has_shape = line.flags.has("num-layers") and line.flags.has("num-attention-heads")
    is_named = Path(line.program).name.startswith("pretrain_gpt")
    return is_named or has_shape or line.flags.has("tensor-model-parallel-size")


def old_source(line: CommandLine, name: str) -> str:
    """A file from before Megatron-LM moved its trainer to megatron/training, or nothing."""
    for folder in ((line.directory / line.program).parent, line.directory):
        if (path := folder / "megatron" / name).is_file():
            return path.read_text(errors="replace")
    return ""


def checkout_features(line: CommandLine) -> list[str]:
    arguments = old_source(line, "arguments.py")
    if not arguments:
        return []
    found = [OLD_LAYOUT, *(LACKS + flag for flag in _LATER_FLAGS if f"--{flag}" not in arguments)]
    # Later checkouts still parse its flag, and ignore it.
    if "scatter_gather_tensors_in_pipeline" in old_source(line, "p2p_communication.py"):
        found.append(HAS_SCATTER_GATHER)
    return found


def model_of(flags: Flags) -> dict[str, Any]:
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
    if flags.has("bf16", "fp16"):
        return "bf16" if flags.has("bf16") else "fp16"
    return "fp32" if flags.has("num-layers") else None
