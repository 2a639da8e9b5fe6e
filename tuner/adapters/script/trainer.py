"""Any PyTorch script. Its first launch is watched, and its knobs follow from what that shows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tuner.adapters.base import MICRO_BATCHES, Arguments, Description, Purpose, Trainer
from tuner.adapters.context import COMPILES, LaunchContext
from tuner.adapters.overrides import carried
from tuner.adapters.script.finding import ACCUMULATION, ROLES, WORKERS, Watched, of_interest
from tuner.command.flags import Flags
from tuner.command.launch import Launch, Word
from tuner.command.launchers.accelerate import is_set
from tuner.command.line import CommandLine, is_python
from tuner.errors import InputError, suggest
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import DP, GBS, MBS, MP, RECOMPUTE, ZERO, Layout
from tuner.knobs.levers import (
    BF16,
    CHANNELS_LAST,
    FUSED_OPTIMIZER,
    LOADER_WORKERS,
    PIN_MEMORY,
    PREFETCH,
    PREFETCHED,
    SYNC_ONCE,
    WORKER_COUNTS,
)
from tuner.knobs.switches import COMPILE
from tuner.logs.formats.declared import Format
from tuner.logs.readings import Reader
from tuner.space.rules import Rule, no_selective
from tuner.spec.fields import Precision
from tuner.spec.job import Job
from tuner.spec.schema import NEEDS_PROBE, ON_GPUS, UNWATCHED, Setting, Spec
from tuner.spec.units import counted

_LEVERS = (PREFETCH, PIN_MEMORY, SYNC_ONCE, CHANNELS_LAST, FUSED_OPTIMIZER, BF16)  # all in code
_EDITS = {  # for a user who would rather edit, where that is no keyword
    SYNC_ONCE.name: "run each micro-batch but a step's last under `with model.no_sync():`",
    CHANNELS_LAST.name: "move the inputs with `.to(memory_format=torch.channels_last)`",
    COMPILE.name: "call `model.compile()`",
    BF16.name: 'run the model under `torch.autocast("cuda", torch.bfloat16)`',
}
_TEMPLATE = "write placeholders where the knobs go, as docs/templates.md shows"
REFUSALS = {
    "ray": "is a Ray driver, which starts its own workers. tune can tune only ranks that it starts",
    "spawn": "spawns its own ranks with torch.multiprocessing. Let torchrun start them",
    "optimizer": f"steps no torch optimizer, so tune cannot find its steps. Instead, {_TEMPLATE}",
}


class Script(Trainer):
    """The trainer for a Python command that no other recognises."""

    kind = "script"

    def recognises(self, line: CommandLine) -> bool:
        if is_python(line.command[0]) or line.prefix:
            return line.is_readable
        with suppress(OSError), line.located(line.command[0]).open("rb") as program:
            return line.is_readable or b"python" in program.readline(200)  # a package's command
        return False

    def describe(self, line: CommandLine, gpus: int) -> Description:
        for role in line.named.keys() - ROLES:
            raise InputError(f"--knob: {role!r} is not one that tune sets. {suggest(role, ROLES)}")
        if line.ranks and line.ranks != gpus:
            raise InputError(
                f"the command starts {counted(line.ranks, 'rank')}, and on {gpus} a script "
                f"trains on another batch. Give --gpus {line.ranks}, or change the command."
            )
        if not line.answer:  # only its own launch can be built
            return Description(
                gbs=gpus, values={"mbs": 1}, knobs={MBS: [1]}, features=(UNWATCHED, NEEDS_PROBE)
            )
        if (ranks := line.answer["ranks"]) != gpus:
            raise InputError(
                f"{line.program} trains on {ranks} of the ranks that it is given, and not on "
                f"{gpus}. Give --gpus {ranks}, or the command that starts it on {gpus}."
            )
        job = Watched(line, line.named)
        if name := job.other_split:
            raise InputError(
                f"tune cannot count a script's batch under {name}. Instead, {_TEMPLATE}."
            )
        values, knobs = _values(job), _knobs(job)
        settings = {
            k: v for k, v in job.settings.items() if k in (ACCUMULATION, *map(_name, knobs))
        }
        kept = {name: of_interest(job.seen[name], line.named) for name in ("parsed", "globals")}
        sizes = {name: job.seen[name] for name in ("parameters", "length") if job.seen.get(name)}
        return Description(
            gbs=job.gbs,
            precision=_precision(job),
            values=values,
            knobs={MBS: [job.mbs], **knobs},
            features=(NEEDS_PROBE, *[COMPILES] * job.seen["compile"]),
            sizes=sizes,
            settings=settings,
            watched={**job.seen, **kept},
            notices=list(_findings(job, knobs)),
        )

    @property
    def own_knobs(self) -> tuple[Knob, ...]:
        return (COMPILE, LOADER_WORKERS, *_LEVERS)

    def knobs(self, spec: Spec) -> Sequence[Knob]:
        present, settings = spec.command.present, spec.command.settings
        assert present is not None
        held = (
            knob for knob in (MP, ZERO, RECOMPUTE) if getattr(present, knob.name) != knob.default
        )
        found = (knob for knob in (MP, ZERO, RECOMPUTE) if knob.name in settings)
        return (DP, GBS, MBS, *dict.fromkeys([*held, *found]), *self.own_knobs)

    def why_not(self, knob: Knob) -> str:
        return f"tune found no setting for {knob.name} in the script"

    def rules(self, spec: Spec) -> Sequence[Rule]:
        command, rules = spec.command, [no_selective("a script's setting recomputes or does not")]
        own = {
            "gbs": command.sizes["gbs"],
            **(command.present.as_dict() if command.present else {}),
        }
        for knob in (MP, GBS, MBS, ZERO, RECOMPUTE, *self.own_knobs):
            if {"gbs": ACCUMULATION}.get(knob.name, knob.name) not in command.settings:
                value, why = own.get(knob.name, knob.default), self.why_not(knob)
                fix = f"Leave it at {value}, or name its setting with --knob"
                holds = lambda x, p, k=knob, v=value: x[k] == v  # noqa: E731
                rules.append(Rule(f"{knob.name}-is-held", knob, holds, why, fix))
        return rules

    def needs_probe(self, spec: Spec) -> bool:
        return True

    def reader(self, spec: Spec) -> Reader:
        return Format()  # the probe finds the steps

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        launch = super().launch(job, layout, purpose)
        # Many scripts join a process group as soon as they see RANK.
        is_alone = job.gpus == 1 and job.spec.command.launcher.name in ("none", "accelerate")
        return replace(launch, is_alone=True, rank_env={}) if is_alone else launch

    def arguments(self, context: LaunchContext) -> Arguments:
        command, words = context.command, context.flags.words
        code, edits, expected = defaultdict[str, dict[str, Any]](dict), [], {}
        for role, value in _changes(context).items():
            setting = command.settings[role]
            if setting.library:
                value = PREFETCHED if role == PREFETCH.name else value
                code[setting.library][setting.name] = value
                edits.append(f"{setting.where}: {_EDITS.get(role, f'{setting.name}={value}')}")
            else:
                count = value * setting.scale * (context.layout.dp if setting.is_total else 1)
                words = _written(words, setting, value if isinstance(value, bool) else count)
            is_ours = setting.library in ("loader", "model")  # these cannot be ignored
            if role in ("mbs", "recompute", "compile", WORKERS) and not is_ours:
                expected[role] = (value, setting.name)
        for library, own in code.items():
            own |= _target(library, command.watched, context.layout)
        env = {"ACCELERATE_USE_CPU": "true"} if context.job.device == "cpu" else {}
        probe = {"script": {"expected": expected}}
        return Arguments(Flags(words), env, carried(code), probe, edits=tuple(edits))


def _target(library: str, seen: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """What an override needs to find the object that it changes."""
    loader = seen.get("loader", {})
    return {
        "accelerate": {"loader": loader.get("place")},
        "loader": {"dataset": loader.get("dataset")},
        "ddp": {"micro_batches": layout.micro_batches},
        "model": {"model": seen.get("model")},
        "optimizer": {"kind": seen.get("optimizer", [None])[-1]},
    }.get(library, {})


def _name(knob: Knob) -> str:
    return knob.name


def _values(job: Watched) -> dict[str, Value]:
    """The script's own layout."""
    workers, zero = job.loader.get("num_workers"), "zero" in job.settings and job.value_of("zero")
    return {
        "mbs": job.mbs,
        "mp": job.mp,
        "zero": int(zero) if zero in ZERO.values else 0,
        "recompute": "full" if job.seen["recompute"] else "none",
        "compile": job.seen["compile"],
        WORKERS: workers if workers in LOADER_WORKERS.values else 0,
    }


