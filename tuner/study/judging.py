"""Has the trainer's own checks judge each candidate layout, before any gets devices."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

from tuner.adapters.registry import problem_of_job, structure_name, trainer_of
from tuner.adapters.specs import ASKED
from tuner.command.launch import Launch
from tuner.command.line import CommandLine, split_command
from tuner.command.secrets import revealed
from tuner.command.shell import speed_variables
from tuner.cost.cases import guessed_setting
from tuner.cost.plan import Plan
from tuner.errors import Notify, Passing
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import Layout, own_word
from tuner.space.enumeration import baseline_of, enumerate_layouts
from tuner.space.switching import Switches
from tuner.spec.job import Hardware, Job, Request, node_size
from tuner.spec.profile import FALLBACK_PROFILE, profiles
from tuner.spec.units import counted
from tuner.study.asking import JUDGE_S, Candidate, ask

MOST_CANDIDATES = 4000  # the likeliest; about as many as Megatron judges in the time allowed
_PROBED = 100  # layouts that are looked at, to judge the switches
_PAIRS = 3  # of layouts, for each value of a switch
_MOST_VALUES = 4  # of a switch
_LONGEST_REASON = 300


def assumed_job(request: Request) -> Job:
    """The request on the hardware that it most likely gets, without probing any device."""
    assumed = Hardware(
        name=request.device,
        memory_mib=None if request.device == "cpu" else profiles()[FALLBACK_PROFILE].memory,
        gpus_per_node=node_size(request.gpus, request.gpus_per_node),
        default_precision="fp32" if request.device == "cpu" else "bf16",
        python=sys.executable,
        software={},
        shell=speed_variables(os.environ),
        has_probe=True,
    )
    return Job.of(request, assumed)


def likeliest_first(job: Job) -> list[Layout]:
    """The job's layouts: the baseline, then the others as the cost models rank them, if any."""
    problem = problem_of_job(job)
    layouts = enumerate_layouts(problem)
    if job.spec.model:
        layouts = Plan.of(problem, guessed_setting(job), layouts).layouts
    baseline = baseline_of(problem)
    return sorted(layouts, key=lambda layout: layout != baseline)


def judged(request: Request, notify: Notify) -> Request:
    """The request without the layouts that its trainer rejects, if that can judge them."""
    spec, gpus = request.spec, request.gpus
    trainer, command = trainer_of(spec), spec.command
    if ASKED not in command.features or not trainer.judges(spec):
        return request
    job = assumed_job(request)
    problem, likeliest = problem_of_job(job), likeliest_first(job)
    switches, baseline = Switches(problem), baseline_of(problem)
    # Structures are judged with the user's own switches, so that neither is blamed for the other.
    plain = (switches.with_bundle(x, switches.users) or x for x in likeliest[1:MOST_CANDIDATES])
    first = likeliest[0] if baseline else switches.with_bundle(likeliest[0], switches.users)
    layouts = list(dict.fromkeys([first or likeliest[0], *plain]))
    probes = _probes(switches, layouts)
    candidates = list(
        dict.fromkeys(
            [layouts[0], *(x for each in probes.values() for pair in each for x in pair), *layouts]
        )
    )
    launches = [trainer.launch(job, layout, "search") for layout in candidates]
    # Its own command is checked on its own ranks, and each candidate on those of the search.
    ranks, directory = command.sizes.get("ranks", gpus), Path(command.directory)
    line = CommandLine(
        spec.env, command.prefix, command.command, command.launcher, ranks, directory
    )
    question = trainer.question(line)
    assert question is not None
    to_judge = counted(len(likeliest), "layout")
    notify(Passing(f"The trainer's own checks judge {to_judge}, for {JUDGE_S} s at most"))
    commands = [_candidate(launch, gpus) for launch in launches]
    facts = ask(line, question, commands, sandbox=command.sandbox).facts
    verdicts = {
        x: facts[f"verdict {n}"] for n, x in enumerate(candidates) if f"verdict {n}" in facts
    }
    rejected = defaultdict(list)
    for layout in layouts:
        if reason := verdicts.get(layout):
            rejected[re.sub(r"\d+", "N", reason[:_LONGEST_REASON])].append(structure_name(layout))
    count = sum(map(len, rejected.values()))
    if (baseline and verdicts.get(layouts[0])) or count == len(layouts):
        notify(f"They reject your own layout too, so they are not trusted: {verdicts[layouts[0]]}")
        return request
    if unjudged := len(likeliest[MOST_CANDIDATES:]) + sum(x not in verdicts for x in layouts):
        notify(f"They left {counted(unjudged, 'layout')} unjudged. A trial shows an invalid one")
    if rejected:
        commonest = max(rejected, key=lambda reason: len(rejected[reason]))
        notify(f"They reject {count:,}, which are left out. The commonest reason: {commonest}")
    knobs = dict(spec.knobs)
    for (knob, value), pairs in probes.items():
        reasons = [verdicts.get(changed) for before, changed in pairs if not verdicts.get(before)]
        if reasons and all(reasons):
            notify(f"They reject {own_word(knob.name, value)}, which is left out: {reasons[0]}")
            others = (each for each in knobs[knob.name] or knob.values if each != value)
            knobs[knob.name] = tuple(others) or (knob.default,)
    changed = command.model_copy(update={"rejected": {k: tuple(v) for k, v in rejected.items()}})
    narrowed = {"trainer": changed, "knobs": spec.knobs.model_copy(update=knobs)}
    return request.model_copy(update={"spec": spec.model_copy(update=narrowed)})


def _probes(
    switches: Switches, layouts: Sequence[Layout]
) -> dict[tuple[Knob, Value], list[tuple[Layout, Layout]]]:
    """For each value that the user lacks, a few pairs of layouts: one without it, one with it."""
    found: defaultdict[tuple[Knob, Value], list[tuple[Layout, Layout]]] = defaultdict(list)
    for layout in layouts[:: -(-len(layouts) // _PROBED)]:
        started = switches.with_bundle(layout, switches.start) or layout
        for knob in switches.knobs:
            for value in switches.values(knob)[:_MOST_VALUES]:
                pairs, own = found[knob, value], switches.users.get(knob.name, knob.values[0])
                # Some need another switch first, which the starting bundle has.
                for base in (layout, started) if value != own and len(pairs) < _PAIRS else ():
                    before, after = (
                        switches.with_bundle(base, dict(base.own) | {knob.name: each})
                        for each in (own, value)
                    )
                    if before and after and before[knob] != value == after[knob]:
                        pairs.append((before, after))
                        break
    return found


def _candidate(launch: Launch, gpus: int) -> Candidate:
    """A launch's flags and variables, as the probe takes them."""
    words = launch.spelled(PurePath(), sys.executable)[len(launch.prefix) :]
    flags = [revealed(str(word), os.environ) for word in split_command(words)[1].words]
    env = {name: revealed(value, os.environ) for name, value in launch.env.items()}
    return flags, env | {"WORLD_SIZE": str(gpus)}
