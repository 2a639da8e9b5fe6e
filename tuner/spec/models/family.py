"""How a family's config becomes the keys of a spec's `model`, and the parts that families share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tuner.spec.models.config import (
    COUNT,
    FLAG,
    INTEGERS,
    LENGTH,
    NAMES,
    NUMBER,
    Config,
    Kind,
    whole,
)
from tuner.spec.models.model import MOST_LAYERS

Keys: TypeAlias = dict[str, Any]
Rule: TypeAlias = Callable[[Config, Keys], Keys]

_NEEDED = ("layers", "hidden", "heads", "vocab")
_MAY_BE_NULL = ("kv_heads", "head_size", "q_rank")  # where a null does not mean the default
_KINDS: dict[str, Kind[Any]] = {  # of the keys that are not plain counts
    "layers": whole(most=MOST_LAYERS),
    "seq": LENGTH,
    **dict.fromkeys(("tied_embeddings", "qkv_bias", "qk_norm"), FLAG),
    **dict.fromkeys(("dropout", "rope_theta", "rotary_share", "norm_eps"), NUMBER),
}
_KIND_OF_TYPE: dict[type, Kind[Any]] = {bool: FLAG, int: COUNT, list: INTEGERS}
# Settings that change the parameters or the work, each with the value that changes nothing.
# Another value makes the model rough, unless its family reads that setting.
_PLAIN: dict[str, object] = {"mlp_bias": False, "add_cross_attention": False, "qkv_bias": True}
_PLAIN |= {"use_parallel_residual": True, "use_sliding_window": False, "num_channels": 3}
_PLAIN |= {"decoder_sparse_step": 1, "mlp_only_layers": []}


@dataclass(frozen=True)
class Family:
    """One `model_type`."""

    fixed: Keys  # what it has, unless its config says otherwise
    names: Mapping[str, str]  # our keys, in its config's names
    rules: Sequence[Rule] = ()  # each gives more keys, from the config and the keys so far
    defaults: Keys = field(default_factory=dict)  # of its config class, in its names
    nested: Keys = field(default_factory=dict)  # more of them, for when it is a `text_config`

    def read(self, config: Config) -> Keys:
        """The keys of a spec's `model`. `seq` is the longest that the config allows, if it says."""
        config = in_older_names(config).over(self.defaults)
        model = dict(self.fixed)
        for ours, theirs in self.names.items():
            if (value := config.get(theirs, _KINDS.get(ours, COUNT))) is not None:
                model[ours] = value
            is_needed = ours in _NEEDED or (self.defaults.get(theirs) and ours not in _MAY_BE_NULL)
            if is_needed and ours not in model:
                raise config.missing(theirs)
        if self.defaults and "head_size" not in model and model["hidden"] % model["heads"]:
            model["head_size"] = head_size(model)
        for rule in self.rules:
            more = rule(config, model)
            extra = model.get("extra_weights", 0) + more.get("extra_weights", 0)
            model = without_unset(model | more | {"extra_weights": extra or None})
        for name, plain in (_PLAIN | {"attention_bias": model["arch"] != "llama"}).items():
            kind = _KIND_OF_TYPE[type(plain)]
            if name not in config.asked and config.get(name, kind) not in (None, plain):
                model["rough"] = True
        return model


def without_unset(model: Keys) -> Keys:
    """Drops the keys that are None, so that they take their defaults."""
    return {key: value for key, value in model.items() if value is not None}


def in_older_names(config: Config) -> Config:
    """Adds the older names of the keys that transformers 5 moved."""
    rope = rope_parameters(config)
    labels = config.values.get("id2label")
    moved = {
        "rope_theta": rope.get("rope_theta"),
        "rotary_emb_base": rope.get("rope_theta"),
        "rotary_pct": rope.get("partial_rotary_factor"),
        "partial_rotary_factor": rope.get("partial_rotary_factor"),
        "num_labels": len(labels) if isinstance(labels, dict) else None,
        "num_experts": config.values.get("num_local_experts"),
    }
    return config.over(without_unset(moved))


def rope_parameters(config: Config) -> Mapping[str, Any]:
    """The settings of the rotary embedding; those of full attention where layers differ."""
    rope = config.values.get("rope_parameters")
    rope = rope.get("full_attention", rope) if isinstance(rope, dict) else None
    return rope if isinstance(rope, dict) else {}


def head_size(model: Keys) -> int:
    """The size of a head, rounded down as transformers does."""
    return int(model.get("head_size") or max(1, model["hidden"] // model["heads"]))


def windows(config: Config, model: Keys, full: int = 0, name: str = "sliding_window") -> Keys:
    """The keys for a window on the layers that `layer_types` names, or else on all but `full`."""
    if not (window := config.get(name, LENGTH)):
        return {}
    types = config.get("layer_types", NAMES)
    if types is not None and len(types) != model["layers"]:
        raise config.wrong("layer_types", f"one name for each of the {model['layers']} layers")
    return window_keys(model, window, full if types is None else types.count("full_attention"))


def window_keys(model: Keys, window: int, full: int) -> Keys:
    """The keys for a window on all layers but `full`."""
    count = model["layers"] - full
    return {"window": window, "window_layers": count if full else None} if count > 0 else {}


def mixture(model: Keys, dense_layers: int, dense_ffn: int, shared_ffn: int = 0) -> Keys:
    """The keys for a model of experts in which `dense_layers` have an MLP in their place."""
    if dense_layers >= model["layers"]:
        return {"ffn": dense_ffn, "experts": None, "top_k": None}
    keys: Keys = {"shared_ffn": shared_ffn or None}
    return keys | {"dense_layers": dense_layers, "dense_ffn": dense_ffn} if dense_layers else keys
