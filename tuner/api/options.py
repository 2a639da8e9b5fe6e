"""The options that Python and the command line share."""

from pathlib import Path
from typing import Literal

from tuner.api.declaring import (
    ARGUMENTS,
    BUDGET,
    CLUSTER,
    JOB,
    OTHER,
    OUTPUT,
    REQUIRED,
    SEARCH,
    TRAINER,
    Options,
)
from tuner.errors import Notify
from tuner.spec.units import LONGEST_S, parse_amount, parse_duration_s, parse_size_mib

Launcher = Literal["torchrun", "deepspeed", "slurm", "pbs", "sge", "flags", "json"]
_MOST_GPUS, _MOST, _MOST_COUNTS = 2**20, 2**24, 32


def lower(text: str) -> str:
    """Parses a name, in any case."""
    return text.strip().lower()


def duration_s(text: str) -> float:
    """Parses a duration into seconds, and checks its range."""
    if not 0 < (seconds := parse_duration_s(text)) <= LONGEST_S:
        raise ValueError(f"must be above 0 and at most a year, not {text!r}")
    return seconds


def _words(line: str) -> list[str]:
    from tuner.spec.fields import split_words

    return split_words(line)


def _counts(text: str) -> list[int]:
    """Parses counts of GPUs, and sorts them. A range such as 8-256 goes up by doubling."""
    counts = set()
    for part in text.split(","):
        ends = [int(e) if e.strip().isdecimal() and len(e) < 12 else 0 for e in part.split("-")]
        if len(ends) > 2 or not 0 < ends[0] <= ends[-1] <= _MOST_GPUS:
            raise ValueError(f"{part!r} is not a count up to {_MOST_GPUS}, or a range as 8-256")
        counts |= {ends[0] << n for n in range((ends[-1] // ends[0]).bit_length())}
    if len(counts) > _MOST_COUNTS:
        raise ValueError(f"give at most {_MOST_COUNTS} counts")
    return sorted(counts)


USE_RAY = "Use a running Ray cluster, or `local` for a private one on loopback."
COMMAND = ARGUMENTS.option(
    None, "The words after `--`.", default=(), parse=_words, is_repeated=True
)
GPUS = JOB.count("Give the number of devices to train on.", _MOST_GPUS, REQUIRED)
OUTPUT_FILE = OUTPUT.option("FILE", "Write to this file. Default: stdout.", "--output", "-o")


class JobOptions(Options):
    """Which job is to be tuned, and which of its knobs."""

    spec: str | None = ARGUMENTS.option(
        "[SPEC] [-- COMMAND]",
        "SPEC is a preset such as gpt13b, a YAML file, or a Hugging Face model's config or id. "
        "COMMAND is your own training command. Give either, or both.",
    )
    command: tuple[str, ...] = COMMAND
    gbs: int | None = JOB.count("Set the global batch, in samples. Default: the spec's.", _MOST)
    seq: int | None = JOB.count("Set the sequence length, in tokens. Default: the spec's.", _MOST)
    capture: bool = TRAINER.flag("Take the training command out of the shell script after `--`.")
    allow_network: bool = TRAINER.flag(
        "With --capture, let the script's lines before its launch really use the network."
    )
    no_sandbox: bool = TRAINER.flag(
        "Run your code in place, where it may overwrite or delete your files."
    )
    no_ask: bool = TRAINER.flag(
        "Read the command's flags alone, and do not run the trainer to ask for its settings."
    )
    knob: tuple[str, ...] = TRAINER.repeated(
        "KNOB=SETTING",
        "Name a script's setting that tune has missed, as in mbs=--rows or accumulation=train.n. "
        "May be repeated.",
    )
    only: str | None = SEARCH.option(
        "KNOBS",
        "Search only these knobs, as in mbs,recompute, and hold the others at your layout's "
        "values. Default: all.",
    )
    keep_checkpoints: bool = SEARCH.flag("Search only layouts that can load your checkpoint.")
    no_switches: bool = SEARCH.flag(
        "Keep your own switches, such as overlaps and fused kernels, and try no others."
    )


class ResumeOptions(Options):
    """What may differ each time that a study is continued."""

    no_sandbox: bool = JobOptions.no_sandbox
    allow: tuple[str, ...] = SEARCH.option(
        "KNOB",
        "Search this knob even if it changes what the job trains. The result says what differs. "
        "Default: none.",
        default=(),
        is_repeated=True,
    )
    address: str | None = CLUSTER.option(
        "HOST:PORT", f"{USE_RAY} Default: RAY_ADDRESS, else the study's."
    )
    parallel: int | None = CLUSTER.count(
        "Run at most this many trials at once. Default: what fits, and at most 4 with the guided "
        "sampler.",
        _MOST_GPUS,
    )
    trials: int | None = BUDGET.count(
        "Limit the study's search trials. Interrupted trials and the final do not count. "
        "Default: the spec's, else 20.",
        _MOST,
    )
    time: float | None = BUDGET.option(
        "DURATION",
        "Limit the wall time of all runs of the study, as in 2h or 1:30:00. Default: the spec's, "
        "else no limit.",
        parse=duration_s,
    )
    gpu_hours: float | None = BUDGET.option(
        "N",
        "Limit the GPU-hours of all runs of the study. Default: the spec's, else no limit.",
        limits={"gt": 0, "le": 1e9},
    )
    tokens: float | None = BUDGET.option(
        "N",
        "Give the length of your training run, as in 300B. A trial starts only if it should pay "
        "within that. Default: the spec's or the command's.",
        parse=parse_amount,
    )
    samples: float | None = BUDGET.option(
        "N", "Give that length in samples, in place of --tokens.", parse=parse_amount
    )
    keep_going: bool = BUDGET.flag(
        "Spend the whole budget, however little more trials promise. The study keeps this setting."
    )


class RunOptions(ResumeOptions, JobOptions):
    """The options of `tune run`."""

    gpus: int = GPUS
    study: str | None = JOB.option(
        "DIR",
        "Keep the study in this folder: a new or empty one, or a study to continue. "
        "Default: runs/<spec>-<N>gpu.",
    )
    address: str | None = CLUSTER.option(
        "HOST:PORT", f"{USE_RAY} Default: RAY_ADDRESS, else the allocation's nodes, else local."
    )
    device: Literal["cuda", "cpu"] = CLUSTER.option(
        "cuda|cpu",
        "Run each rank on a GPU, or on CPU over gloo. Default: cuda.",
        default="cuda",
        parse=lower,
    )
    gpus_per_node: int | None = CLUSTER.count(
        "Run this many ranks on every node. Default: as many as fit; for `submit`, up to 8."
    )
    memory: float | None = CLUSTER.option(
        "SIZE",
        "Cap each rank of the built-in trainer, as in 16GiB or 16GB, which are the same. On CUDA "
        "this caps torch's allocator, so the context and NCCL's buffers come on top. On CPU it "
        "caps the growth of the process. Default: no cap.",
        parse=parse_size_mib,
    )
    warm_start: tuple[Path, ...] = SEARCH.repeated(
        "DIR", "Learn from another study on the same kind of device. May be repeated."
    )
    rehearse: bool | None = SEARCH.option(
        None,
        "Always or never check memory with lone ranks before trials. The study keeps this "
        "setting. Default: the spec's, else where it should pay.",
    )
    sampler: str = SEARCH.option(
        "NAME",
        "Choose layouts by `guided`, or by a sampler that ignores the cost models: `tpe`, `random` "
        "or `grid`. Default: guided.",
        default="guided",
        parse=lower,
    )
    seed: int = SEARCH.option(
        "N", "Seed the tpe and random samplers; guided draws no numbers. Default: 0.", default=0
    )


class PlanOptions(JobOptions):
    """The options of `tune plan`."""

    gpus: list[int] = JOB.option(
        "N",
        "Give the number of devices. Several counts, as in 8,24, or 8-256 by doubling, show how "
        "few will do and what more would buy.",
        default=REQUIRED,
        parse=_counts,
    )
    hardware: str = CLUSTER.option(
        "NAME",
        "Name the devices' profile, such as a100-80g or h100-80g, or its file.",
        default=REQUIRED,
    )
    gpus_per_node: int | None = CLUSTER.count(
        "Put this many ranks on every node. Default: the profile's."
    )
    memory: float | None = CLUSTER.option(
        "SIZE", "Cap each rank's memory, as in 16GiB. Default: no cap.", parse=parse_size_mib
    )
    trainer: str | None = TRAINER.option(
        "NAME",
        "Plan by this trainer's rules and costs, such as megatron-lm's, with no command. "
        "Default: the built-in trainer, or megatron-lm for a model that it cannot train.",
        parse=lower,
    )
    rehearse: int | None = SEARCH.count(
        "Check the memory of the N likeliest layouts with lone ranks on this machine, and rank "
        "again. It takes one count of --gpus."
    )
    layout: str | None = OUTPUT.option(
        "WORDS",
        "Explain one layout: the rules that it breaks, or its time and memory. Write it as tune "
        "prints it, or as tp=4,pp=8,recompute=full.",
    )


class ProfileOptions(Options):
    """The options of `tune profile`."""

    traces: tuple[Path, ...] = ARGUMENTS.repeated(
        "[TRACE]... [-- COMMAND]",
        "Each TRACE is one rank's file from torch.profiler, or a folder of them. COMMAND is your "
        "own training command. Give one or the other.",
    )
    command: tuple[str, ...] = COMMAND
    gpus: int | None = JOB.count("Give the number of devices that COMMAND trains on.", _MOST_GPUS)
    no_sandbox: bool = JobOptions.no_sandbox
    address: str | None = RunOptions.address
    device: Literal["cuda", "cpu"] = RunOptions.device
    gpus_per_node: int | None = CLUSTER.count(
        "Run this many ranks on every node. Default: as many as fit."
    )


class ExportOptions(Options):
    """The options of `tune export`."""

    command: tuple[str, ...] = COMMAND
    output: Path | None = OUTPUT_FILE
    trial: int | None = OTHER.option("N", "Export this complete trial. Default: the best.")
    launcher: Launcher = OTHER.option(
        "NAME",
        "Start the ranks with `torchrun`, `deepspeed`, `slurm`, `pbs` or `sge`; or write only "
        "`flags`, or `json`. Default: torchrun.",
        default="torchrun",
        parse=lower,
    )


class ReportOptions(Options):
    """The options of `tune report`."""

    output: Path | None = OTHER.option(
        "FILE.html", "Write to this file. Default: report.html in DIR.", "--output", "-o"
    )
    tokens: float | None = OTHER.option(
        "N",
        "Give the run's length, for its days and GPU-hours. Default: the study's, else 300B "
        "tokens or 100M samples.",
        "--tokens",
        "--samples",
        parse=parse_amount,
    )


def shown_by(progress: Notify | bool | None) -> Notify:
    """What takes a call's lines of progress: the caller's function, `print` for True, or none."""
    return progress if callable(progress) else print if progress else lambda _: None
