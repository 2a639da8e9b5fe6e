"""A layout as torchtitan's flags."""

from collections.abc import Sequence

from tuner.logs.readings import Reader
from tuner.logs.torchtitan import TorchtitanLog
from tuner.space.rules import Rule
from tuner.spec.schema import Baseline, Spec
from tuner.trainers.command import CommandLine
from tuner.trainers.flags import Flags
from tuner.trainers.launch import File
from tuner.trainers.torchtitan.reading import (
    COUNTS_TOKENS,
    RECOMPUTE_WORDS,
    STOCK,
    Settings,
    batch_of,
    model_of,
    without_recompute_word,
)
from tuner.trainers.torchtitan.rules import RULES
from tuner.trainers.users import (
    MICRO_BATCHES,
    Arguments,
    Description,
    Run,
    UsersTrainer,
    command_of,
)
from tuner.trainers.warmup import COMPILES


class Torchtitan(UsersTrainer):
    kind = "torchtitan"

    def recognises(self, line: CommandLine) -> bool:
        is_named = "torchtitan" in line.program
        return is_named or line.flags.has("job.config_file", "parallelism.*", "training.*")

    def describe(self, line: CommandLine, gpus: int) -> Description:
        settings = Settings(line)
        mp, pp, cp, ep = (
            settings.size(f"parallelism.{kind}_parallel_degree")
            for kind in ("tensor", "pipeline", "context", "expert")
        )
        dp = max(1, (line.ranks or gpus) // (mp * pp * cp))
        replicas = settings.size("parallelism.data_parallel_replicate_degree")
        seq, mbs, gbs = batch_of(settings, line, dp, pp)
        resharding = settings.text("parallelism.fsdp_reshard_after_forward", "default")
        zero = 3 if resharding == "always" or (resharding == "default" and pp == 1) else 2
        schedule = settings.text("parallelism.pipeline_parallel_schedule", "1F1B").lower()
        recompute = settings.text("activation_checkpoint.mode", "selective")
        is_split = not line.flags.has("parallelism.no-enable-sequence-parallel")
        present = Baseline.model_validate(
            {
                "mp": mp,
                "pp": pp,
                "cp": cp,
                "ep": ep,
                "mbs": mbs,
                "sequence_parallel": is_split,
                "interleave": 1 if pp == 1 or schedule in ("1f1b", "gpipe") else 2,
                "zero": 0 if replicas >= dp > 1 else zero,
                "recompute": recompute if recompute in ("none", "full") else "selective",
            }
        )
        is_known = not settings.counts_tokens or line.flags.value("config") in STOCK
        is_fp32 = settings.text("training.mixed_precision_param") == "float32"
        return Description(
            model=model_of(settings, seq),
            gbs=gbs,
            precision="fp32" if is_fp32 else "bf16",
            present=present if is_known else None,
            knobs={
                "mbs": sorted({*MICRO_BATCHES[:5], mbs}),
                "interleave": [1, 2],
                "cp": [cp],
                "ep": [
                    size for size in range(1, ep + 1) if ep % size == 0
                ],  # so divide the experts
                "zero": [0, 2, 3],
                "recompute_layers": [1],
                "sequence_parallel": [is_split],
            },
            features=(COUNTS_TOKENS,) * settings.counts_tokens + (COMPILES,) * settings.compiles,
            sizes={
                "replicas": replicas if replicas < dp else 1,
                "seq": seq,
                "local_batch": settings.size("training.local_batch_size", 8),
            },
        )

    def rules(self, spec: Spec) -> Sequence[Rule]:
        return RULES

    def arguments(self, run: Run) -> Arguments:
        x = run.layout
        flags, _ = without_recompute_word(run.flags)
        replicas = run.command.sizes["replicas"] if x.zero and x.dp > 1 else x.dp
        resharding = "never" if x.zero == 2 else "always" if x.pp > 1 else "default"
        parallelism: dict[str, int | str] = {
            "data_parallel_replicate_degree": replicas,
            "data_parallel_shard_degree": x.dp // replicas,
            "fsdp_reshard_after_forward": resharding,
            "tensor_parallel_degree": x.mp,
            "pipeline_parallel_degree": x.pp,
            "context_parallel_degree": x.cp,
        }
        if x.ep > 1 or not run.keeps("ep"):
            parallelism["expert_parallel_degree"] = x.ep
        if not run.keeps("pp", "interleave"):
            parallelism["pipeline_parallel_schedule"] = (
                "1F1B" if x.interleave == 1 else "Interleaved1F1B"
            )
            parallelism["pipeline_parallel_layers_per_stage"] = "None"
        flags = flags.setting((f"parallelism.{name}", value) for name, value in parallelism.items())
        counts_tokens = COUNTS_TOKENS in run.command.features
        if run.is_trial:
            flags = _for_a_trial(flags, run.steps, counts_tokens)
            if self.balances_routing(run.job.spec):
                flags = flags.setting([("debug.moe_force_load_balance", True)])
        with_batch = _with_batch_in_tokens if counts_tokens else _with_batch_in_sequences
        return Arguments(with_batch(flags, run))

    def balances_routing(self, spec: Spec) -> bool:
        present = command_of(spec).present
        return bool((spec.model and spec.model.experts > 1) or (present and present.ep > 1))

    def reader(self, spec: Spec) -> Reader:
        return TorchtitanLog()

    def guarded(self, flags: Flags, program: str) -> Flags:
        # Its config may turn checkpoints on, so only an added flag is a guard.
        if "torchtitan" in program or flags.has("job.config_file", "parallelism.*"):
            rest, mode = without_recompute_word(flags)
            guarded = _without_outputs(rest, counts_tokens=flags.has("module", "config"))
            return Flags((*guarded.words, RECOMPUTE_WORDS[0] + mode)) if mode else guarded
        return flags


def _with_batch_in_sequences(flags: Flags, run: Run) -> Flags:
    x, own = run.layout, run.command.sizes["local_batch"]
    # A pipeline takes a rank's whole batch at once and cuts it up, unless the user has it less.
    is_own = run.keeps("mp", "pp", "mbs") and x.gbs % (x.dp * own) == 0
    if not run.keeps("recompute"):
        flags = flags.setting([("activation_checkpoint.mode", x.recompute)])
    return flags.setting(
        [
            ("training.global_batch_size", x.gbs),
            ("training.local_batch_size", own if is_own else x.gbs // x.dp if x.pp > 1 else x.mbs),
            ("parallelism.pipeline_parallel_microbatch_size", x.mbs),
        ]
    )


def _with_batch_in_tokens(flags: Flags, run: Run) -> Flags:
    x, seq = run.layout, run.command.sizes["seq"]
    flags = flags.setting(
        [
            ("training.num_tokens_per_train_step", x.gbs * seq),
            ("training.num_tokens_per_microbatch_per_dp_rank", x.mbs * seq),
            ("parallelism.num_pp_microbatches", x.micro_batches if x.pp > 1 else 1),
            *([("training.disable_cuda_graphs", True)] if x.pp > 1 else []),
        ]
    )
    return Flags((*flags.words, f"{RECOMPUTE_WORDS[0]}{x.recompute}"))


def _for_a_trial(flags: Flags, steps: int, counts_tokens: bool) -> Flags:
    flags = _without_outputs(flags, counts_tokens)
    return flags.setting([("training.steps", steps), ("metrics.log_freq", 1)])


def _without_outputs(flags: Flags, counts_tokens: bool) -> Flags:
    profiler, validator = (
        ("profiler", "validator") if counts_tokens else ("profiling", "validation")
    )
    switches = (
        *("checkpoint.enable", "metrics.enable_tensorboard", "metrics.enable_wandb"),
        *(
            f"{profiler}.enable_profiling",
            f"{profiler}.enable_memory_snapshot",
            f"{validator}.enable",
        ),
    )
    return flags.without(*switches).setting(
        [
            *((switch.replace(".", ".no_"), True) for switch in switches),
            ("dump_folder" if counts_tokens else "job.dump_folder", File("output")),
        ]
    )
