"""Megatron-LM, current or old."""

from collections.abc import Sequence

from tuner.errors import InputError
from tuner.logs.megatron import MegatronLog
from tuner.logs.readings import Reader
from tuner.space.rules import Rule, switched_off
from tuner.spec.model import Model
from tuner.spec.schema import PLAIN_ATTENTION, Baseline, Spec
from tuner.trainers.command import CommandLine
from tuner.trainers.flags import Flags
from tuner.trainers.megatron import reading, rules
from tuner.trainers.megatron.model_flags import model_flags
from tuner.trainers.users import (
    MICRO_BATCHES,
    Arguments,
    Description,
    Run,
    UsersTrainer,
    command_of,
    flags_of,
)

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
_RECOMPUTE_FLAGS = (
    *("recompute-granularity", "recompute-method", "recompute-num-layers", "recompute-activations"),
    *("checkpoint-activations", "checkpoint-num-layers", "activations-checkpoint-*"),
    *("distribute-*-activations", "partition-activations"),
)
_NEED_INTERLEAVE = (
    *("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"),
    *("microbatch-group-size-per-*", "overlap-p2p-communication-warmup-flush"),
    *("overlap-param-gather-with-optimizer-step", "overlap-moe-expert-parallel-comm"),
)
_NEED_ZERO = ("use-precision-aware-optimizer", "fp8-param-gather", "optimizer-cpu-offload")
_LONG_SEQUENCE = 8192  # from which cp is searched unasked
_TRIAL_LOSS_SCALE = 4096  # from 2**32, fp16 skips about 18 steps before it applies one


