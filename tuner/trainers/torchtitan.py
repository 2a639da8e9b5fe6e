"""torchtitan: 0.2, which reads a TOML file, and later ones, whose configs are Python functions."""

import tomllib
from collections.abc import Sequence
from typing import Any

from tuner.errors import InputError
from tuner.logs.readings import Reader
from tuner.logs.torchtitan import TorchtitanLog
from tuner.space.layout import Layout
from tuner.space.rules import Problem, Rule, switched_off
from tuner.spec.document import MAX_MIB, read_text
from tuner.spec.schema import Baseline, Spec
from tuner.trainers.command import CommandLine
from tuner.trainers.flags import Flags
from tuner.trainers.launch import File
from tuner.trainers.users import (
    MICRO_BATCHES,
    Arguments,
    Description,
    Run,
    UsersTrainer,
    command_of,
)

_TOKENS = "batch-in-tokens"  # a feature of releases after 0.2
_RECOMPUTE = ("activation-checkpoint:", "activation_checkpoint:")
_SHAPE = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")
_LLAMA3 = {
    "debugmodel": (6, 256, 16, 16, 768, 2048),
    "8b": (32, 4096, 32, 8, 14336, 128256),
    "70b": (80, 8192, 64, 8, 28672, 128256),
    "405b": (126, 16384, 128, 8, 53248, 128256),
}
# What the stock config functions set, since only torchtitan itself could run them.
_STOCK_NAMES = ("training.max_context_length", "training.num_tokens_per_microbatch_per_dp_rank")
_STOCK: dict[str, dict[str, Any]] = {
    "llama3_debugmodel": dict(zip(_STOCK_NAMES, (2048, 8 * 2048), strict=True)),
    "llama3_8b": dict(zip(_STOCK_NAMES, (8192, 8192), strict=True)),
    "llama3_70b": dict(zip(_STOCK_NAMES, (8192, 8 * 8192), strict=True))
    | {"parallelism.tensor_parallel_degree": 8, "activation_checkpoint.mode": "full"},
}


class _Settings:
    """The flags, over the file or the stock config."""

    def __init__(self, line: CommandLine) -> None:
        self.counts_tokens = line.flags.has("module", "config")
        self._flags, mode = _without_recompute_word(line.flags)
        self._given = dict(_STOCK.get(self._flags.value("config") or "", {}))
        if name := self._flags.value("job.config_file"):
            path = line.directory / name
            try:
                sections = tomllib.loads(read_text(path, MAX_MIB, "config file"))
            except tomllib.TOMLDecodeError as error:
                raise InputError(f"{path}: is not TOML: {error}.") from None
            for section, keys in sections.items():
                for key, value in keys.items() if isinstance(keys, dict) else ():
                    self._given[f"{section}.{key}"] = value
        if mode:
            self._given["activation_checkpoint.mode"] = mode

    def text(self, name: str, default: object = "") -> str:
        return self._flags.value(name) or str(self._given.get(name, default))

    def size(self, name: str, default: int = 1) -> int:
        """-1, which leaves it to torchtitan, gives the default too."""
        size = Flags((f"--{name}", self.text(name, default))).count(name)
        return size if size and size > 0 else default


