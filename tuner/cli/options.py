"""Arguments that several commands share."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from tuner.cli.help import GroupedOptions

if TYPE_CHECKING:
    from tuner.api.options import Options

T = TypeVar("T", bound="Options")
_COMMAND = "tune.command"
_UsageError: Any = typer.BadParameter.__base__  # which typer does not export
_SCRIPTS = (".py", ".sh", ".sbatch", ".slurm")
# The headings of options in `--help`.
JOB, CLUSTER, BUDGET, SEARCH = "The job", "Devices", "Budget", "The search"
TRAINER, SCHEDULER, OUTPUT = "Your own trainer", "The scheduler", "Output"


def option(heading: str, metavar: str | None, text: str, *names: str, **limits: Any) -> Any:
    """Declares an option under a heading of `--help`. `text` must state any default."""
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=heading, **limits)


def count(heading: str, text: str, most: int | None = None) -> Any:
    """Declares an option that takes a whole number from 1 up."""
    return option(heading, "N", text, min=1, max=most)


StudyArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The study's folder.")]
TableArgument = Annotated[
    Path, typer.Argument(metavar="TABLE.csv", help="A table with a row for each run.")
]
OptionalSpec = Annotated[
    str | None,
    typer.Argument(
        metavar="[SPEC] [-- COMMAND]",
        help="SPEC is a preset such as gpt13b, a YAML file, or a Hugging Face model's config or "
        "id. COMMAND is your own training command. Give either, or both.",
    ),
]

Gpus = Annotated[int, count(JOB, "Give the number of devices to train on.", 2**20)]
Gbs = Annotated[
    int | None, count(JOB, "Set the global batch, in samples. Default: the spec's.", 2**24)
]
Seq = Annotated[
    int | None, count(JOB, "Set the sequence length, in tokens. Default: the spec's.", 2**24)
]

Device = Annotated[
    Literal["cuda", "cpu"],
    option(
        CLUSTER,
        "cuda|cpu",
        "Run each rank on a GPU, or on CPU over gloo. Default: cuda.",
        case_sensitive=False,
    ),
]
Memory = Annotated[
    str | None,
    option(
        CLUSTER,
        "SIZE",
        "Cap each rank of the built-in trainer, as in 16GiB or 16GB, which are the same. On CUDA "
        "this caps torch's allocator, so the context and NCCL's buffers come on top. On CPU it "
        "caps the growth of the process. Default: no cap.",
    ),
]
USE_RAY = "Use a running Ray cluster, or `local` for a private one on loopback."
Address = Annotated[
    str | None,
    option(
        CLUSTER,
        "HOST:PORT",
        f"{USE_RAY} Default: RAY_ADDRESS, else the allocation's nodes, else local.",
    ),
]
Parallel = Annotated[
    int | None,
    count(
        CLUSTER,
        "Run at most this many trials at once. Default: what fits, and at most 4 with the guided "
        "sampler.",
        2**20,
    ),
]

Trials = Annotated[
    int | None,
    count(
        BUDGET,
        "Limit the study's search trials. Interrupted trials and the final do not count. "
        "Default: the spec's, else 20.",
        2**24,
    ),
]
Time = Annotated[
    str | None,
    option(
        BUDGET,
        "DURATION",
        "Limit the wall time of all runs of the study, as in 2h or 1:30:00. Default: the spec's, "
        "else no limit.",
    ),
]
GpuHours = Annotated[
    float | None,
    option(
        BUDGET,
        "N",
        "Limit the GPU-hours of all runs of the study. Default: the spec's, else no limit.",
    ),
]
Tokens = Annotated[
    str | None,
    option(
        BUDGET,
        "N",
        "Give the length of your training run, as in 300B. A trial starts only if it should pay "
        "within that. Default: the spec's or the command's.",
    ),
]
Samples = Annotated[
    str | None, option(BUDGET, "N", "Give that length in samples, in place of --tokens.")
]
KeepGoing = Annotated[
    bool,
    option(
        BUDGET,
        None,
        "Spend the whole budget, however little more trials promise. The study keeps this setting.",
        "--keep-going",
    ),
]

Sampler = Annotated[
    str,
    option(
        SEARCH,
        "NAME",
        "Choose layouts by `guided`, or by a sampler that ignores the cost models: `tpe`, `random` "
        "or `grid`. Default: guided.",
    ),
]
Seed = Annotated[
    int,
    option(SEARCH, "N", "Seed the tpe and random samplers; guided draws no numbers. Default: 0."),
]
Only = Annotated[
    str | None,
    option(
        SEARCH,
        "KNOBS",
        "Search only these knobs, as in mbs,recompute, and hold the others at your layout's "
        "values. Default: all.",
    ),
]
NoSwitches = Annotated[
    bool,
    option(
        SEARCH,
        None,
        "Keep your own switches, such as overlaps and fused kernels, and try no others.",
        "--no-switches",
    ),
]
KeepCheckpoints = Annotated[
    bool,
    option(
        SEARCH, None, "Search only layouts that can load your checkpoint.", "--keep-checkpoints"
    ),
]

Capture = Annotated[
    bool,
    option(
        TRAINER, None, "Take the training command out of the shell script after `--`.", "--capture"
    ),
]
AllowNetwork = Annotated[
    bool,
    option(
        TRAINER,
        None,
        "With --capture, let the script's lines before its launch really use the network.",
        "--allow-network",
    ),
]
NoSandbox = Annotated[
    bool,
    option(
        TRAINER,
        None,
        "Run your code in place, where it may overwrite or delete your files.",
        "--no-sandbox",
    ),
]
NoAsk = Annotated[
    bool,
    option(
        TRAINER,
        None,
        "Read the command's flags alone, and do not run the trainer to ask for its settings.",
        "--no-ask",
    ),
]

Json = Annotated[bool, option(OUTPUT, None, "Write only JSON to stdout.", "--json")]
Csv = Annotated[bool, option(OUTPUT, None, "Write CSV, with a row for each run.", "--csv")]
Markdown = Annotated[bool, option(OUTPUT, None, "Write a Markdown table to paste.", "--markdown")]
OutputFile = Annotated[
    Path | None, option(OUTPUT, "FILE", "Write to this file. Default: stdout.", "--output", "-o")
]
OtherHardware = Annotated[
    str | None,
    option(
        CLUSTER,
        "NAME",
        "Use this profile, such as a100-80g, or a profile's file. Default: each row's `gpu`.",
        "--hardware",
    ),
]


class TakesCommand(GroupedOptions):
    """A command that keeps the words after `--` apart from tune's own arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Stores the words after `--` for `trainers_command`, and parses the rest.

        An error gains a hint: what a missing option is, or that a command lacks its `--`.
        """
        takes_one = self.name in ("run", "init", "export", "submit", "rerun", "plan")
        if "--" in args and takes_one:
            place = args.index("--")
            args, ctx.meta[_COMMAND] = args[:place], args[place + 1 :]
        try:
            return super().parse_args(ctx, list(args))
        except _UsageError as error:
            if param := getattr(error, "param", None):
                error.message = error.message or param.help  # it is empty if the value is missing
            elif takes_one and _COMMAND not in ctx.meta and (word := _program_among(args)):
                error.message = (
                    f"If {word} starts your command, put `--` before it. {error.message}"
                )
            raise


def _program_among(words: list[str]) -> str | None:
    """The first word that looks like a program or a script."""
    return next((word for word in words if word.endswith(_SCRIPTS) or shutil.which(word)), None)


def trainers_command(context: typer.Context) -> list[str]:
    """Returns the user's training command: the words after `--`, if any."""
    return list(context.meta.get(_COMMAND, ()))


def given(context: typer.Context, kind: type[T]) -> T:
    """The command's arguments as the API's options of the same names."""
    values = {**context.params, "command": trainers_command(context)}
    return kind.of({name: value for name, value in values.items() if name in kind.model_fields})
