"""The spec's fields."""

import hashlib
import json
import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    StringConstraints,
)

from tuner.spec.fields import (
    VERSION,
    Amount,
    AutoOrSwitch,
    Count,
    Frozen,
    Mebibytes,
    Precision,
    Seconds,
    Share,
    Text,
    Version,
    from_text,
    listed,
    listed_or_free,
    lower,
    split_words,
)
from tuner.spec.knob_sections import KnobChoices, NamedLayout, OwnKnobs, OwnValue
from tuner.spec.models.model import MOST_LAYERS, Model


def _has_a_group(pattern: str | None) -> str | None:
    try:
        if pattern is None or re.compile(pattern).groups:
            return pattern
    except re.error as error:
        raise ValueError(f"is no regular expression ({error}); fix it") from None
    raise ValueError(r"needs a group around the time, as in 'took (?P<ms>[\d.]+) ms'")


def _exportable(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} is not a variable name; use letters, digits and _")
        if name in SET_FOR_EACH_RANK:
            raise ValueError(f"{name} is set for each rank by the launcher; remove it")
        if "\0" in value:
            raise ValueError(f"{name} holds a NUL character; remove it")
    return env


_MOST_STEPS = 100
BUILT_IN = "trials"
PLAIN_ATTENTION = "plain-attention"  # a trainer's feature: it stores the scores
UNEVEN_LENGTHS = "uneven-lengths"  # a feature: `model.seq` is only the longest sample's
ADAPTERS = "adapters"  # a feature: the model is frozen, and LoRA or the like trains
NO_MASTER = "no-master"  # a feature: the optimizer updates the half-precision weights themselves
CHUNKS_LOSS = "chunks-loss"  # a feature: it never holds all logits
NEEDS_PROBE = "needs-hook"  # a feature: flags alone cannot make its trials harmless
STATES_MODEL = "states-model"  # a feature: the command decides the model, whatever the spec says
WITHOUT_PROBE = "without-hook"  # a feature: its trials are timed by the trainer's own log
ON_GPUS = "Only on GPUs: "  # opens a notice that a study on CPU leaves out
UNWATCHED = "unwatched"  # a feature: its batch and knobs are not known until it has run
RUN_SAMPLES = "run_samples"  # one of a command's `sizes`: all that its run trains on
SET_FOR_EACH_RANK = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"),
}

VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Launcher(Frozen):
    """What the launcher in the user's command would have given each rank."""

    # `none` is a command that names no launcher. `bare` adds none of a launcher's own variables.
    name: Literal["none", "torchrun", "deepspeed", "accelerate", "srun", "bare"] = "none"
    env: dict[VariableName, Text] = Field(default_factory=dict)  # set whatever the shell has
    local_rank_flag: Literal["--local_rank", "--local-rank"] | None = None
    threads: Count | Literal["share"] | None = None  # OpenMP's; `share` is cores over ranks
    gpu_ids: tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] = ()  # on each node
    gpus_differ: bool = False  # the command chooses GPUs node by node, which trials cannot follow
    one_gpu_each: bool = False  # a rank sees only its own GPU
    dropped: tuple[str, ...] = ()  # options that affect a rank and are not carried over
    container: tuple[Text, ...] = ()  # srun's options for Pyxis, each as --name=value


class Setting(Frozen):
    """How a script takes one knob: as words of its command, or through a library."""

    spellings: tuple[Text, ...]  # such as `--batch-size`; one that ends in = takes a joined value
    on: tuple[Text, ...] | None = None  # a switch's words. None if no words turn it on
    off: tuple[Text, ...] | None = None
    scale: int = 1  # its value is the knob's times this, as for a batch in tokens
    is_total: bool = False  # and times dp
    library: str | None = None
    where: Text | None = None  # the file and line at which the script gives it to the library

    @property
    def name(self) -> str:
        """The spelling that tune writes."""
        return self.spellings[0]

    def __str__(self) -> str:
        return self.name.rstrip("=") + f" in {self.where}" * bool(self.library)