class Torchtitan(UsersTrainer):
    kind = "torchtitan"

    def recognises(self, line: CommandLine) -> bool:
        is_named = "torchtitan" in line.program
        return is_named or line.flags.has("job.config_file", "parallelism.*", "training.*")

    def describe(self, line: CommandLine, gpus: int) -> Description:
        settings = _Settings(line)
        mp, pp, cp = (
            settings.size(f"parallelism.{kind}_parallel_degree")
            for kind in ("tensor", "pipeline", "context")
        )
        dp = max(1, (line.ranks or gpus) // (mp * pp * cp))
        replicas = settings.size("parallelism.data_parallel_replicate_degree")
        seq, mbs, gbs = _batch_of(settings, line, dp, pp)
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
                "mbs": mbs,
                "sequence_parallel": is_split,
                "interleave": 1 if pp == 1 or schedule in ("1f1b", "gpipe") else 2,
                "zero": 0 if replicas >= dp > 1 else zero,
                "recompute": recompute if recompute in ("none", "full") else "selective",
            }
        )
        is_known = not settings.counts_tokens or line.flags.value("config") in _STOCK
        is_fp32 = settings.text("training.mixed_precision_param") == "float32"
        return Description(
            model=_model_of(settings, seq),
            gbs=gbs,
            precision="fp32" if is_fp32 else "bf16",
            present=present if is_known else None,
            knobs={
                "mbs": sorted({*MICRO_BATCHES[:5], mbs}),
                "interleave": [1, 2],
                "cp": [cp],
                "zero": [0, 2, 3],
                "recompute_layers": [1],
                "sequence_parallel": [is_split],
            },
            features=(_TOKENS,) if settings.counts_tokens else (),
            sizes={"replicas": replicas if replicas < dp else 1, "seq": seq},
        )

    def rules(self, spec: Spec) -> Sequence[Rule]:
        return _RULES

    def arguments(self, run: Run) -> Arguments:
        x = run.layout
        flags, _ = _without_recompute_word(run.flags)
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
        if not run.keeps("pp", "interleave"):
            parallelism["pipeline_parallel_schedule"] = (
                "1F1B" if x.interleave == 1 else "Interleaved1F1B"
            )
            parallelism["pipeline_parallel_layers_per_stage"] = "None"
        flags = flags.setting((f"parallelism.{name}", value) for name, value in parallelism.items())
        counts_tokens = _TOKENS in run.command.features
        if run.is_trial:
            flags = _for_a_trial(flags, run.steps, counts_tokens)
        if counts_tokens:
            return Arguments(_with_batch_in_tokens(flags, run))
        # A pipeline takes all of a rank's batch at once, and cuts it up itself.
        return Arguments(
            flags.setting(
                [
                    ("training.global_batch_size", x.gbs),
                    ("training.local_batch_size", x.mbs if x.pp == 1 else x.gbs // x.dp),
                    ("parallelism.pipeline_parallel_microbatch_size", x.mbs),
                    *(
                        []
                        if run.keeps("recompute")
                        else [("activation_checkpoint.mode", x.recompute)]
                    ),
                ]
            )
        )

    def reader(self, spec: Spec) -> Reader:
        return TorchtitanLog()


def _batch_of(settings: _Settings, line: CommandLine, dp: int, pp: int) -> tuple[int, int, int]:
    """The sequence length, mbs and gbs."""
    if not settings.counts_tokens:
        local = settings.size("training.local_batch_size", 8)
        mbs = settings.size("parallelism.pipeline_parallel_microbatch_size") if pp > 1 else local
        gbs = settings.size("training.global_batch_size", local * dp)
        return settings.size("training.seq_len", 2048), mbs, gbs
    seq, tokens = (settings.size(name, 0) for name in _STOCK_NAMES)
    rounds = settings.size("parallelism.num_pp_microbatches") if pp > 1 else 1
    step_tokens = settings.size("training.num_tokens_per_train_step", tokens * rounds * dp)
    if not (seq and step_tokens) or step_tokens % seq:
        raise InputError(
            f"the batch of --config {line.flags.value('config')} is not known. Give "
            "--training.max_context_length, and --training.num_tokens_per_train_step as a multiple."
        )
    return seq, max(1, tokens // seq), step_tokens // seq


def _model_of(settings: _Settings, seq: int) -> dict[str, Any] | None:
    name = f"{settings.text('model.name', 'llama3')}_{settings.text('model.flavor', 'debugmodel')}"
    family, _, flavour = (settings.text("config") or name).lower().partition("_")
    sizes = _LLAMA3.get(flavour.partition("_")[0]) if family == "llama3" else None
    common = {"arch": "llama", "tied_embeddings": False, "seq": seq}
    return dict(zip(_SHAPE, sizes, strict=True)) | common if sizes else None


def _without_recompute_word(flags: Flags) -> tuple[Flags, str | None]:
    """Later releases choose recomputation by a last word, which is no flag's value."""
    for place, word in enumerate(flags.words):
        if isinstance(word, str) and word.startswith(_RECOMPUTE):
            rest = Flags(flags.words[:place] + flags.words[place + 1 :])
            return rest.without("activation_checkpoint.*"), word.partition(":")[2]
    return flags, None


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
    return Flags((*flags.words, f"{_RECOMPUTE[0]}{x.recompute}"))


def _for_a_trial(flags: Flags, steps: int, counts_tokens: bool) -> Flags:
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
            ("training.steps", steps),
            ("metrics.log_freq", 1),
        ]
    )


def _keeps_precision(x: Layout, p: Problem) -> bool:
    present = command_of(p.spec).present
    was_sharded = present is None or present.mp * present.pp < p.gpus
    is_sharded = x.dp * x.cp > 1 or x.mp * x.pp == 1
    is_exempt = p.spec.precision == "fp32" or _TOKENS in command_of(p.spec).features
    return is_sharded or is_exempt or not was_sharded


_RULES = (
    switched_off("scatter_gather", "torchtitan has no scatter-gather"),
    switched_off("partition_activations", "torchtitan does not partition checkpoints"),
    switched_off("recompute_layers", "torchtitan checkpoints each layer"),
    Rule(
        "mixed-precision-needs-fsdp",
        "dp",
        _keeps_precision,
        "with dp 1, torchtitan 0.2 would train mp {x.mp} x pp {x.pp} in fp32",
        "Lower knobs.mp or knobs.pp",
    ),
    Rule(
        "sequence-splits",
        "cp",
        lambda x, p: command_of(p.spec).sizes["seq"] % (2 * x.mp * x.cp) == 0,
        "the sequence cannot be split over mp {x.mp} and cp {x.cp}",
        "Change knobs.mp",
    ),
    Rule(
        "pipeline-fills",
        "mbs",
        lambda x, p: x.micro_batches >= x.pp,
        "torch's schedules need pp {x.pp} micro-batches or more, not {x.micro_batches}",
        "Lower knobs.mbs or knobs.pp",
    ),
    Rule(
        "two-chunks-at-most",
        "interleave",
        lambda x, p: x.interleave <= 2,
        "torchtitan's interleaved schedule has two chunks on a rank",
        "Allow knobs.interleave 1 or 2",
    ),
    Rule(
        "fsdp-or-plain-ddp",
        "zero",
        lambda x, p: (
            x.dp == 1
            or (x.zero == 0 and x.mp * x.pp * x.cp == 1)
            or (x.zero >= 2 and x.dp % command_of(p.spec).sizes["replicas"] == 0)
        ),
        "torchtitan shards as ZeRO 2 or 3 within the command's replicas, and has ZeRO 0 only "
        "without mp and pp",
        "Allow knobs.zero 2 or 3",
    ),
)
