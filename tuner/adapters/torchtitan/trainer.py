"""The torchtitan trainer: describes a command, and writes a layout into its flags."""

from collections.abc import Mapping, Sequence

from tuner.adapters.base import MICRO_BATCHES, Arguments, Description, Question, Rehearsing, Trainer
from tuner.adapters.bindings import checked_layout, read_values, write_layout
from tuner.adapters.context import LaunchContext
from tuner.adapters.torchtitan import reading
from tuner.adapters.torchtitan.bindings import BINDINGS, REPLICAS, local_batch, offered, toggled
from tuner.adapters.torchtitan.reading import COUNTS_TOKENS, size_of, split_at_recompute_word
from tuner.adapters.torchtitan.rules import RULES
from tuner.command.flags import Flags
from tuner.command.launch import File
from tuner.command.line import CommandLine
from tuner.knobs import layout as core
from tuner.knobs.knob import Knob
from tuner.knobs.switches import SCHEDULE
from tuner.logs.formats.torchtitan import TorchtitanLog
from tuner.logs.readings import Reader
from tuner.space.rules import Rule
from tuner.spec.job import Job
from tuner.spec.models.model import Model
from tuner.spec.schema import CHUNKS_LOSS, Spec

_UNREAD = (
    "The config function was not read, so there is no baseline, and its own expert parallelism "
    "stays in every layout, whatever ep that shows"
)