def _knobs(job: Watched) -> dict[Knob, Sequence[Value]]:
    """The values to try, of each knob that the script has a setting for."""
    ranks, has_workers = job.seen["ranks"], job.loader and not job.loader["is_stream"]
    multiples = (job.mbs * times for times in (2, 4, 8, 16, 32))
    found: dict[Knob, Sequence[Value]] = {
        MBS: sorted({*MICRO_BATCHES, job.mbs, *multiples, job.gbs // job.dp}),
        RECOMPUTE: ["none", "full"],
        COMPILE: () if job.seen["compile"] else COMPILE.values,
        ZERO: ZERO.values if ranks > 1 else (),
        MP: [size for size in (1, 2, 4, 8) if ranks % size == 0 and ranks > 1],
        LOADER_WORKERS: WORKER_COUNTS if has_workers else (),
        **{knob: knob.values for knob in _LEVERS},
    }
    return {knob: values for knob, values in found.items() if values and knob.name in job.settings}


def _precision(job: Watched) -> Precision:
    return "fp16" if job.seen["scales_loss"] else "bf16" if job.seen.get("is_bf16") else "fp32"


def _findings(job: Watched, knobs: dict[Knob, Sequence[Value]]) -> Iterator[str]:
    """Says what the script trains, which knobs will be tried, and why the others are held."""
    parameters = f"{job.seen['parameters']:,} parameters" if "parameters" in job.seen else "a model"
    if 0 < job.seen.get("trained", 0) < job.seen.get("parameters", 0):  # some are frozen, or copies
        parameters = f"{job.seen['trained']:,} of its {parameters}"
    batch = f"{counted(job.gbs, 'sample')} a step "
    batch += f"(dp {job.dp} x accumulation {job.micro_batches} x mbs {job.mbs})"
    if not (job.seen.get("shape") or job.loader):
        batch = "a batch that tune could not count, so its speeds are in steps"
    yield f"{job.line.program} trains {parameters} in {_precision(job)}, on {batch}"
    if is_set(job.line.env, "ACCELERATE_USE_DEEPSPEED") and not job.seen.get("has_engine"):
        yield "It ran without the DeepSpeed that its command asks for, as accelerate does on CPU"
    named = {role: str(each) for role, each in job.settings.items()}
    if ACCUMULATION in named:
        named["mbs"] += f" with {named[ACCUMULATION]}"
    if MBS in knobs and "batch_norm" in job.seen:
        named["mbs"] += ", only with --allow mbs, as it has BatchNorm"
    anywhere = [k for k in knobs if not k.needs_gpu]
    if tried := [f"{k.name}, by {named[k.name]}" for k in anywhere if not k.cures]:
        yield "Its knobs: " + "; ".join(tried)
    if levers := ", ".join(k.name for k in anywhere if k.cures):
        yield f"Tried if its profile calls for them: {levers}"
    if others := ", ".join(k.name for k in knobs if k.needs_gpu and not k.is_lossy):
        yield ON_GPUS + others
    if MBS not in knobs:
        yield f"mbs is held at {job.mbs}: {job.why_no_mbs}"
    if WORKERS in named and not job.loader:
        yield f"{WORKERS} is held: tune saw no DataLoader"
    elif job.loader.get("is_stream"):
        yield f"{WORKERS} is held: workers would repeat its stream, or its random samples"
    if job.seen["compile"]:
        yield "compile is held: the script compiles already, and tune keeps your optimisations"
    if "recompute" not in named:
        yield "No setting was found for recompute. --knob KNOB=SETTING names one"


def _changes(context: LaunchContext) -> dict[str, int]:
    """The value of each role in which the layout differs from the script's own."""
    command, x = context.command, context.layout
    assert command.present is not None
    dp = command.sizes["ranks"] // command.present.mp
    own = Layout.of(
        {**command.present.as_dict(), "dp": dp, "gbs": command.sizes["gbs"]}, Script().own_knobs
    )

    def roles(layout: Layout) -> dict[str, int]:
        found = {"mbs": layout.mbs, ACCUMULATION: layout.micro_batches, "mp": layout.mp}
        found |= {"zero": layout.zero, "recompute": layout.recompute == "full"}
        return found | {knob.name: layout[knob] for knob in Script().own_knobs}

    before = roles(own)
    return {
        role: value
        for role, value in roles(x).items()
        if (setting := command.settings.get(role))
        if value != before[role] or (setting.is_total and x.dp != dp)
    }


def _written(words: Sequence[Word], setting: Setting, value: int) -> tuple[Word, ...]:
    """The words with the setting at this value: in place of the user's, or else at the end."""
    new: Sequence[str] = [setting.name, str(value)]
    if isinstance(value, bool):
        new = (setting.on if value else setting.off) or ()
    elif setting.name.endswith("="):
        new = [f"{setting.name}{value}"]
    takes_a_value = not isinstance(value, bool) or len(setting.on or setting.off or ()) > 1
    names, kept, place = [each.rstrip("=") for each in setting.spellings], list[Word](), None
    for before, word in pairwise(["", *words]):
        if str(word).partition("=")[0] in names:
            place = len(kept)
        elif not (takes_a_value and before in names) or str(word).startswith("--"):
            kept.append(word)  # a switch that takes a value may also be given bare
    place = len(kept) if place is None else place
    return (*kept[:place], *new, *kept[place:])