class Command(Frozen):
    """A trainer of the user's own."""

    kind: Annotated[str, BeforeValidator(lower)]
    command: Annotated[tuple[Text, ...], Field(min_length=1)]  # for one rank, with no launcher
    prefix: tuple[Text, ...] = ()  # before it, such as `apptainer exec`
    launcher: Launcher = Launcher()
    directory: Text
    trial_args: Annotated[tuple[Text, ...], from_text(split_words)] = ()
    may_write: Annotated[tuple[Text, ...], from_text(split_words)] = ()  # outside the sandbox
    sandbox: bool = True  # only --no-sandbox turns it off
    knobs: dict[str, Text] = Field(
        default_factory=dict
    )  # a script's settings, as the user names them
    step_time: Annotated[str | None, AfterValidator(_has_a_group)] = None
    # Read from the command and its files when the spec is loaded, and kept with the study.
    present: NamedLayout | None = None
    deepspeed_json: str | None = None
    features: tuple[str, ...] = ()
    sizes: dict[str, int] = Field(default_factory=dict)  # that are no knobs, and that rules need
    fsdp_json: str | None = None
    resolved: tuple[Text, ...] = ()  # settings from a config file or a recipe, as flags
    config_digest: str | None = None  # of the config file that ranks read
    notices: tuple[str, ...] = ()  # what was not understood
    unmodelled: tuple[str, ...] = ()  # work that the cost models do not count, so none is predicted
    rejected: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # layouts, by the reason
    switches: dict[str, OwnValue] = Field(default_factory=dict)  # those that the command has on
    # The values to search of each switch that this installation has.
    offered: dict[str, tuple[OwnValue, ...]] = Field(default_factory=dict)
    settings: dict[str, Setting] = Field(default_factory=dict)  # of a script, by knob
    watched: dict[str, Any] = Field(default_factory=dict)  # what its first launch showed
    captured_from: tuple[Text, ...] = ()  # the words after `--capture --`
    captured: tuple[Text, ...] = ()  # the whole command that those words launched


_BUILT_IN_COMMAND = Command(kind=BUILT_IN, command=("python", "-m", "trials"), directory=".")


