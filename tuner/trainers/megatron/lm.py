"""Megatron-LM, current or old."""

from collections.abc import Sequence

from tuner.errors import InputError
from tuner.knobs.layout import PP, SCATTER_GATHER, SEQUENCE_PARALLEL, ZERO
from tuner.logs.megatron import MegatronLog
from tuner.logs.readings import Reader
from tuner.space.rules import Rule, no_selective, switched_off
from tuner.spec.model import Model
from tuner.spec.schema import PLAIN_ATTENTION, Spec
from tuner.trainers.bindings import Binding, Settings, checked_layout, read_values, write_layout
from tuner.trainers.command import CommandLine
from tuner.trainers.context import LaunchContext, command_of, flags_of
from tuner.trainers.flags import Flags
from tuner.trainers.megatron import reading, rules
from tuner.trainers.megatron.bindings import BINDINGS
from tuner.trainers.users import MICRO_BATCHES, Arguments, Description, UsersTrainer

_CHECKPOINTS_AND_TRACKERS = (
    *("save", "save-*", "load", "load-tag", "pretrained-checkpoint", "finetune", "async-save"),
    *("use-checkpoint-*", "ckpt-step", "ckpt-convert-*", "non-persistent-*", "exit-on-missing-*"),
    *("universal-checkpoint", "load-main-params-from-ckpt", "kill-switch-*"),
    *("tensorboard-dir", "wandb-*", "mlflow-*", "comet-*", "codecarbon-dir", "profile"),
)
_NOT_IN_A_TRIAL = (
    *_CHECKPOINTS_AND_TRACKERS,
    *("exit-*", "rampup-batch-size", "step-batch-size-schedule"),
)
_NEED_ZERO = ("use-precision-aware-optimizer", "fp8-param-gather", "optimizer-cpu-offload")
_LONG_SEQUENCE = 8192  # tokens; from this length, cp is searched by default
_TRIAL_LOSS_SCALE = 4096  # from 2**32, fp16 skips about 18 steps before it applies one


def _is_current(spec: Spec) -> bool:
    """True unless the command runs an old Megatron-LM or Megatron-DeepSpeed."""
    return reading.OLD_CHECKOUT not in command_of(spec).features


