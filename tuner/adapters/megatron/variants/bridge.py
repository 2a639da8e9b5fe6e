"""Megatron-Bridge, whose recipes are Python functions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tuner.adapters.base import Arguments, Description, Question
from tuner.adapters.bindings import Changes, Settings
from tuner.adapters.context import LaunchContext
from tuner.adapters.megatron.reading import LACKS, PER_TOKEN, RESHARDABLE
from tuner.adapters.megatron.switches import PACKAGES
from tuner.adapters.megatron.variants.wrapper import KEPT, Wrapper, as_flags
from tuner.command.flags import Flags
from tuner.command.launch import Word
from tuner.command.line import CommandLine
from tuner.errors import InputError

# Megatron-LM's names for the fields of Bridge's model, where they differ.
_BRIDGE_NAMES = {
    "num_moe_experts": "num_experts",
    "gated_linear_unit": "swiglu",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "fp8": "fp8_format",
}
_BRIDGE_SHAPE = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels"),
    *("num_query_groups", "seq_length", "vocab_size", "num_experts", "swiglu", "*_lora_rank"),
    *("multi_latent_attention", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "mamba_*"),
)
_BRIDGE_SECTIONS = {
    "train": ("micro_batch_size", "global_batch_size"),
    "optimizer": ("use_distributed_optimizer", "overlap_param_gather_with_optimizer_step"),
    "ddp": (
        "use_distributed_optimizer",
        "overlap_grad_reduce",
        "overlap_param_gather",
        "num_distributed_optimizer_instances",
    ),
}
_BRIDGE_OFF = (
    *("checkpoint.save", "checkpoint.load", "checkpoint.non_persistent_ckpt_type"),
    *("logger.tensorboard_dir", "logger.wandb_project", "logger.save_config_filepath"),
    *("logger.mlflow_experiment", "logger.comet_project"),
)
_BRIDGE_SET = "bridge-sets:"  # a feature, followed by a field that the recipe has set


class Bridge(Wrapper):
    """A Megatron-Bridge recipe, with trailing `section.field=value` overrides."""

    kind = "megatron-bridge"
    _usual_flags = ("--grad-reduce-in-bf16",)
    _weights_only = "load with checkpoint.load_optim=false"

    def recognises(self, line: CommandLine) -> bool:
        return line.program.endswith("run_recipe.py") and line.flags.has("recipe", "model")

    def question(self, line: CommandLine) -> Question | None:
        env = {"WORLD_SIZE": str(line.ranks), "RANK": "0", "LOCAL_RANK": "0"}
        return Question("trainers.bridge", "megatron", line.flags, env, packages=PACKAGES)

    def describe(self, line: CommandLine, gpus: int) -> Description:
        found, recipe = super().describe(line, gpus), line.answer["recipe"]
        fields = (f"{section}.{name}" for section in recipe for name in recipe[section])
        wanted = (
            name for name in fields if name in _BRIDGE_OFF or name.startswith("comm_overlap.")
        )
        return replace(found, features=(*found.features, *(_BRIDGE_SET + name for name in wanted)))

    def guarded(self, flags: Flags, line: CommandLine) -> Flags:
        return _overridden(flags, dict.fromkeys((*_BRIDGE_OFF[:2], *_BRIDGE_OFF[3:5])))

    def arguments(self, context: LaunchContext) -> Arguments:
        found = super().arguments(context)
        # At start-up, the recipe's `comm_overlap` goes over the same fields of the other sections.
        overrides = dict(str(word).partition("=")[::2] for word in found.flags.words)
        both = {
            f"comm_overlap.{field}": value
            for name, value in overrides.items()
            if f"{_BRIDGE_SET}comm_overlap.{(field := name.partition('.')[2])}"
            in context.command.features
            if name.startswith(("model.", "ddp.", "optimizer.")) and value == "false"
        }
        return replace(found, flags=_overridden(found.flags, dict.fromkeys(both, False)))

    def _settings(self, line: CommandLine, ranks: int) -> Settings:
        found = super()._settings(line, ranks)  # it takes none of Megatron's flags
        return replace(found, features=(*found.features, LACKS + RESHARDABLE, LACKS + PER_TOKEN))

    def _megatron_flags(self, line: CommandLine) -> Flags:
        if "recipe" not in line.answer:
            raise InputError(
                "a Megatron-Bridge recipe keeps its batch and its model in Python, so it must be "
                "asked. Run this where the recipe can be imported, and without --no-ask."
            )
        recipe, precision = line.answer["recipe"], line.answer["precision"] or {}
        sections = ("checkpoint", "ddp", "optimizer", "model", "comm_overlap", "train")
        values = {
            _BRIDGE_NAMES.get(k, k): v for s in sections for k, v in recipe.get(s, {}).items()
        }
        model = recipe["model"]
        values |= {name: model.get(name) for name in _BRIDGE_SHAPE if name in model}
        values["recompute_modules"] = " ".join(model.get("recompute_modules", ())) or None
        if "pipeline_model_parallel_layout" in values:
            values["pipeline_model_parallel_layout"] = _layout_string(model)
        is_fp16 = "fp16" in precision if isinstance(precision, str) else precision.get("fp16")
        values |= {"fp16": bool(is_fp16), "bf16": not is_fp16}
        if model.get("moe_layer_freq") and not model.get("num_moe_experts"):
            del values["moe_layer_freq"]
        flags = as_flags((k, v if isinstance(v, int | None) else str(v)) for k, v in values.items())
        switches = {
            "group-query-attention": not model.get("multi_latent_attention"),
            "untie-embeddings-and-output-weights": not model.get(
                "share_embeddings_and_output_weights"
            ),
            "disable-bias-linear": not model.get("add_bias_linear"),
        }
        return flags.only(*KEPT, *_BRIDGE_SHAPE).setting(switches.items())

    def _with_changes(self, flags: Flags, changes: Changes) -> Flags:
        own_names = {theirs: own for own, theirs in _BRIDGE_NAMES.items()}
        values: dict[str, object] = {}
        for name, value in changes.items():
            sections = [section for section, names in _BRIDGE_SECTIONS.items() if name in names]
            off = "none" if name == "cuda_graph_impl" and value is None else value
            values |= {f"{s}.{own_names.get(name, name)}": off for s in sections or ["model"]}
        return _overridden(flags, values)

    def _for_a_trial(self, flags: Flags, context: LaunchContext) -> Flags:
        features = context.command.features
        values: dict[str, object] = {
            name: None for name in _BRIDGE_OFF if _BRIDGE_SET + name in features
        }
        values |= {"train.exit_interval": context.steps, "logger.log_interval": 1}
        if self.balances_routing(context.job.spec):
            values["model.moe_router_force_load_balancing"] = True
        return _overridden(flags, values)


def _layout_string(model: Mapping[str, Any]) -> str:
    """Bridge's pipeline layout, which may be a list of lists of names, as a layout string."""
    layout = model["pipeline_model_parallel_layout"]
    symbols = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
    if isinstance(layout, str):
        return layout
    return "|".join("".join(symbols.get(name, "?") for name in stage) for stage in layout)


def _overridden(flags: Flags, values: Mapping[str, object]) -> Flags:
    """The flags with trailing `section.field=value` words, which go over any earlier setting."""

    def spelled(value: object) -> str:
        text = "null" if value is None else str(value)
        return text.lower() if isinstance(value, bool) else f'"{text}"' if "|" in text else text

    kept: list[Word] = [word for word in flags.words if str(word).partition("=")[0] not in values]
    return Flags((*kept, *(f"{name}={spelled(value)}" for name, value in values.items())))