class TrialLimits(Frozen):
    """A spec's `trial`: how long a trial runs, and when it times out."""

    steps: Count = 3
    max_steps: Count | None = None  # after `warmup_steps`; None leaves it to what the steps show
    timed_for: Seconds = 60  # timed steps that add up to this may be fewer than `steps`
    shorten: bool = True
    rehearse: AutoOrSwitch = "auto"  # auto is where rehearsals are expected to pay
    real_data: bool = False  # `training.data`, in place of synthetic samples
    # Optimizer state appears with the first step, so only the second shows the true peak.
    warmup_steps: Annotated[int, Field(ge=2, le=1000)] = 2
    startup_timeout: Seconds = 600
    step_timeout: Seconds = 900
    gpu_in_use: Mebibytes = 512  # a GPU that holds more before a trial is someone else's

    @property
    def most_steps(self) -> int:
        """The most steps after `warmup_steps` that any trial takes."""
        return max(self.steps, self.max_steps or _MOST_STEPS)

    def least_steps(self, step_s: float) -> int:
        """The fewest steps of a launch, with its warm-up."""
        return self.warmup_steps + min(self.steps, int(-(-self.timed_for // step_s)))


class Budget(Frozen):
    """A spec's `budget`: the limits that end a search."""

    trials: Count = 20
    time: Seconds | None = None
    gpu_hours: Annotated[float, Field(gt=0, le=1e9)] | None = None
    min_gain: Share = 0.0005  # the least that a trial must promise; 0 spends the whole budget
    # The length of the run that is being tuned for. None leaves it to the command.
    tokens: Amount | None = None
    samples: Amount | None = None


class FinalSettings(Frozen):
    """A spec's `final`: how the fastest layouts are measured again."""

    finalists: Annotated[int, Field(ge=1, le=100)] = 3
    rounds: Annotated[int, Field(ge=1, le=100)] | None = None  # None leaves it to what is in doubt
    extra_rounds: Annotated[int, Field(ge=0, le=100)] = 3
    check_loss: bool = True


class Training(Frozen):
    """A spec's `training`: the settings of the built-in trainer's exported script."""

    steps: Count | None = None
    data: Annotated[tuple[Text, ...] | None, BeforeValidator(listed_or_free)] = None
    data_type: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    lr: PositiveFloat | None = None
    min_lr: NonNegativeFloat | None = None
    lr_warmup: NonNegativeInt | None = None
    lr_decay: Annotated[Literal["none", "cosine", "linear"] | None, BeforeValidator(lower)] = None
    weight_decay: NonNegativeFloat | None = None
    clip: NonNegativeFloat | None = None
    checkpoints: Text | None = None  # their folder
    save_every: Count | None = None
    keep: Count | None = None


class Spec(Frozen):
    """What to tune: the trainer, the model, the batch, the knobs and the limits."""

    version: Version = VERSION
    name: Annotated[str, Field(min_length=1, max_length=200)]
    trainer: Command | None = None  # None is the built-in one
    model: Model | None = None
    gbs: Annotated[tuple[Count, ...], BeforeValidator(listed)]
    precision: Annotated[Literal["auto", Precision], BeforeValidator(lower)] = "auto"
    knobs: KnobChoices = KnobChoices()
    own_knobs: OwnKnobs = Field(default_factory=dict)
    layouts: tuple[NamedLayout, ...] = ()  # the only ones to try, in place of those of `knobs`
    mp_across_nodes: bool = False
    allow: Annotated[tuple[Text, ...], from_text(split_words)] = ()  # knobs that may change the job
    baseline: NamedLayout | None = None
    headroom: Share = 0.05
    budget: Budget = Budget()
    trial: TrialLimits = TrialLimits()
    final: FinalSettings = FinalSettings()
    training: Training = Training()
    env: Annotated[dict[str, str], AfterValidator(_exportable)] = Field(default_factory=dict)

    secrets: tuple[VariableName, ...] = ()  # variables that ranks get, and nothing stores

    @property
    def command(self) -> Command:
        """The `trainer` section. That of the built-in trainer states nothing."""
        return self.trainer or _BUILT_IN_COMMAND

    @property
    def trainer_kind(self) -> str:
        """The name of the trainer, which is `BUILT_IN` if the spec gives none."""
        return self.command.kind

    @property
    def gpu_ids(self) -> tuple[str, ...]:
        """The GPUs that the command chooses on each node, in its order. Empty for any."""
        return self.command.launcher.gpu_ids

    @property
    def container(self) -> tuple[str, ...]:
        """The Pyxis options of the command's srun. Empty if it has none."""
        return self.command.launcher.container

    @property
    def tokens_per_sample(self) -> int:
        """The sequence length, or 1 where speeds are counted in samples."""
        return self.model.seq if self.model and self.unit == "tokens" else 1

    @property
    def unit(self) -> Literal["tokens", "samples"]:
        """What speeds are counted in."""
        is_text = self.model and self.model.arch != "vit"
        return "tokens" if is_text and not self.has_uneven_lengths else "samples"

    @property
    def has_uneven_lengths(self) -> bool:
        """True if samples may be shorter than `model.seq`, so it does not give a step's tokens."""
        return UNEVEN_LENGTHS in self.command.features

    @property
    def run_samples(self) -> float | None:
        """The samples that the run will train on, by `budget` or else by its command; or None."""
        if self.budget.tokens and self.unit == "tokens":
            return self.budget.tokens / self.tokens_per_sample
        if self.budget.samples:
            return self.budget.samples
        if self.trainer:
            return self.trainer.sizes.get(RUN_SAMPLES)
        return self.training.steps and self.training.steps * self.gbs[0]

    @property
    def layers(self) -> int:
        """The model's number of layers. For an unknown model, enough for any pipeline."""
        return self.model.layers if self.model else MOST_LAYERS

    @property
    def criteria(self) -> str:
        """A digest of the settings that decide which layouts may win."""
        space = {"gbs", "knobs", "own_knobs", "layouts", "mp_across_nodes", "allow"}
        stated = self.model_dump(mode="json", include=space, exclude_defaults=True)
        limits = [self.headroom, self.final.finalists, self.final.check_loss]
        text = json.dumps([stated, limits], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def sandboxed(self, is_on: bool) -> "Spec":
        """Returns a copy whose command runs in the sandbox, or else in place."""
        trainer = self.trainer and self.trainer.model_copy(update={"sandbox": is_on})
        return self.model_copy(update={"trainer": trainer})

    def with_limits(self, **limits: object) -> "Spec":
        """Returns a copy with these settings of `trial`."""
        return self.model_copy(update={"trial": self.trial.model_copy(update=limits)})

    def overridden(self, **budget: float | None) -> "Spec":
        """Returns a copy with the parts of the budget that the command line gave."""
        given = {name: value for name, value in budget.items() if value is not None}
        length = dict.fromkeys(("tokens", "samples") if {"tokens", "samples"} & {*given} else ())
        return self.model_copy(update={"budget": self.budget.model_copy(update=length | given)})