class MegatronLM(UsersTrainer):
    """Megatron-LM's pretraining scripts, in a current or an old checkout."""

    kind = "megatron-lm"
    bindings = BINDINGS

    def recognises(self, line: CommandLine) -> bool:
        return reading.is_megatron(line)

    def describe(self, line: CommandLine, gpus: int) -> Description:
        flags, features = line.flags, reading.checkout_features(line)
        if not self._has_flash(flags, features):
            features.append(PLAIN_ATTENTION)
        settings = self._settings(Settings(flags, line.ranks or gpus, features=(*features,)), line)
        found = read_values(self._bindings_for(flags), settings)
        present, layout = found if "mbs" in found else None, checked_layout(found)
        gbs = found.get("gbs")
        if gbs is None and present:
            gbs = layout.mbs * max(1, settings.ranks // (layout.mp * layout.pp * layout.cp))
        zero_is_fixed = flags.has(*reading.FSDP, *_NEED_ZERO)
        is_long = (flags.count("seq-length") or 0) >= _LONG_SEQUENCE
        may_split_context = is_long and reading.OLD_CHECKOUT not in features and not zero_is_fixed
        may_split_context &= PLAIN_ATTENTION not in features  # cp needs Transformer Engine
        knobs = {
            "mbs": sorted({*MICRO_BATCHES[:5], layout.mbs}),
            "interleave": sorted({1, 2, 3, 4, 5, 6, layout.interleave}),
            "zero": [layout.zero] if zero_is_fixed else [0, 1],
            "recompute_layers": sorted({1, layout.recompute_layers}),
            "sequence_parallel": [False, True],
            "cp": sorted({layout.cp, *((1, 2, 4, 8) if may_split_context else ())}),
        }
        return Description(
            reading.model_of(flags),
            gbs,
            reading.precision_of(flags),
            present,
            knobs,
            settings.deepspeed_json,
            settings.features,
        )

    def rules(self, spec: Spec) -> Sequence[Rule]:
        flags, features = flags_of(spec), command_of(spec).features
        found = [*self._rules_of_checkout(spec), rules.EVEN_STAGES]
        if reading.HAS_SCATTER_GATHER not in features:
            found.append(switched_off(SCATTER_GATHER, "this Megatron has no scatter-gather"))
        if not _is_current(spec) or flags.has("no-overlap-p2p-communication"):
            found.append(rules.INTERLEAVE_FROM_3)
        if not flags.has(*reading.FSDP):
            most = int(f"{reading.LACKS}use-distributed-optimizer" not in features)
            why, fix = f"this command has no ZeRO above {most}", "Lower knobs.zero"
            found.append(Rule("no-fsdp", ZERO, lambda x, p: x.zero <= most, why, fix))
        if flags.has("use-torch-fsdp2"):
            found.append(switched_off(PP, "--use-torch-fsdp2 has no pipeline"))
        if spec.model and spec.model.experts > 1 and _is_current(spec):
            found.append(rules.EXPERTS_NEED_SEQUENCE_PARALLEL)
        return found

    def arguments(self, context: LaunchContext) -> Arguments:
        flags = context.flags.without("decrease-batch-size-if-needed")
        model = context.job.spec.model
        if model and not flags.has("num-layers"):
            flags = self._with_model(flags, model, context)
        flags = write_layout(self._bindings_for(flags), flags, context)
        if context.is_trial:
            flags = self._for_a_trial(flags, context)
        return Arguments(flags, self._environment(context))

    def reader(self, spec: Spec) -> Reader:
        return MegatronLog()

    def guarded(self, flags: Flags, program: str) -> Flags:
        return flags.without(*_CHECKPOINTS_AND_TRACKERS)

    def balances_routing(self, spec: Spec) -> bool:
        return _is_current(spec) and bool(spec.model and spec.model.experts > 1)

    def _bindings_for(self, flags: Flags) -> Sequence[Binding]:
        """The bindings for a command with these flags."""
        return self.bindings

    def _settings(self, settings: Settings, line: CommandLine) -> Settings:
        """The settings, with what the command's files add."""
        return settings

    def _has_flash(self, flags: Flags, features: Sequence[str]) -> bool:
        """True if attention runs in a flash or fused kernel."""
        is_plain = flags.value("attention-backend", "transformer-impl") in ("local", "unfused")
        return flags.has("use-flash-attn*") or not (is_plain or reading.OLD_CHECKOUT in features)

    def _rules_of_checkout(self, spec: Spec) -> list[Rule]:
        """The rules that all Megatrons share, and those for what this checkout lacks."""
        if spec.model is None:
            raise InputError(
                "the command does not give the model's shape. Add --num-layers and the rest, or "
                "name a preset before it: tune run gpt13b --gpus 32 -- python pretrain_gpt.py"
            )
        features, found = command_of(spec).features, list(rules.SHARED)
        if f"{reading.LACKS}sequence-parallel" in features:
            found.append(switched_off(SEQUENCE_PARALLEL, "this Megatron is too old for it"))
        if f"{reading.LACKS}recompute-granularity" in features:
            found.append(no_selective("this Megatron is too old for it"))
        return found

    def _with_model(self, flags: Flags, model: Model, context: LaunchContext) -> Flags:
        """Adds the flags that train the spec's model on a bare checkout. The user's flags stay."""
        is_current, precision = _is_current(context.job.spec), context.job.precision
        needed: dict[str, bool | int | str] = {
            **reading.model_flags(model, is_current=is_current),
            "lr": "1e-4",
            "train-iters": not flags.has("train-samples") and 1000,
            "eval-interval": 1000,
            "mock-data": is_current and not flags.has("*data-path", "data-args-path"),
            precision: precision != "fp32",
        }
        if not flags.has("tokenizer-type", "vocab-file"):
            needed |= {"tokenizer-type": "NullTokenizer", "vocab-size": model.vocab}
        return flags.setting((name, value) for name, value in needed.items() if not flags.has(name))

    def _for_a_trial(self, flags: Flags, context: LaunchContext) -> Flags:
        """The flags for a short run that logs every step, and neither saves nor evaluates."""
        if self.balances_routing(context.job.spec):
            flags = flags.setting([("moe-router-force-load-balancing", True)])
        if (flags.count("train-iters") or context.steps) < context.steps:
            flags = flags.setting([("train-iters", context.steps)])
        return flags.without(*_NOT_IN_A_TRIAL).setting(
            [
                ("exit-interval", context.steps),
                ("log-interval", 1),
                ("eval-iters", 0),
                ("eval-interval", 10**6),
                ("initial-loss-scale", context.job.precision == "fp16" and _TRIAL_LOSS_SCALE),
                ("no-one-logger", _is_current(context.job.spec)),
            ]
        )

    def _environment(self, context: LaunchContext) -> dict[str, str]:
        """Sets CUDA's hardware queues: Megatron wants one under mp, and refuses one under FSDP."""
        if context.flags.has(*reading.FSDP):
            return {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}  # CUDA's default
        is_needed = context.layout.mp * context.layout.cp > 1 or not _is_current(context.job.spec)
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if is_needed else {}
