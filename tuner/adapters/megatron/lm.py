"""Megatron-LM, current or old."""

import re
from collections.abc import Mapping, Sequence

from tuner.adapters.asking import Question
from tuner.adapters.base import Rehearsing
from tuner.adapters.bindings import Binding, Settings, checked_layout, read_values, write_layout
from tuner.adapters.context import LaunchContext, command_of, flags_of
from tuner.adapters.megatron import batch, guards, optimisations, reading, rules, stages, switches
from tuner.adapters.megatron.bindings import BINDINGS
from tuner.adapters.megatron.shortening import HAS_SCHEDULE, shortened
from tuner.adapters.megatron.vocabulary import vocabulary_of
from tuner.adapters.users import MICRO_BATCHES, Arguments, Description, UsersTrainer
from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.errors import InputError
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import (
    EP,
    INTERLEAVE,
    MP,
    PP,
    SCATTER_GATHER,
    SEQUENCE_PARALLEL,
    ZERO,
    Layout,
)
from tuner.knobs.switches import DISPATCHER, EP_OVERLAP, ETP, RECOMPUTE_MODULES
from tuner.logs.formats.megatron import MegatronLog
from tuner.logs.readings import Reader
from tuner.space.rules import Rule, no_selective, switched_off
from tuner.spec.job import Job
from tuner.spec.models.model import MOST_LAYERS, Model
from tuner.spec.schema import PLAIN_ATTENTION, Spec

_NEED_ZERO = ("use-precision-aware-optimizer", "fp[48]-param-gather", "optimizer-cpu-offload")
_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_BLACKWELL = re.compile(r"\bG?B[123]00\b")
_LONG_SEQUENCE = 8192  # tokens; from this length, cp is searched by default


def _is_current(spec: Spec) -> bool:
    """True unless the command runs an old Megatron-LM or Megatron-DeepSpeed."""
    return reading.OLD_CHECKOUT not in command_of(spec).features


