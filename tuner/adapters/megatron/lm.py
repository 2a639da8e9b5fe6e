"""Megatron-LM, current or old."""

import re
from collections.abc import Mapping, Sequence

from tuner.adapters.base import MICRO_BATCHES, Arguments, Description, Question, Rehearsing, Trainer
from tuner.adapters.bindings import Binding, Settings, checked_layout, read_values, write_layout
from tuner.adapters.context import LaunchContext
from tuner.adapters.megatron import batch, guards, optimisations, reading, rules, stages, switches
from tuner.adapters.megatron.bindings import BINDINGS
from tuner.adapters.megatron.known import unknown_in
from tuner.adapters.megatron.reading import is_current, megatron_flags
from tuner.adapters.megatron.shortening import shortened
from tuner.adapters.megatron.vocabulary import vocabulary_of
from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.knobs import layout as core
from tuner.knobs.knob import Knob, Value
from tuner.knobs.switches import (
    DISPATCHER,
    EP_OVERLAP,
    ETP,
    GROUPED_GEMM,
    OVERLAP_GRAD_REDUCE,
    RECOMPUTE_MODULES,
)
from tuner.logs.formats.megatron import MegatronLog
from tuner.logs.readings import Reader
from tuner.space.rules import Rule
from tuner.spec.models.model import Model
from tuner.spec.schema import PLAIN_ATTENTION, Spec

_NEED_ZERO = ("use-precision-aware-optimizer", "fp[48]-param-gather", "optimizer-cpu-offload")
_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_BLACKWELL = re.compile(r"\bG?B[123]00\b")
_LONG_SEQUENCE = 8192  # tokens; from this length, cp is searched by default


