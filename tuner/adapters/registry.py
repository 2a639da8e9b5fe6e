"""The trainers, by kind."""

import re
from collections.abc import Iterator
from functools import partial

from tuner.adapters.base import Trainer
from tuner.adapters.builtin.trainer import BuiltinTrainer
from tuner.adapters.huggingface.trainer import HuggingFace
from tuner.adapters.megatron.lm import MegatronLM
from tuner.adapters.megatron.variants.bridge import Bridge
from tuner.adapters.megatron.variants.deepspeed import MegatronDeepSpeed
from tuner.adapters.megatron.variants.swift import SwiftMegatron
from tuner.adapters.placeholders import refuse_unused
from tuner.adapters.script.trainer import REFUSALS, Script
from tuner.adapters.template.trainer import Template
from tuner.adapters.torchtitan.trainer import Torchtitan
from tuner.command.line import CommandLine
from tuner.command.sources import sources_of
from tuner.errors import InputError, suggest
from tuner.knobs.knob import Knob
from tuner.knobs.layout import CORE, Layout
from tuner.knobs.switches import SWITCHES_BY_NAME
from tuner.space.rules import COMMON_RULES, Problem, Rule, switched_off
from tuner.spec.job import Job
from tuner.spec.schema import Spec

# In order of precedence: a command goes to the first trainer that recognises it.
_KNOWN = (SwiftMegatron(), Bridge(), Torchtitan(), HuggingFace(), MegatronDeepSpeed(), MegatronLM())
USERS_TRAINERS = (Template(_KNOWN), *_KNOWN)
ANY_SCRIPT = Script()  # takes what none of those does
# A script that imports Ray only in a function may not use it. If it does, the watch refuses it.
_RAY_DRIVER = re.compile(r"(?ms)^import ray\b.*\bray\.(init|get|remote)\b|^from ray\.train\b")
FOR_ANY_MODEL = MegatronLM.kind  # plans a model that the built-in trainer lacks


def trainer_named(kind: str) -> Trainer:
    """The trainer with this `trainer.kind`. An unknown kind is an input error."""
    kinds = {trainer.kind: trainer for trainer in (*USERS_TRAINERS, ANY_SCRIPT)}
    if kind not in kinds:
        raise InputError(f"trainer.kind: there is no {kind!r}. {suggest(kind, kinds)}")
    return kinds[kind]


def trainer_of(spec: Spec) -> Trainer:
    """The trainer of the spec's command, or the built-in one if it has no command."""
    return trainer_named(spec.trainer.kind) if spec.trainer else BuiltinTrainer()


def recognised(line: CommandLine) -> Trainer:
    """The first trainer that recognises the command. If none does, the error says what to do."""
    source = next(iter(sources_of(line).values()), "")
    is_one_process = line.launcher.name == "none" and not USERS_TRAINERS[0].recognises(line)
    if is_one_process and _RAY_DRIVER.search(source):
        raise InputError(f"{line.program} {REFUSALS['ray']}.")
    for trainer in USERS_TRAINERS if line.is_readable else USERS_TRAINERS[:1]:
        if trainer.recognises(line):
            return trainer
    if any(re.fullmatch(r"\{[a-z_]+\}", word) for word in line.command):
        return trainer_named(Template.kind)  # which names the misspelt placeholder
    if ANY_SCRIPT.recognises(line):
        return ANY_SCRIPT
    raise InputError(
        f"{' '.join(line.command[:2])} hides the trainer's flags. Give the trainer's own command; "
        "for a shell script, put --capture before the `--`. Or use the template form: write "
        "placeholders where the knobs go, as in\n"
        "  tune run --gpus 8 --gbs 256 -- ./train.sh --batch {mbs} --accumulate {micro_batches}\n"
        "The command then runs once for each rank. docs/trainers.md has the rest."
    )


def problem_of(spec: Spec, gpus: int, gpus_per_node: int) -> Problem:
    """The spec's search problem, under its trainer's knobs and rules."""
    refuse_unused(spec)
    trainer = trainer_of(spec)
    bound = trainer.knobs(spec)
    unbound = tuple(knob for knob in CORE if knob not in bound)
    off = [switched_off(knob, trainer.why_not(knob)) for knob in unbound]
    # A stored spec that lacks one of the trainer's knobs leaves it as the command has it.
    own = tuple(knob for knob in bound if knob not in CORE and hasattr(spec.knobs, knob.name))
    own = tuple(sorted(own, key=lambda knob: knob.level == "switch"))  # they are set last
    last = next(knob for knob in reversed((*CORE, *own)) if knob.level == "structure")
    rules = (*off, *trainer.rules(spec), *COMMON_RULES, *_rejections(spec, last))
    # A switch that is not searched keeps its default in the layout, whatever its flags say.
    rules = tuple(rule for rule in rules if rule.knob.level != "switch" or rule.knob in own)
    return Problem(spec, gpus, gpus_per_node, rules, own, unbound)


def problem_of_job(job: Job) -> Problem:
    """The search problem of the job's spec on the job's devices."""
    return problem_of(job.spec, job.gpus, job.hardware.gpus_per_node)


def _rejections(spec: Spec, last: Knob) -> Iterator[Rule]:
    """A rule for each reason that the trainer's own checks gave. `last` is the last knob set."""
    for reason, layouts in spec.command.rejected.items():
        why = reason.rstrip(".").replace("{", "{{").replace("}", "}}")
        holds = partial(_is_not_among, frozenset(layouts))
        yield Rule("trainer-accepts", last, holds, why, "Choose another layout")


def _is_not_among(names: frozenset[str], layout: Layout, problem: Problem) -> bool:
    return structure_name(layout) not in names


def structure_name(layout: Layout) -> str:
    """The layout's name without its switches, under which a rejection of it is kept."""
    own = tuple(pair for pair in layout.own if pair[0] not in SWITCHES_BY_NAME)
    return str(layout.with_own(own).effective())
