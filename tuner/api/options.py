"""The options of `run`, `resume` and `plan`, which Python and the command line name alike."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError

from tuner.errors import InputError, suggest
from tuner.spec.fields import MAX_GPUS, Frozen, lower, split_words
from tuner.spec.schema import Spec
from tuner.spec.units import LONGEST_S, parse_amount, parse_duration_s, parse_size_mib

Notify = Callable[[str], None]
_MOST_COUNTS = 32


def _as_text(value: object) -> object:
    is_spelled = isinstance(value, os.PathLike | int | float) and not isinstance(value, bool)
    return str(value) if is_spelled else value


def _as_list(value: object) -> object:
    """One value or several, as several. None is none."""
    return (value,) if isinstance(value, str | int | os.PathLike) else value or ()


def _as_words(value: object) -> object:
    return split_words(value) if isinstance(value, str) else value or ()


def _as_line(value: object) -> object:
    """A list as the command line has it, with commas."""
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else _as_text(value)


Text = Annotated[str, BeforeValidator(_as_text)]
Name = Annotated[str, BeforeValidator(lower)]
Line = Annotated[str, BeforeValidator(_as_line)]
Count = Annotated[int, Field(ge=1)]
Words = Annotated[tuple[Text, ...], BeforeValidator(_as_words)]


class Options(Frozen):
    """A call's checked options."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Raises `InputError` for an unknown name or a wrong value. None takes the default."""
        for name in given.keys() - cls.model_fields.keys():
            raise InputError(f"{name}: is no option. {suggest(name, cls.model_fields)}")
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{first['loc'][0]}: {first['msg'].lower()}.") from None


class JobOptions(Options):
    """Which job is to be tuned, and which of its knobs."""

    spec: Text | None = None
    command: Words = ()
    gbs: Annotated[Count, Field(le=2**24)] | None = None
    seq: Annotated[Count, Field(le=2**24)] | None = None
    capture: bool = False
    allow_network: bool = False
    no_sandbox: bool = False
    no_ask: bool = False
    only: Line | None = None
    keep_checkpoints: bool = False
    no_switches: bool = False


class ResumeOptions(Options):
    """What may differ each time that a study is continued."""

    trials: Count | None = None
    time: Text | None = None
    gpu_hours: Annotated[float, Field(allow_inf_nan=True)] | None = None
    tokens: Text | None = None
    samples: Text | None = None
    keep_going: bool = False
    address: str | None = None
    parallel: Count | None = None
    no_sandbox: bool = False

    def budgeted(self, spec: Spec) -> Spec:
        """The spec with the parts of its budget that these options give."""
        if self.gpu_hours is not None and not 0 < self.gpu_hours <= 1e9:
            raise InputError(f"--gpu-hours: must be a number above 0, not {self.gpu_hours:g}.")
        return spec.overridden(
            trials=self.trials,
            time=duration_s(self.time, "--time"),
            gpu_hours=self.gpu_hours,
            min_gain=0.0 if self.keep_going else None,
            tokens=parsed("--tokens", self.tokens, parse_amount),
            samples=parsed("--samples", self.samples, parse_amount),
        )


class RunOptions(JobOptions, ResumeOptions):
    """The options of `tune run`."""

    gpus: Annotated[Count, Field(le=MAX_GPUS)]
    study: Text | None = None
    device: Annotated[Literal["cuda", "cpu"], BeforeValidator(lower)] = "cuda"
    gpus_per_node: Count | None = None
    memory: Text | None = None
    warm_start: Annotated[tuple[Text, ...], BeforeValidator(_as_list)] = ()
    rehearse: bool | None = None
    sampler: Name = "guided"
    seed: int = 0


class PlanOptions(JobOptions):
    """The options of `tune plan`."""

    gpus: Line
    hardware: Text
    gpus_per_node: Count | None = None
    memory: Text | None = None
    trainer: Name | None = None
    rehearse: Count | None = None
    layout: str | None = None

    @property
    def counts(self) -> list[int]:
        """The counts of GPUs, in order. A range such as 8-256 goes up by doubling."""
        counts = set()
        for part in self.gpus.split(","):
            ends = [int(e) if e.strip().isdecimal() and len(e) < 12 else 0 for e in part.split("-")]
            if len(ends) > 2 or not 0 < ends[0] <= ends[-1] <= MAX_GPUS:
                raise InputError(
                    f"--gpus: {part!r} is not a count up to {MAX_GPUS}, or a range as 8-256."
                )
            counts |= {ends[0] << n for n in range((ends[-1] // ends[0]).bit_length())}
        if len(counts) > _MOST_COUNTS:
            raise InputError(f"--gpus: give at most {_MOST_COUNTS} counts.")
        return sorted(counts)


def parsed(flag: str, text: str | None, parse: Callable[[str], float]) -> float | None:
    """Parses an option's value, if it was given. An error names the flag."""
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from None


def memory_mib(memory: str | None) -> float | None:
    """Parses --memory into MiB, if it was given."""
    return parsed("--memory", memory, parse_size_mib)


def duration_s(text: str | None, flag: str) -> float | None:
    """Parses a duration into seconds, if it was given, and checks its range."""
    seconds = parsed(flag, text, parse_duration_s)
    if seconds is not None and not 0 < seconds <= LONGEST_S:
        raise InputError(f"{flag}: must be above 0 and at most a year, not {text!r}.")
    return seconds


def shown_by(progress: Notify | bool | None) -> Notify:
    """What takes a call's lines of progress: the caller's function, or `print` for True."""
    return progress if callable(progress) else print if progress else silent


def silent(text: str) -> None:
    """Drops a notice."""