class MegatronLM(Trainer):
    """Megatron-LM's pretraining scripts, in a current or an old checkout."""

    kind = "megatron-lm"
    can_shorten = True
    bindings: Sequence[Binding] = BINDINGS
    _weights_only = "load with --no-load-optim"

    def recognises(self, line: CommandLine) -> bool:
        return reading.is_megatron(line)

    def rehearsing(self, spec: Spec) -> Rehearsing:
        if not is_current(spec):
            return Rehearsing("this Megatron is too old to have --fake-process-group")
        if megatron_flags(spec).has("fp16"):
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
        return guards.caches(spec)

    def question(self, line: CommandLine) -> Question | None:
        env = {"WORLD_SIZE": str(line.ranks), "RANK": "0", "LOCAL_RANK": "0"}
        flags = guards.for_asking(line.flags)
        return Question("trainers.megatron", "megatron", flags, env, packages=switches.PACKAGES)

    def sketch(self, model: Model) -> Sequence[str] | None:
        dispatcher = ("--moe-token-dispatcher-type", "flex") * (model.experts > 1)
        return ("python", "pretrain_gpt.py", "--seq-length", str(model.seq), *dispatcher)

    def judges(self, spec: Spec) -> bool:
        return True

    def describe(self, line: CommandLine, gpus: int) -> Description:
        line = reading.as_resolved(line)
        flags, vocab = line.flags, vocabulary_of(line)
        settings = self._settings(line, line.ranks or gpus)
        values = read_values(self._bindings_for(flags), settings)
        x, gbs = checked_layout(values), values.get("gbs")
        if gbs is None and "mbs" in values:
            gbs = x.mbs * max(1, settings.ranks // (x.mp * x.pp * x.cp))
        is_uneven = flags.has(*stages.UNEVEN) and not flags.has(*stages.PATTERN)
        end_chunks = x.pp * x.interleave - (reading.layers_of(flags) or 0)
        return Description(
            model=reading.model_of(flags, vocab),
            gbs=gbs,
            precision=reading.precision_of(flags),
            values=values,
            has_baseline="mbs" in values,
            knobs=_worth_trying(line, settings.features, x),
            deepspeed_json=settings.deepspeed_json,
            features=settings.features,
            sizes={"end_chunks": end_chunks} if is_uneven and end_chunks > 0 else {},
            run_samples=batch.run_samples(flags, gbs),
            notices=list(reading.notices(flags, vocab, settings.features)),
            unmodelled=unknown_in(flags),
        )

    def rules(self, spec: Spec) -> Sequence[Rule]:
        return [*rules.shared(spec), *rules.of_own_engine(spec)]

    def arguments(self, context: LaunchContext) -> Arguments:
        flags, model = context.flags, context.job.spec.model
        if model and not reading.layers_of(flags):
            flags = self._with_model(flags, model, context)
        flags = batch.with_one_batch(self._with_layout(flags, context), context)
        flags = batch.with_own_evaluation(flags, context)
        if context.is_trial:
            if self.balances_routing(context.job.spec):
                flags = flags.setting([("moe-router-force-load-balancing", True)])
            flags = guards.for_a_trial(flags, context)
        flags, counts = shortened(flags, context)
        return Arguments(flags, self._environment(flags, context), micro_batches=counts)

    def resuming(self, spec: Spec) -> Mapping[Knob, str]:
        flags, sizes = megatron_flags(spec), (core.MP, core.PP, core.EP, core.INTERLEAVE, ETP)
        form = flags.value("ckpt-format") or "torch_dist"
        why = "in this checkpoint format, grouped experts have other names"
        found = {} if form == "torch_dist" else {GROUPED_GEMM: why}
        if not is_current(spec) or form == "torch":
            why = "this checkpoint format has a file for each rank, and must be converted first"
            return dict.fromkeys((*sizes, core.ZERO), why) | found
        if flags.has("no-load-optim", "finetune", *reading.FSDP):
            return found
        found[core.ZERO] = f"the optimizer's state is saved in another form; {self._weights_only}"
        if flags.has("use-distributed-optimizer") and not flags.has("*optim-fully-reshardable"):
            # It is saved by offsets into buckets, with no names. Loading checks only their sizes.
            fix = f"save once with --{reading.RESHARDABLE} first"
            if reading.LACKS + reading.RESHARDABLE in spec.command.features:
                fix = self._weights_only
            why = f"the distributed optimizer's state loads only under the same sizes; {fix}"
            found |= dict.fromkeys(sizes, why)
            found[OVERLAP_GRAD_REDUCE] = f"it cuts the optimizer's state into other buckets; {fix}"
            found[GROUPED_GEMM] = (
                f"it may even seem to load, with the optimizer's state on the wrong weights; {fix}"
            )
        return found

    def engine(self, spec: Spec) -> str | None:
        is_half = is_current(spec) and megatron_flags(spec).has("grad-reduce-in-bf16")
        return "megatron-core-bf16-gradients" if is_half else None

    def reader(self, spec: Spec) -> Reader:
        return MegatronLog()

    def guarded(self, flags: Flags, line: CommandLine) -> Flags:
        return guards.without_outputs(flags)

    def balances_routing(self, spec: Spec) -> bool:
        return is_current(spec) and bool(spec.model and spec.model.experts > 1)

    def _with_layout(self, flags: Flags, context: LaunchContext) -> Flags:
        """The flags with the layout in them, and without what Megatron refuses in that layout."""
        if context.is_baseline:
            return flags
        flags = flags.without("decrease-batch-size-if-needed")
        flags = write_layout(self._bindings_for(flags), flags, context)
        return optimisations.without_invalid(flags, context.layout)

    def _bindings_for(self, flags: Flags) -> Sequence[Binding]:
        """The bindings for a command with these flags."""
        return self.bindings

    def _settings(self, line: CommandLine, ranks: int) -> Settings:
        """What the command, its checkout and its files say."""
        return Settings(line.flags, ranks, reading.features_of(line, is_fork=False))

    def _with_model(self, flags: Flags, model: Model, context: LaunchContext) -> Flags:
        """Adds the flags that train the spec's model on a bare checkout. The user's flags stay."""
        is_new, precision = is_current(context.job.spec), context.job.precision
        needed: dict[str, bool | int | str] = {
            **reading.model_flags(model, is_current=is_new),
            "lr": "1e-4",
            "train-iters": not flags.has("train-samples") and 1000,
            "eval-interval": 1000,
            "mock-data": is_new and not flags.has("*data-path", "data-args-path"),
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
        is_split = x.mp * x.cp > 1 and not flags.has(switches.EP_OVERLAP)
        is_theirs_split = present and present.mp * present.cp > 1
        # Blackwell needs none, and a user who splits with more queues has a Megatron that agrees.
        is_exempt = _BLACKWELL.search(job.hardware.name) or (
            own and is_theirs_split and not megatron_flags(job.spec).has(switches.EP_OVERLAP)
        )
        is_needed = (is_split and not is_exempt) or not is_current(job.spec)
        return {_QUEUES: "1"} if is_needed and not (own and context.is_baseline) else {}


def _worth_trying(
    line: CommandLine, features: Sequence[str], own: core.Layout
) -> dict[Knob, Sequence[Value]]:
    """The values to search of each knob, beside the user's `own`."""
    is_old, is_plain = reading.OLD_CHECKOUT in features, PLAIN_ATTENTION in features
    zero_is_fixed = line.flags.has(*reading.FSDP, *_NEED_ZERO)
    is_long = (line.flags.count("seq-length") or 0) >= _LONG_SEQUENCE
    may_split = is_long and not (is_old or zero_is_fixed or is_plain)  # cp needs Transformer Engine
    offered = {} if is_old else switches.offered(line)
    if is_plain:  # its scores are what is worth recomputing
        offered.pop(RECOMPUTE_MODULES, None)
    return offered | {
        core.MBS: sorted({*MICRO_BATCHES[:5], own.mbs}),
        core.INTERLEAVE: sorted({1, 2, 3, 4, 5, 6, 8, own.interleave}),
        core.ZERO: [own.zero] if zero_is_fixed else [0, 1],
        core.RECOMPUTE_LAYERS: sorted({1, own.recompute_layers}),
        core.SEQUENCE_PARALLEL: [False, True],
        core.CP: sorted({own.cp, *((1, 2, 4, 8) if may_split else ())}),
    }
