"""What a Trainer's command trains: its flags over its file, and the trainer's answer over both."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tuner.adapters.bindings import release_of
from tuner.adapters.huggingface.dialects import (
    AXOLOTL,
    IMPLY_COMPILE,
    IN_CODE,
    LLAMA_FACTORY,
    SWIFT,
    TRAINER,
    Dialect,
)
from tuner.command import deepspeed_json
from tuner.command.config_files import read_config
from tuner.command.flags import Flags
from tuner.command.launchers import accelerate
from tuner.command.line import CommandLine
from tuner.command.sources import model_config, sources_of
from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, read_json, read_text
from tuner.spec.fields import Precision
from tuner.spec.models.hub import model_of_config

MBS, ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
# Features of a command, beside its dialect's name.
FSDP, FSDP_RECOMPUTES, NAMED_STAGE = "fsdp", "fsdp-recomputes", "named-stage"
COUNTS_TOKENS, KEEPS_SAVED_MBS = "counts-tokens", "keeps-saved-mbs"
MAY_RESHARD = "may-reshard"  # FSDP2, whose weights may stay gathered for the backward pass
NO_SYNC = "no-sync"  # FSDP reduces gradients only after a step's last micro-batch
NO_TF32 = "no-tf32"  # unless compile turns it on
OLD_OPTIONS = "old-options"  # checkpointing's options go by their older name
OVERLAP_RACES, COMPILED_OVERLAP_RACES = "overlap-races", "compiled-overlap-races"  # in DeepSpeed
DYNAMO = "ACCELERATE_DYNAMO_BACKEND"
ASKED_STEPS = 1  # the `max_steps` with which the trainer is asked
_DEFAULT_MBS = 8
_SWIFT_BATCH = 16  # that ms-swift accumulates up to, unless it is told the steps
LENGTHS = (
    *("block_size", "max_seq_length", "max_length", "model_max_length", "cutoff_len"),
    "sequence_len",
)
_ASKED = (MBS, ACCUMULATION, "max_length", "bf16", "fp16", "torch_compile", *IMPLY_COMPILE)
_SFT = "trl.trainer.sft_trainer"
# The modules whose trainers keep the model's own loss under Liger, or else leave its loss out.
_KEEP_THE_LOSS = {"transformers.trainer", _SFT, "swift.trainers.seq2seq_trainer"}
_KEEP_THE_LOSS |= {f"llamafactory.train.{stage}.trainer" for stage in ("pt", "sft")}
_NEXT_TOKEN = re.compile(r"transformers\.|axolotl\.core\.trainers\.(base|mixins)")  # as those do
_WIDENED = (None, "fp8", "mxfp4")
_SWIFT_FSDP2 = {"activation_checkpointing": True}  # in its own file of that name
SWIFT_STAGES = {f"zero{n}": n for n in range(4)} | {"zero2_offload": 2, "zero3_offload": 3}


@dataclass(frozen=True)
class TrainerJob:
    """One reading of a command whose script hands its settings to the Trainer."""

    line: CommandLine
    dialect: Dialect
    ranks: int

    @cached_property
    def config(self) -> dict[str, Any]:
        """The settings in the command's config file; none if it has no file."""
        name = self.dialect is not IN_CODE and self.dialect.config_file(self.line.flags)
        return read_config(self.line.located(name)) if name else {}

    @cached_property
    def stated(self) -> Flags:
        """The command's flags over its file, by the Trainer's names."""
        if self.dialect is IN_CODE:  # only the answer knows them, but for the steps that were asked
            is_stated = {
                "fsdp": self._asked.get("fsdp"),
                "max_steps": self._asked.get("max_steps") != ASKED_STEPS,
            }
            own = Flags.of({k: v for k, v in self._asked.items() if is_stated.get(k, True)})
            return Flags((*self.line.flags.only("max_steps").words, *own.words))
        flags = Flags(
            (*Flags.of(self.config).words, *self.dialect.overrides(self.line.flags).words)
        )
        renamed = {name: flags.value(own) for name, own in self.dialect.names.items()}
        return Flags((*flags.words, *Flags.of(renamed).words))

    @cached_property
    def settings(self) -> Flags:
        """The tool's defaults, then `stated`, then what the trainer answered."""
        asked = {name: self._asked.get(name) for name in _ASKED}
        if self.dialect in (SWIFT, AXOLOTL):  # these depend on the ranks and on the GPU
            asked |= dict.fromkeys((ACCUMULATION, "bf16", "fp16", "max_length"))
        defaults = Flags.of(self.dialect.defaults)
        return Flags((*defaults.words, *self.stated.words, *Flags.of(asked).words))

    @property
    def _asked(self) -> dict[str, Any]:
        return dict(self.line.answer.get("arguments", {}))

    @property
    def mbs(self) -> int:
        """The samples in a micro-batch."""
        return self.settings.count(MBS) or _DEFAULT_MBS

    @property
    def gbs(self) -> int:
        """The samples in a step."""
        return self.mbs * self.accumulation * self.ranks // math.prod(self.split)

    @property
    def max_steps(self) -> int:
        """The steps of the whole run; 0 where it is counted in epochs."""
        asked = self._asked.get("max_steps", ASKED_STEPS)  # any other was set by the script
        text = str(self.stated.value("max_steps") if asked == ASKED_STEPS else asked)
        return int(text) if text.isdecimal() else 0

    @property
    def accumulation(self) -> int:
        """The micro-batches in a step."""
        if stated := self.settings.count(ACCUMULATION):
            return stated
        if self.dialect is SWIFT:
            return math.ceil(_SWIFT_BATCH / self.mbs / self.ranks)
        each = self.settings.count("batch_size") if self.dialect is AXOLOTL else None
        return (each or 0) // self.mbs or 1

    @property
    def split(self) -> tuple[int, int]:
        """The ranks that share a sample: by tensor parallelism, and by splitting its sequence."""
        env = self.line.env if self._is_set("ACCELERATE_USE_PARALLELISM_CONFIG") else {}
        sizes = Flags.of({name.removeprefix("PARALLELISM_CONFIG_"): env[name] for name in env})
        tp, cp, sp = (sizes.count(f"{kind}_SIZE") or 1 for kind in ("TP", "CP", "SP"))
        if self.dialect in (SWIFT, AXOLOTL):
            tp *= self.settings.count("tensor_parallel_size", "deepspeed_autotp_size") or 1
            cp *= self.settings.count("context_parallel_size", "sequence_parallel_size") or 1
        autotp = deepspeed_json.value_at(
            self.deepspeed_json or "{}", "tensor_parallel", "autotp_size"
        )
        tp = max(tp, autotp if isinstance(autotp, int) else 1)
        if self.ranks % (tp * cp * sp):
            raise InputError(
                f"the command splits each sample over {tp * cp * sp} ranks, which does not divide "
                f"its {self.ranks}. Give its launcher the number of ranks, or change --gpus."
            )
        return tp, cp * sp

    @property
    def named_stage(self) -> int | None:
        """The ZeRO stage of one of ms-swift's own DeepSpeed configs, if the command names one."""
        name = self.stated.value("deepspeed") or ""
        return SWIFT_STAGES.get(name) if self.dialect is SWIFT else None

    @cached_property
    def deepspeed_json(self) -> str | None:
        """The DeepSpeed JSON that the command or accelerate gives the Trainer."""
        env, name = self.line.env, self.stated.value("deepspeed")
        if self.named_stage is not None:
            return None
        if not name and self._is_set("ACCELERATE_USE_DEEPSPEED"):
            name = env.get("ACCELERATE_DEEPSPEED_CONFIG_FILE") or accelerate.deepspeed_json_of(env)
        if not name or name == "null":
            return None
        return deepspeed_json.checked(self._json("deepspeed", name), name[:80])

    @cached_property
    def fsdp_config(self) -> dict[str, Any] | None:
        """FSDP's settings without their `fsdp_` prefix, from any source; None without FSDP."""
        mode, name = (self.stated.value(each) for each in ("fsdp", "fsdp_config"))
        config: dict[str, Any]
        if self._is_set("ACCELERATE_USE_FSDP"):
            config = {k.lower(): v for k, v in self.line.env.items() if k.startswith("FSDP_")}
        elif (mode or "").lower() in ("false", "[]") or (
            mode is None and not (name and self.dialect is AXOLOTL)
        ):
            return None
        else:
            config = {"mode": mode} | (self._json("fsdp_config", name) if name else {})
            config |= _SWIFT_FSDP2 if self._has_swifts_fsdp2 else {}
        return {key.removeprefix("fsdp_"): value for key, value in config.items()}

    @property
    def zero(self) -> int:
        """The ZeRO stage, or the one that FSDP amounts to."""
        if self.named_stage is not None or self.deepspeed_json:
            return self.named_stage or deepspeed_json.zero_stage(self.deepspeed_json or "{}")
        if self.fsdp_config is None:
            return 0
        names = ("mode", "sharding_strategy", "reshard_after_forward")
        words = " ".join(str(self.fsdp_config.get(name)) for name in names).lower()
        if "no_shard" in words:
            return 0
        return 2 if any(each in words for each in ("shard_grad_op", "zero2", "false")) else 3

    @property
    def fsdp_recomputes(self) -> bool:
        """True if FSDP's own activation checkpointing is on."""
        return Flags.of(self.fsdp_config or {}).is_on("activation_checkpointing")

    @property
    def recomputes(self) -> bool:
        """True if layers are recomputed, by the Trainer, by the model or by FSDP."""
        asked = self.line.answer.get("checkpoints")
        return self.fsdp_recomputes or bool(self._sets_recompute if asked is None else asked)

    @property
    def forces_recompute(self) -> bool:
        """True if the script's own code goes against what its settings say about recomputation."""
        is_stated = self.fsdp_recomputes or self._sets_recompute
        return self.recomputes != is_stated or self._has_swifts_fsdp2

    @property
    def _has_swifts_fsdp2(self) -> bool:
        return self.dialect is SWIFT and self.stated.value("fsdp") == "fsdp2"

    @property
    def compiles(self) -> bool:
        """True if any setting or variable has the model compiled."""
        settings, implying = self.settings, () if self.dialect is AXOLOTL else IMPLY_COMPILE
        is_implied = any(settings.value(name) not in (None, "null") for name in implying)
        is_on = settings.is_on("torch_compile") or settings.value("torch_compile") == "auto"
        return is_on or is_implied or self.line.env.get(DYNAMO, "NO").upper() != "NO"

    @property
    def has_tf32(self) -> bool:
        """True if the job's fp32 matmuls run in TF32 whether or not it compiles."""
        is_set = self.settings.is_on("tf32") or self.settings.value("tf32") == "auto"
        return is_set or bool(self.line.answer.get("tf32"))

    @property
    def syncs_each_batch(self) -> bool:
        """True if accelerate is told to reduce gradients after every micro-batch."""
        with suppress(InputError):
            name = "accelerator_config"
            config = json.dumps(self._json(name, self.stated.value(name) or "{}"))
            keys = ("gradient_accumulation_kwargs", "sync_each_batch")
            return bool(deepspeed_json.value_at(config, *keys))
        return False

    @property
    def _loss_modules(self) -> set[str]:
        """The modules that define the trainer's step and its loss; none if it was not asked."""
        return set(self.line.answer.get("loss_modules", ()))

    @property
    def takes_liger(self) -> bool:
        """True if Liger's kernels are known to leave the loss, and what trains, as they are.

        Its loss reads the output layer's weight, past any adapter. TRL's other trainers swap in a
        loss that lacks their options, and before 0.22 its SFT drops the data's masks.
        """
        is_old = _SFT in self._loss_modules and release_of(self.line, "trl") < (0, 22)
        is_kept = self._loss_modules <= _KEEP_THE_LOSS and self._asked.get("loss_type") != "dft"
        return bool(self.line.answer.get("stock_loss")) and is_kept and not is_old

    @property
    def chunks_loss(self) -> bool:
        """True if TRL's SFT, or one of axolotl's plugins, never holds all logits."""
        is_always = release_of(self.line, "trl") >= (1, 20)
        is_chunked = is_always or self._asked.get("loss_type") == "chunked_nll"
        plugins = ("liger_fused_linear_cross_entropy", "cut_cross_entropy")
        return (_SFT in self._loss_modules and is_chunked) or any(map(self.stated.is_on, plugins))

    @property
    def averages_each_micro_batch(self) -> bool:
        """True if the loss is a mean over each micro-batch's tokens, and not over the step's."""
        answer = self.line.answer
        if any(each.startswith(("trl.", "swift.")) for each in self._loss_modules - {_SFT}):
            return False  # these scale their losses themselves, whatever the model takes
        parts = {"vision_config", "audio_config"} & {*(answer.get("config") or ())}
        has_processor = self.dialect is LLAMA_FACTORY and bool(parts)  # it then opts out
        return has_processor or answer.get("weighs_tokens") is False

    @property
    def mbs_sets_rollouts(self) -> bool:
        """True if mbs also sets how many completions GRPO samples between two updates."""
        return self.stated.has("steps_per_generation")

    @property
    def has_own_loop(self) -> bool:
        """True if the script only shares the Trainer's flags, as the no_trainer examples do."""
        if self.dialect is not TRAINER or "loss_modules" in self.line.answer:
            return False
        with suppress(InputError):
            source = read_text(self.line.located(self.line.program), MAX_MIB, "script")
            return "accelerator.backward(" in source and "Trainer(" not in source
        return self.stated.has("with_tracking", "checkpointing_steps", "num_warmup_steps")

    @property
    def _sets_recompute(self) -> bool:
        if self.dialect is LLAMA_FACTORY:
            return not self.settings.is_on("disable_gradient_checkpointing")
        name = self.dialect.checkpointing_name(self.stated)
        if not self.stated.has(name) and self.line.answer.get("checkpoints") is not None:
            return bool(self._asked.get(name) or self._asked.get("activation_checkpointing"))
        return self.settings.is_on(name) or "offload" in (self.settings.value(name) or "")

    @property
    def precision(self) -> Precision:
        """The precision of the computation. Under fp8, what is not fp8 is bf16."""
        settings, mixed = self.settings, self.line.env.get("ACCELERATE_MIXED_PRECISION")
        dtype = settings.value("torch_dtype") if self.dialect is SWIFT else None
        if settings.is_on("fp16") or dtype == "float16":
            return "fp16"
        is_bf16 = settings.is_on("bf16") or settings.is_on("pure_bf16")
        if (is_bf16 or settings.value("bf16") == "auto") and dtype != "float32":
            return "bf16"
        return "fp16" if mixed == "fp16" else "bf16" if mixed in ("bf16", "fp8") else "fp32"

    @property
    def is_quantized(self) -> bool:
        """True if the frozen weights are held in 4 or 8 bits."""
        settings, names = self.settings, ("load_in_4bit", "load_in_8bit")
        stored = self._model_config.get("quantization_config") or {}
        # fp8 and mxfp4 are turned back into bf16 to train.
        has_bits = isinstance(stored, dict) and stored.get("quant_method") not in _WIDENED
        has_bits |= settings.has("quantization_bit", "quant_bits")
        return has_bits or any(map(settings.is_on, names)) or settings.value("adapter") == "qlora"

    @property
    def has_master(self) -> bool:
        """False if DDP trains weights that are loaded in half precision, with no fp32 copy."""
        dtype = self.settings.value("dtype", "torch_dtype") or ""
        is_half = "float16" in dtype or self.settings.is_on("pure_bf16")
        has_deepspeed = self.deepspeed_json or self.named_stage is not None
        return bool(has_deepspeed or self.fsdp_config or not is_half)

    @cached_property
    def model(self) -> dict[str, Any] | None:
        """The keys of a spec's `model`; None if the cost models do not cover it."""
        stated = self.stated.only(*LENGTHS)
        lengths = stated if stated.words else self.settings
        is_a_number = (lengths.value(*LENGTHS) or "").isdecimal()
        seq = lengths.count(*LENGTHS) if is_a_number else None
        return self.model_at(seq) if seq and not self.is_quantized else None

    def model_at(self, seq: int | None) -> dict[str, Any] | None:
        """The same at this length, or else at its config's; None if the config is not known."""
        answer, path = self.line.answer, self._model_path or Path("the model")
        count = answer["trainable"] + answer["frozen"] if answer.get("config") else None
        with suppress(InputError):
            return model_of_config(self._model_config, path, seq, count)
        return None

    @property
    def _model_name(self) -> str | None:
        return self.settings.value("config_name") or self.settings.value("model_name_or_path")

    @cached_property
    def _model_path(self) -> Path | None:
        name = self._model_name
        return model_config(self.line, name, self.settings) if name else None

    @cached_property
    def _model_config(self) -> dict[str, Any]:
        """The config of the model that the trainer built, or else its file; empty if neither."""
        config = self.line.answer.get("config")
        if not config and self._model_path and not self.settings.has("config_overrides"):
            with suppress(InputError):
                config = read_json(self._model_path, MAX_MIB, "config")
        return config or {}

    @property
    def unmodelled(self) -> list[str]:
        """The work that the cost models do not count. They know next-token training alone."""
        found = self.dialect.other_work(self.line, self.stated)
        own = {each for each in self._loss_modules - _KEEP_THE_LOSS if not _NEXT_TOKEN.match(each)}
        source = next(iter(sources_of(self.line).values()), "")
        if "__main__" in own or (not self._loss_modules and "def compute_loss(" in source):
            own = {self.line.program}
        found = found or [f"the loss of {each}" for each in sorted(own)]
        return found + ["quantized weights"] * self.is_quantized

    def _why_no_model(self) -> Iterator[str]:
        if self.model_at(None):
            # Only a flag that the script's own parser has is named.
            text = "".join(sources_of(self.line).values())
            own = [name for name in LENGTHS if re.search(rf"(?m)(^ +|--){name}[:\"']", text)]
            own = {SWIFT.name: ["max_length"], IN_CODE.name: []}.get(self.dialect.name, own)
            how = f"--{own[0]}" if own else "a spec that describes the model, or let trials decide"
            yield f"The cost models need the samples' length: state it with {how}"
        elif self._model_name and not (self._model_config or self._model_path):
            at = f" at {each}" if (each := self.settings.value("model_revision")) else ""
            yield f"The config.json of {self._model_name}{at} is not on this machine"

    @property
    def has_adapters(self) -> bool:
        """True if the settings freeze the model, and train LoRA or the like."""
        kind = self.settings.value("finetuning_type", "tuner_type", "train_type", "adapter")
        is_plain_script = self.dialect is TRAINER and self.settings.has("*lora*")
        return kind not in (None, "", "full") or self.settings.is_on("use_peft") or is_plain_script

    def notices(self) -> Iterator[str]:
        """What a user should know about this reading."""
        answer = self.line.answer
        for name in (MBS, ACCUMULATION) if answer.get("sets_batch") else ():
            if self.line.flags.value(name) not in (None, self.settings.value(name)):
                yield f"{self.line.program} sets {name} in its code, so that flag has no effect"
        if answer.get("frozen"):
            yield f"It trains {answer['trainable']:,} parameters; {answer['frozen']:,} are frozen"
        if self.config and self.dialect is TRAINER and not answer:
            yield "--config is read as TRL reads it: as defaults that the flags go over"
        if self.model is None and not self.unmodelled:
            yield from self._why_no_model()
        if self.forces_recompute:
            yield "The script or its tool sets checkpointing itself, so recompute is not searched"
        if self.mbs_sets_rollouts:
            yield "mbs is not searched, as steps_per_generation makes it set the rollouts too"
        if self.averages_each_micro_batch:
            yield "mbs changes the objective: this model's loss is a mean over each micro-batch"
        if self.stated.is_on("auto_find_batch_size") or answer.get("finds_batch"):
            yield (
                "auto_find_batch_size is on, so your job may train on a smaller global batch than "
                f"{self.gbs}. Trials turn it off: give the batch that you really train on"
            )
        if self.line.env.get("ACCELERATE_MIXED_PRECISION") == "fp8":
            yield "The cost models take accelerate's fp8 for bf16. Trials keep it"
        other = deepspeed_json.value_at(self.deepspeed_json or "{}", ACCUMULATION)
        other = other or self.line.env.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "auto")
        if str(other) not in ("auto", str(self.accumulation)):
            yield (
                f"DeepSpeed's {ACCUMULATION} is {other}, and the Trainer's is {self.accumulation}. "
                "The Trainer's gives the global batch"
            )

    def _is_set(self, variable: str) -> bool:
        return accelerate.is_set(self.line.env, variable)

    def _json(self, setting: str, value: str) -> dict[str, Any]:
        """The object that a setting gives: as JSON text, or as the name of a file."""
        if not value.lstrip().startswith("{"):
            return read_json(self.line.located(value))
        try:
            return dict(json.loads(value))
        except ValueError as error:
            raise InputError(f"{setting}: is neither a file nor JSON: {error}.") from None
