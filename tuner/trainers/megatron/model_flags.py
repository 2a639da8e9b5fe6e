"""A spec's model as Megatron's flags."""

from tuner.errors import InputError
from tuner.spec.model import Model


def model_flags(model: Model, *, is_current: bool) -> dict[str, bool | int | str]:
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