class MegatronLM(UsersTrainer):
    kind = "megatron-lm"
    _ep_flag = "expert-model-parallel-size"

    def recognises(self, line: CommandLine) -> bool:
        return reading.is_megatron(line)

    def describe(self, line: CommandLine, gpus: int) -> Description:
        flags, features = line.flags, reading.checkout_features(line)
        if not self._has_flash(flags, features):
            features.append(PLAIN_ATTENTION)
        found = reading.present_layout(flags, reading.SCATTER_GATHER in features)
        present = None if found is None else Baseline.model_validate(found)
        own = present or Baseline()
        gbs = flags.count("global-batch-size")
        if gbs is None and present:
            gbs = own.mbs * max(1, (line.ranks or gpus) // (own.mp * own.pp * own.cp))
        is_bound = flags.has(*reading.FSDP, *_NEED_ZERO)
        is_long = (flags.count("seq-length") or 0) >= _LONG_SEQUENCE
        may_split_context = is_long and reading.OLD_LAYOUT not in features and not is_bound
        may_split_context &= PLAIN_ATTENTION not in features  # it needs Transformer Engine's
        knobs = {
            "mbs": sorted({*MICRO_BATCHES[:5], own.mbs}),
            "interleave": sorted({1, 2, 3, 4, 5, 6, own.interleave}),
            "zero": [own.zero] if is_bound else [0, 1],
            "recompute_layers": sorted({1, own.recompute_layers}),
            "sequence_parallel": [False, True],
            "cp": sorted({own.cp, *((1, 2, 4, 8) if may_split_context else ())}),
        }
        return Description(
            reading.model_of(flags),
            gbs,
            reading.precision_of(flags),
            present,
            knobs,
            None,
            (*features,),
        )

    def rules(self, spec: Spec) -> Sequence[Rule]:
        flags, features = flags_of(spec), command_of(spec).features
        found = [*self._rules_of_checkout(spec), rules.EVEN_STAGES]
        if reading.SCATTER_GATHER not in features:
            found.append(switched_off("scatter_gather", "this Megatron has no scatter-gather"))
        if reading.OLD_LAYOUT in features or not self._overlaps_transfers(flags):
            found.append(rules.INTERLEAVE_FROM_3)
        if not flags.has(*reading.FSDP):
            most = int(f"{reading.LACKS}use-distributed-optimizer" not in features)
            why = f"this command has no ZeRO above {most}"
            found.append(
                Rule("no-fsdp", "zero", lambda x, p: x.zero <= most, why, "Lower knobs.zero")
            )
        if flags.has("use-torch-fsdp2"):
            found.append(switched_off("pp", "--use-torch-fsdp2 has no pipeline"))
        if spec.model and spec.model.experts > 1 and reading.OLD_LAYOUT not in features:
            found.append(rules.EXPERTS_NEED_SEQUENCE_PARALLEL)
        return found

    def arguments(self, run: Run) -> Arguments:
        flags = self._with_zero(self._with_recomputation(self._with_sizes(run), run), run)
        return Arguments(self._for_purpose(flags, run), self._environment(run))

    def reader(self, spec: Spec) -> Reader:
        return MegatronLog()

    def guarded(self, flags: Flags, program: str) -> Flags:
        return flags.without(*_CHECKPOINTS_AND_TRACKERS)

    def balances_routing(self, spec: Spec) -> bool:
        is_current = reading.OLD_LAYOUT not in command_of(spec).features
        return is_current and bool(spec.model and spec.model.experts > 1)

    def _has_flash(self, flags: Flags, features: Sequence[str]) -> bool:
        is_plain = flags.value("attention-backend", "transformer-impl") in ("local", "unfused")
        return flags.has("use-flash-attn*") or not (is_plain or reading.OLD_LAYOUT in features)

    def _overlaps_transfers(self, flags: Flags) -> bool:
        return not flags.has("no-overlap-p2p-communication")

    def _rules_of_checkout(self, spec: Spec) -> list[Rule]:
        if spec.model is None:
            raise InputError(
                "the command does not give the model's shape. Add --num-layers and the rest, or "
                "name a preset before it: tune run gpt13b --gpus 32 -- python pretrain_gpt.py"
            )
        features, found = command_of(spec).features, list(rules.SHARED)
        if f"{reading.LACKS}sequence-parallel" in features:
            found.append(switched_off("sequence_parallel", "this Megatron is too old for it"))
        if f"{reading.LACKS}recompute-granularity" in features:
            why, fix = "this Megatron is too old for it", "Allow knobs.recompute none or full"
            found.append(
                Rule("no-selective", "recompute", lambda x, p: x.recompute != "selective", why, fix)
            )
        return found

    def _with_sizes(self, run: Run) -> Flags:
        x, flags, spec = run.layout, run.flags, run.job.spec
        if spec.model and not flags.has("num-layers"):
            flags = self._with_model(flags, spec.model, run)
        if not run.keeps("pp", "interleave"):
            span = x.interleave > 1 and spec.layers // (x.pp * x.interleave)
            flags = flags.without(*reading.UNEVEN, *_NEED_INTERLEAVE)
            flags = flags.setting([("num-layers-per-virtual-pipeline-stage", span)])
        is_split = x.effective().sequence_parallel
        if not is_split:
            flags = flags.without("tp-comm-overlap")
        if x.pp == 1:
            flags = flags.without("defer-embedding-wgrad-compute")
        if reading.SCATTER_GATHER in run.command.features and not x.is_moot("scatter_gather"):
            flags = flags.setting([("no-scatter-gather-tensors-in-pipeline", not x.scatter_gather)])
        if not run.keeps("cp") and (x.cp > 1 or flags.has("context-parallel-size")):
            flags = flags.setting([("context-parallel-size", x.cp)])
        if x.ep > 1 or flags.has(self._ep_flag):
            flags = flags.setting([(self._ep_flag, x.ep)])
        if x.ep == 1:
            flags = flags.without("overlap-moe-expert-parallel-comm")
        return flags.without("decrease-batch-size-if-needed").setting(
            [
                ("tensor-model-parallel-size", x.mp),
                ("pipeline-model-parallel-size", x.pp),
                ("sequence-parallel", is_split),
                ("micro-batch-size", x.mbs),
                ("global-batch-size", x.gbs),
            ]
        )

    def _with_model(self, flags: Flags, model: Model, run: Run) -> Flags:
        """A preset on a bare checkout. What the user's flags already say stays."""
        is_current = reading.OLD_LAYOUT not in run.command.features
        precision = run.job.precision
        needed: dict[str, bool | int | str] = {
            **model_flags(model, is_current=is_current),
            "lr": "1e-4",
            "train-iters": not flags.has("train-samples") and 1000,
            "eval-interval": 1000,
            "mock-data": is_current and not flags.has("*data-path", "data-args-path"),
            precision: precision != "fp32",
        }
        if not flags.has("tokenizer-type", "vocab-file"):
            needed |= {"tokenizer-type": "NullTokenizer", "vocab-size": model.vocab}
        return flags.setting((name, value) for name, value in needed.items() if not flags.has(name))

    def _with_recomputation(self, flags: Flags, run: Run) -> Flags:
        x = run.layout.effective()
        knobs = ("recompute", "recompute_layers", "partition_activations")
        if run.keeps(*knobs, "mp", "pp", "interleave", "zero"):
            return flags
        flags = flags.without(*_RECOMPUTE_FLAGS)
        if x.recompute == "selective":
            return flags.setting([("recompute-granularity", "selective")])
        flags = flags.without("recompute-modules")
        return self._with_full_recomputation(flags, run) if x.recompute == "full" else flags

    def _with_full_recomputation(self, flags: Flags, run: Run) -> Flags:
        x = run.layout.effective()
        if f"{reading.LACKS}recompute-granularity" in run.command.features:
            names = "checkpoint-num-layers", "distribute-checkpointed-activations"
            flags = flags.setting([("checkpoint-activations", True)])
        else:
            names = "recompute-num-layers", "distribute-saved-activations"
            flags = flags.setting(
                [("recompute-granularity", "full"), ("recompute-method", "uniform")]
            )
        return flags.setting(zip(names, (x.recompute_layers, x.partition_activations), strict=True))

    def _with_zero(self, flags: Flags, run: Run) -> Flags:
        if flags.has(*reading.FSDP):
            return flags
        if run.layout.zero == 0:
            flags = flags.without("overlap-param-gather*", "num-distributed-optimizer-instances")
        return flags.setting([("use-distributed-optimizer", run.layout.zero == 1)])

    def _for_purpose(self, flags: Flags, run: Run) -> Flags:
        if not run.is_trial:
            return flags
        is_current = reading.OLD_LAYOUT not in run.command.features
        if self.balances_routing(run.job.spec):
            flags = flags.setting([("moe-router-force-load-balancing", True)])
        if (flags.count("train-iters") or run.steps) < run.steps:
            flags = flags.setting([("train-iters", run.steps)])
        return flags.without(*_NOT_IN_A_TRIAL).setting(
            [
                ("exit-interval", run.steps),
                ("log-interval", 1),
                ("eval-iters", 0),
                ("eval-interval", 10**6),
                ("initial-loss-scale", run.job.precision == "fp16" and _TRIAL_LOSS_SCALE),
                ("no-one-logger", is_current),
            ]
        )

    def _environment(self, run: Run) -> dict[str, str]:
        """Megatron wants one hardware queue under mp, and refuses just that under FSDP."""
        if run.flags.has(*reading.FSDP):
            return {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}  # CUDA's default
        is_needed = run.layout.mp * run.layout.cp > 1 or reading.OLD_LAYOUT in run.command.features
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if is_needed else {}