class MegatronLM(UsersTrainer):
    """Megatron-LM's pretraining scripts, in a current or an old checkout."""

    kind = "megatron-lm"
    bindings = BINDINGS

    def recognises(self, line: CommandLine) -> bool:
        return reading.is_megatron(line)

    def rehearsing(self, spec: Spec) -> Rehearsing:
        if self.kind != MegatronLM.kind:  # its variants have no --fake-process-group
            return super().rehearsing(spec)
        if not _is_current(spec):
            return Rehearsing("this Megatron is too old to have --fake-process-group")
        if flags_of(spec).has("fp16"):
            return Rehearsing(
                "Megatron's fake receives hold garbage, so in fp16 it would skip every step"
            )
        why = "Megatron's flex dispatcher refuses a fake group"
        return Rehearsing(
            refuses=lambda layout: why if layout[DISPATCHER] == "flex" else None,
            faked=guards.for_a_rehearsal,
            is_trusted=False,  # they need a GPU, and have not been checked on one
            every_rank_logs=False,
        )

    def caches(self, spec: Spec) -> Sequence[str]:
        return guards.caches(flags_of(spec), command_of(spec), is_current=_is_current(spec))

    def question(self, line: CommandLine) -> Question | None:
        env = {"WORLD_SIZE": str(line.ranks), "RANK": "0", "LOCAL_RANK": "0"}
        flags = guards.for_asking(line.flags)
        return Question("megatron", "megatron", flags, env, packages=switches.PACKAGES)

    def sketch(self, model: Model) -> Sequence[str] | None:
        dispatcher = ("--moe-token-dispatcher-type", "flex") * (model.experts > 1)
        return ("python", "pretrain_gpt.py", "--seq-length", str(model.seq), *dispatcher)

    def judges(self, spec: Spec) -> bool:
        return True

    def describe(self, line: CommandLine, gpus: int) -> Description:
        line = reading.as_resolved(line)
        flags, features, vocab = line.flags, reading.checkout_features(line), vocabulary_of(line)
        is_uneven = flags.has(*stages.UNEVEN) and not flags.has(*stages.PATTERN)
        has_layouts = flags.has(stages.LAYOUT) or self._has_layout_strings(line)
        if (is_uneven and has_layouts) or flags.has(stages.PATTERN[0]):
            features.append(stages.ANY_STAGES)
        elif has_layouts and not flags.has(*stages.PATTERN, "standalone-embedding-stage"):
            features.append(stages.ANY_PP)
        known = reading.known_flags(line)
        if batch.SCHEDULE.replace("-", "_") in known or not known:
            features.append(HAS_SCHEDULE)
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
            "interleave": sorted({1, 2, 3, 4, 5, 6, 8, layout.interleave}),
            "zero": [layout.zero] if zero_is_fixed else [0, 1],
            "recompute_layers": sorted({1, layout.recompute_layers}),
            "sequence_parallel": [False, True],
            "cp": sorted({layout.cp, *((1, 2, 4, 8) if may_split_context else ())}),
        }
        is_old = reading.OLD_CHECKOUT in features
        offered = {} if is_old else self._offered(line, reading.layers_of(flags) or MOST_LAYERS)
        if PLAIN_ATTENTION in features:  # its scores are what is worth recomputing
            offered.pop(RECOMPUTE_MODULES, None)
        end_chunks = layout.pp * layout.interleave - (reading.layers_of(flags) or 0)
        return Description(
            reading.model_of(flags, vocab),
            gbs,
            reading.precision_of(flags),
            present,
            knobs,
            settings.deepspeed_json,
            settings.features,
            sizes={"end_chunks": end_chunks} if is_uneven and end_chunks > 0 else {},
            run_samples=batch.run_samples(flags, gbs),
            switches=found,
            offered=offered,
            notices=list(reading.notices(flags, vocab)),
        )

    def rules(self, spec: Spec) -> Sequence[Rule]:
        flags, features = flags_of(spec), command_of(spec).features
        found = [*self._rules_of_checkout(spec), rules.even_stages(spec)]
        if reading.HAS_SCATTER_GATHER not in features:
            found.append(switched_off(SCATTER_GATHER, "this Megatron has no scatter-gather"))
        if not _is_current(spec) or flags.has("no-overlap-p2p-communication"):
            found.append(rules.INTERLEAVE_FROM_3)
        if not flags.has(*reading.FSDP):
            most = int(f"{reading.LACKS}use-distributed-optimizer" not in features)
            why, fix = f"this command has no ZeRO above {most}", "Lower knobs.zero"
            found.append(Rule("no-fsdp", ZERO, lambda x, p: x.zero <= most, why, fix))
        if _is_current(spec):
            found += rules.of_current_flags(spec)
        if spec.model and spec.model.experts > 1 and _is_current(spec):
            found.append(rules.EXPERTS_NEED_SEQUENCE_PARALLEL)
        return found

    def arguments(self, context: LaunchContext) -> Arguments:
        flags, model = context.flags, context.job.spec.model
        if model and not reading.layers_of(flags):
            flags = self._with_model(flags, model, context)
        flags = batch.with_one_batch(self._with_layout(flags, context), context)
        if context.is_trial:
            if self.balances_routing(context.job.spec):
                flags = flags.setting([("moe-router-force-load-balancing", True)])
            flags = guards.for_a_trial(flags, context, is_current=_is_current(context.job.spec))
        flags, counts = shortened(flags, context)
        return Arguments(flags, self._environment(flags, context), micro_batches=counts)

    def shortens(self, job: Job, layout: Layout) -> bool:
        return self.can_shorten

    def resuming(self, spec: Spec) -> Mapping[Knob, str]:
        flags, sizes = flags_of(spec), (MP, PP, EP, INTERLEAVE, ETP)
        if not _is_current(spec) or flags.value("ckpt-format") == "torch":
            why = "this checkpoint format has a file for each rank, and must be converted first"
            return dict.fromkeys((*sizes, ZERO), why)
        if flags.has("no-load-optim", "finetune", *reading.FSDP):
            return {}
        found = {ZERO: "the optimizer's state is saved in another form; load with --no-load-optim"}
        if flags.has("use-distributed-optimizer") and not flags.has("*optim-fully-reshardable"):
            why = (
                "the distributed optimizer's state loads only under the same sizes; save once with "
                "--dist-ckpt-optim-fully-reshardable first"
            )
            found |= dict.fromkeys(sizes, why)
        return found

    def engine(self, spec: Spec) -> str | None:
        is_half = _is_current(spec) and flags_of(spec).has("grad-reduce-in-bf16")
        return "megatron-core-bf16-gradients" if is_half else None

    def reader(self, spec: Spec) -> Reader:
        return MegatronLog()

    def guarded(self, flags: Flags, line: CommandLine) -> Flags:
        return guards.without_outputs(flags)

    def balances_routing(self, spec: Spec) -> bool:
        return _is_current(spec) and bool(spec.model and spec.model.experts > 1)

    def _with_layout(self, flags: Flags, context: LaunchContext) -> Flags:
        """The flags with the layout in them, and without what Megatron refuses in that layout."""
        if context.is_baseline:
            return flags
        flags = flags.without("decrease-batch-size-if-needed")
        flags = write_layout(self._bindings_for(flags), flags, context)
        return optimisations.without_invalid(flags, context.layout)

    def _offered(self, line: CommandLine, layers: int) -> dict[Knob, Sequence[Value]]:
        """The switches to search for this command, with their values."""
        return switches.offered(line, layers)

    def _has_layout_strings(self, line: CommandLine) -> bool:
        """True if the command takes --pipeline-model-parallel-layout."""
        return reading.has_layout_strings(line)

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
        features, found = command_of(spec).features, rules.shared(spec)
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

    def _environment(self, flags: Flags, context: LaunchContext) -> dict[str, str]:
        """Sets CUDA's hardware queues, but only where Megatron would refuse the user's number."""
        x, job, present = context.layout, context.job, context.command.present
        own = context.env.get(_QUEUES, job.hardware.shell.get(_QUEUES))
        if flags.has(*reading.FSDP):
            return {_QUEUES: "8"} if own == "1" else {}  # CUDA's default
        if own == "1" and x[EP_OVERLAP] is True and context.switches(EP_OVERLAP):
            return {_QUEUES: "32"}  # with one queue, nothing would overlap
        is_split = x.mp * x.cp > 1 and not flags.has(optimisations.EP_OVERLAP)
        is_theirs_split = present and present.mp * present.cp > 1
        # Blackwell needs none, and a user who splits with more queues has a Megatron that agrees.
        is_exempt = _BLACKWELL.search(job.hardware.name) or (
            own and is_theirs_split and not context.flags.has(optimisations.EP_OVERLAP)
        )
        is_needed = (is_split and not is_exempt) or not _is_current(job.spec)
        return {_QUEUES: "1"} if is_needed and not (own and context.is_baseline) else {}