class Torchtitan(Trainer):
    """torchtitan: 0.2 with a TOML file, or a later release with a config function."""

    kind = "torchtitan"
    can_shorten = True
    bindings = BINDINGS

    def recognises(self, line: CommandLine) -> bool:
        is_named = "torchtitan" in line.program
        return is_named or line.flags.has("job.config_file", "parallelism.*", "training.*")

    def rehearsing(self, spec: Spec) -> Rehearsing:
        why = "torchtitan's stages send one another their shapes, which a fake group loses"
        return Rehearsing(refuses=lambda layout: why if layout.pp > 1 else None)

    def question(self, line: CommandLine) -> Question | None:
        if not line.flags.has("module", "config"):  # a TOML file says all
            return None
        flags = self.guarded(line.flags, line)
        return Question("trainers.torchtitan", "torchtitan", flags, packages=("triton",))

    def sketch(self, model: Model) -> Sequence[str] | None:
        sizes = {
            "training.max_context_length": model.seq,
            "training.num_tokens_per_microbatch_per_dp_rank": model.seq,
            "parallelism.expert_parallel_degree": model.experts,
        }
        flags = Flags(("--module", "any", "--config", reading.ANY_MODEL)).setting(sizes.items())
        return ("python", "-m", "torchtitan.train", *map(str, flags.words))

    def judges(self, spec: Spec) -> bool:
        return COUNTS_TOKENS in spec.command.features

    def describe(self, line: CommandLine, gpus: int) -> Description:
        settings = reading.settings_of(line, gpus)
        values, counts_tokens = read_values(BINDINGS, settings), COUNTS_TOKENS in settings.features
        if gpus == settings.ranks == 1:  # no layout has a rank to shard over
            values["zero"] = 0
        layout = checked_layout(values)
        seq, replicas = reading.seq_of(settings), size_of(settings, REPLICAS)
        is_stock = settings.flags.value("config") in reading.STOCK
        is_known = not counts_tokens or is_stock or "config" in line.answer
        notices = [] if is_known else [_UNREAD]
        if reading.has_budget(settings):
            notices.append("recompute=selective stands for your memory budget, which it keeps")
        asked = line.answer.get("model") and {"arch": "llama", "seq": seq, **line.answer["model"]}
        is_fp32 = settings.flags.value("training.mixed_precision_param") == "float32"
        return Description(
            model=asked or reading.model_of(settings, seq),
            gbs=layout.gbs,
            precision="fp32" if is_fp32 else "bf16",
            values=values,
            has_baseline=is_known,
            knobs={
                core.MBS: sorted({*MICRO_BATCHES[:5], layout.mbs}),
                core.INTERLEAVE: [1, 2],
                core.CP: [layout.cp],
                # A divisor of the user's ep divides the experts, whose number may be unknown.
                core.EP: [size for size in range(1, layout.ep + 1) if layout.ep % size == 0],
                core.ZERO: [0, 2, 3],
                core.RECOMPUTE_LAYERS: [1],
                core.SEQUENCE_PARALLEL: [layout.sequence_parallel],
                # What a config that was not read has on is not known.
                **(offered(settings, line.answer.get("packages")) if is_known else {}),
            },
            features=(*settings.features, *[CHUNKS_LOSS] * counts_tokens),
            run_samples=size_of(settings, "training.steps", 0) * layout.gbs,
            notices=notices,
            unmodelled=reading.unknown_in(settings, line),
            sizes={
                "replicas": replicas if replicas < layout.dp else 1,
                "seq": seq,
                "local_batch": size_of(settings, "training.local_batch_size", 8),
            },
        )

    def rules(self, spec: Spec) -> Sequence[Rule]:
        return RULES

    def arguments(self, context: LaunchContext) -> Arguments:
        flags, recompute_words = split_at_recompute_word(context.flags)
        flags = write_layout(self.bindings, flags, context)
        if COUNTS_TOKENS in context.command.features and not context.keeps(core.RECOMPUTE):
            recompute_words = (reading.RECOMPUTE_WORDS[0] + context.layout.recompute,)
        if context.is_trial:
            flags = _without_outputs(flags, COUNTS_TOKENS in context.command.features)
            flags = flags.setting([("training.steps", context.steps), ("metrics.log_freq", 1)])
            if self.balances_routing(context.job.spec):
                flags = flags.setting([("debug.moe_force_load_balance", True)])
        counts = context.short_counts
        probe = {"trainers.torchtitan_short": {"counts": counts, "mbs": context.layout.mbs}}
        return Arguments(Flags((*flags.words, *recompute_words)), probe=probe if counts else {})

    def needs_probe(self, spec: Spec) -> bool:
        # Later releases capture a whole step as one CUDA graph, whose length cannot change.
        return spec.trial.shorten and COUNTS_TOKENS not in spec.command.features

    def shortens(self, job: Job, layout: core.Layout) -> bool:
        if not (job.hardware.has_probe and self.needs_probe(job.spec)):
            return False
        # A line through two steps needs one bubble a step, of a size that they share with it.
        fills_once = local_batch(layout, job.spec) * layout.dp == layout.gbs
        is_linear = layout.interleave == 1 or layout[SCHEDULE] == "1f1b"
        return layout.pp == 1 or (fills_once and is_linear)

    def resuming(self, spec: Spec) -> Mapping[Knob, str]:
        why = (
            "the data loader's state does not reshard; leave it out with "
            "--checkpoint.exclude_from_loading dataloader, and lose the place in the data"
        )
        return {core.DP: why}

    def balances_routing(self, spec: Spec) -> bool:
        present = spec.command.present
        return bool((spec.model and spec.model.experts > 1) or (present and present.ep > 1))

    def reader(self, spec: Spec) -> Reader:
        return TorchtitanLog()

    def guarded(self, flags: Flags, line: CommandLine) -> Flags:
        # Its config may turn checkpoints on, so only an added flag is a guard.
        if "torchtitan" in line.program or flags.has("job.config_file", "parallelism.*", "module"):
            rest, recompute_words = split_at_recompute_word(flags)
            guarded = _without_outputs(rest, counts_tokens=flags.has("module", "config"))
            return Flags((*guarded.words, *recompute_words))
        return flags


def _without_outputs(flags: Flags, counts_tokens: bool) -> Flags:
    """Turns off checkpoints, trackers, profiling and validation, and dumps to a scratch folder."""
    profiler = "profiler" if counts_tokens else "profiling"
    validator = "validator" if counts_tokens else "validation"
    switches = (
        *("checkpoint.enable", "metrics.enable_tensorboard", "metrics.enable_wandb"),
        *(f"{profiler}.enable_profiling", f"{profiler}.enable_memory_snapshot"),
        f"{validator}.enable",
    )
    flags = flags.setting(pair for name in switches for pair in toggled(name, False).items())
    return flags.setting([("dump_folder" if counts_tokens else "job.dump_folder", File("output"))])
