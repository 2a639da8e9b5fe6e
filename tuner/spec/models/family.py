"""How a family's config becomes the keys of a spec's `model`, and the parts that families share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tuner.spec.models.config import Config
from tuner.spec.models.model import MOST_LAYERS

Keys: TypeAlias = dict[str, Any]
Rule: TypeAlias = Callable[[Config, Keys], Keys]

_NEEDED = ("layers", "hidden", "heads", "vocab")
_MAY_BE_NULL = ("kv_heads", "head_size", "q_rank")  # where a null does not mean the default
_READERS: dict[str, Callable[[Config, str], Any]] = {
    "layers": lambda config, name: config.count(name, most=MOST_LAYERS),
    "seq": Config.length,
    **dict.fromkeys(("tied_embeddings", "qkv_bias", "qk_norm"), Config.flag),
    **dict.fromkeys(("dropout", "rope_theta", "rotary_share", "norm_eps"), Config.number),
}
# Settings that change the parameters or the work, each with the value that changes nothing.
_PLAIN: dict[str, object] = {"mlp_bias": False, "add_cross_attention": False, "qkv_bias": True}
_PLAIN |= {"use_parallel_residual": True, "use_sliding_window": False, "num_channels": 3}
_PLAIN |= {"decoder_sparse_step": 1, "mlp_only_layers": []}


@dataclass(frozen=True)
class Family:
    """One `model_type`."""

    fixed: Keys  # what it has, unless its config says otherwise
    names: Mapping[str, str]  # our keys, in its config's names
    rules: Sequence[Rule] = ()  # each gives more keys, from the config and the keys so far
    handles: Sequence[str] = ()  # the settings in `_PLAIN` that it reads, and `attention_bias`
    defaults: Keys = field(default_factory=dict)  # of its config class, in its names
    nested: Keys = field(default_factory=dict)  # more of them, for when it is a `text_config`

    def read(self, config: Config) -> Keys:
        """The keys of a spec's `model`. `seq` is the longest that the config allows, if it says."""
        config = in_older_names(config).over(self.defaults)
        model = dict(self.fixed)
        for ours, theirs in self.names.items():
            if (value := _READERS.get(ours, Config.count)(config, theirs)) is not None:
                model[ours] = value
            elif self.defaults.get(theirs) and ours not in _MAY_BE_NULL:
                raise config.missing(theirs)
        for ours in (each for each in _NEEDED if each not in model):
            raise config.missing(self.names[ours])
        if self.defaults and "head_size" not in model and model["hidden"] % model["heads"]:
            model["head_size"] = head_size(model)
        for rule in self.rules:
            more = rule(config, model)
            extra = model.get("extra_weights", 0) + more.get("extra_weights", 0)
            model = without_unset(model | more | {"extra_weights": extra or None})
        for name, plain in (_PLAIN | {"attention_bias": model["arch"] != "llama"}).items():
            if name not in self.handles and _differs(config, name, plain):
                model["rough"] = True
        return model


def _differs(config: Config, name: str, plain: object) -> bool:
    if isinstance(plain, list):
        return bool(config.listed(name, int))
    value = config.flag(name) if isinstance(plain, bool) else config.count(name)
    return value not in (None, plain)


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


def windows(config: Config, model: Keys, window: int | None, usual_layers: int) -> Keys:
    """The keys for a window on the layers that `layer_types` names, or else on `usual_layers`."""
    if not window:
        return {}
    types = config.listed("layer_types", str)
    if types is not None and len(types) != model["layers"]:
        raise config.wrong("layer_types", f"one name for each of the {model['layers']} layers")
    count = usual_layers if types is None else len(types) - types.count("full_attention")
    some = count if count < model["layers"] else None
    return {"window": window, "window_layers": some} if count > 0 else {}


def mixture(model: Keys, dense_layers: int, dense_ffn: int, shared_ffn: int = 0) -> Keys:
    """The keys for a model of experts in which `dense_layers` have an MLP in their place."""
    if dense_layers >= model["layers"]:
        return {"ffn": dense_ffn, "experts": None, "top_k": None}
    keys: Keys = {"shared_ffn": shared_ffn or None}
    return keys | {"dense_layers": dense_layers, "dense_ffn": dense_ffn} if dense_layers else keys
