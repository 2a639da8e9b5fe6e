"""A spec from a file or a preset, from a trainer's command, or from both."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.adapters.base import Description, Trainer
from tuner.adapters.builtin.trainer import BuiltinTrainer
from tuner.adapters.offers import Offer, Scope, offer_of
from tuner.adapters.pinning import on_resuming
from tuner.adapters.registry import (
    ANY_SCRIPT,
    FOR_ANY_MODEL,
    problem_of,
    recognised,
    trainer_named,
    trainer_of,
)
from tuner.command import deepspeed_json
from tuner.command.hiding import known_secrets, without_secrets
from tuner.command.line import CommandLine, parse_command
from tuner.command.secrets import NOT_STORED, REFERENCE
from tuner.errors import InputError
from tuner.knobs.switches import SWITCHES_BY_NAME
from tuner.profiling.settings import slow_settings
from tuner.space.enumeration import broken_rules, completed
from tuner.spec.document import Document
from tuner.spec.fields import split_words
from tuner.spec.job import USUAL_NODE
from tuner.spec.load import merged, read_spec
from tuner.spec.models.model import COST_ONLY, Model
from tuner.spec.schema import (
    ON_GPUS,
    RUN_SAMPLES,
    SET_FOR_EACH_RANK,
    STATES_MODEL,
    UNWATCHED,
    Launcher,
    Spec,
    Training,
)
from tuner.spec.validation import validated_spec

Content = dict[str, Any]
Asking = Callable[[Trainer, CommandLine], CommandLine]  # adds the trainer's answer
ASKED = "asked"  # a feature: the trainer answered, so it accepts the user's own command
_AFTER_A_WATCH = ("gbs", "knobs", "layouts", "baseline", "model", "precision")


def load_spec(
    source: str | None,
    command: Sequence[str] = (),
    gpus: int = 1,
    gbs: int | None = None,
    seq: int | None = None,
    asking: Asking | None = None,
    switches: Scope = "all",
    named: Mapping[str, str] | None = None,
    watched: Mapping[str, Any] | None = None,
) -> Spec:
    """The spec for a preset or file (`source`), a trainer's command, or both.

    `gbs` overrides the global batch, and `seq` the sequence length of the preset or file. With
    `asking`, a recognised trainer is run once to ask it about the job. A script has the settings
    that the user has `named`, and what was `watched` in its first launch.
    """
    if source is None and not command:
        raise InputError("give a preset or a spec file, or your trainer's command after `--`.")
    content, documents = read_spec(source, seq) if source is not None else ({}, [])
    if seq and source is None:
        raise InputError("--seq changes a spec or a preset. Set the length in the command itself.")
    if named:
        section = content.get("trainer", {})
        section = section if isinstance(section, dict) else {"command": section}
        content["trainer"] = merged(section, {"knobs": dict(named)})
    return spec_of(content, documents, command, gpus, gbs, asking, switches, watched)


def sketched_spec(
    kind: str | None, source: str, gpus: int, gbs: int | None, seq: int | None, switches: Scope
) -> Spec | None:
    """A preset's or a model's spec as that trainer would run it, for a plan with no command.

    With no `kind` it is Megatron-LM if the built-in trainer lacks the model, and else None.
    """
    content, documents = read_spec(source, seq)
    if kind and "trainer" in content:
        raise InputError(f"--trainer: {source} has a command of its own. Leave one of them out.")
    if "trainer" in content or "model" not in content:
        return None
    model = validated_spec(
        {**content, "gbs": 1, "knobs": {}, "baseline": None, "layouts": ()}, documents, ()
    ).model
    assert model is not None
    if kind == BuiltinTrainer.kind or not (kind or any(getattr(model, name) for name in COST_ONLY)):
        return None
    if (words := trainer_named(kind or FOR_ANY_MODEL).sketch(model)) is None:
        raise InputError(f"--trainer: {kind} has no usual command to plan by. Give yours.")
    if not (gbs or "gbs" in content):
        raise documents[0].error(None, "gbs: is missing. Set the global batch, or give --gbs N.")
    job: Content = {"baseline": None, **content, "trainer": {"command": list(words)}}
    spec = spec_of(job, documents, (), gpus, gbs, None, switches)
    notice = f"With no command, this plans for {shlex.join(words)}, with the model's flags"
    command = spec.command.model_copy(update={"notices": (notice,)})
    return spec.model_copy(update={"trainer": command})


def spec_of(
    content: Content,
    documents: list[Document],
    command: Sequence[str],
    gpus: int,
    gbs: int | None = None,
    asking: Asking | None = None,
    switches: Scope = "all",
    watched: Mapping[str, Any] | None = None,
) -> Spec:
    """The validated spec for a file's content and a trainer's command; either may be empty.

    `documents` give errors their file and line. Secrets move to this process's environment, from
    where ranks get them.
    """
    documents = documents or [Document(Path("the command"))]
    document = documents[0]
    content = content | ({"gbs": gbs} if gbs else {})
    section = content.get("trainer", {})
    if not isinstance(section, dict):
        section = {"command": section}
    if not (command or section):
        if "gbs" not in content and "model" in content:
            raise document.error(None, "gbs: is missing. Set the global batch, or give --gbs N.")
        return BuiltinTrainer().checked_spec(content, documents)
    # A folder that a file names is beside that file.
    beside = next((d.path.parent for d in documents if ("trainer", "directory") in d.lines), Path())
    directory = (beside / Path(str(section.get("directory", ""))).expanduser()).absolute()
    words = command or _words(section, "command", document)
    launcher = section.get("launcher")
    container = _words(launcher, "container", document) if isinstance(launcher, dict) else []
    line = parse_command(words, _words(section, "prefix", document), directory, container)
    listed = content.get("secrets", [])
    if (names := line.env.pop(NOT_STORED, "")) and isinstance(listed, list | tuple):
        content["secrets"] = [*listed, *(n for n in names.split(",") if n not in listed)]
    line_env = {name: value for name, value in line.env.items() if name not in SET_FOR_EACH_RANK}
    line.env.update(env if isinstance(env := content.get("env"), dict) else {})
    content = merged({"env": line_env}, content)
    trainer = trainer_named(str(section["kind"]).lower()) if "kind" in section else recognised(line)
    if isinstance(named := section.get("knobs"), dict):
        line = replace(line, named={str(knob): str(name) for knob, name in named.items()})
    if watched:
        trainer, line = ANY_SCRIPT, replace(line, answer=watched)
    elif asking:
        line = asking(trainer, replace(line, ranks=line.ranks or gpus))
    if not trainer.still_recognises(line):
        trainer, line = ANY_SCRIPT, replace(line, answer={})
    if line.named and trainer is not ANY_SCRIPT:
        raise InputError(f"--knob: tune knows the settings of {trainer.kind}. Leave it out.")
    found = trainer.describe(line, gpus)
    if UNWATCHED in found.features:  # these are read once the script has been watched
        content, gbs = {k: v for k, v in content.items() if k not in _AFTER_A_WATCH}, None
    offer = offer_of(trainer.own_knobs, found, content, switches)
    present = {k: v for k, v in found.values.items() if k not in SWITCHES_BY_NAME} | offer.on
    present = present if found.has_baseline else {}
    is_bare = line.launcher.model_copy(update={"container": ()}) == Launcher()
    features = {ASKED: line.answer, STATES_MODEL: "layers" in (found.model or ())}
    job_sizes = {"gbs": found.gbs, "ranks": line.ranks or gpus} if found.gbs else {}
    if found.run_samples and found.run_samples > 0:
        job_sizes[RUN_SAMPLES] = found.run_samples
    config = found.deepspeed_json
    if path := section.pop("deepspeed_config", None):
        config = deepspeed_json.read_deepspeed_json(directory / str(path))
    content["trainer"] = section | {
        "kind": trainer.kind,
        "command": line.command,
        "prefix": line.prefix,
        "launcher": (launcher or {}) if is_bare else line.launcher,
        "directory": str(line.directory),
        "present": {**present, "dp": None, "gbs": None} if present else None,
        "switches": offer.on,
        "offered": offer.offered,
        "features": (*found.features, *(name for name, is_so in features.items() if is_so)),
        "sizes": {**found.sizes, **job_sizes},
        "deepspeed_json": config,
        "fsdp_json": found.fsdp_json,
        "resolved": found.resolved.words,
        "config_digest": found.config_digest,
        "notices": tuple(found.notices),
        "unmodelled": tuple(found.unmodelled),
        "settings": found.settings,
        "watched": found.watched,
    }
    content = merged(_defaults(trainer, found, line, content, offer), content)
    if "gbs" not in content:
        raise InputError("the command does not give the global batch. Add --gbs N before `--`.")
    spec = validated_spec(content, documents, offer.knobs)
    for name in (knob.name for knob in offer.knobs if knob.name in spec.own_knobs):
        raise InputError(f"own_knobs.{name}: {trainer.kind} has it already. Set it under `knobs`.")
    _refuse_secrets_in(line, spec)
    spec = without_secrets(spec)
    _refuse_contradictions(spec, found)
    if spec.training != Training():
        raise InputError("training: is for the built-in trainer. Yours takes its own flags.")
    if command and not gbs and found.gbs not in (None, *spec.gbs):
        raise InputError(
            f"the command's global batch is {found.gbs}, and {spec.name}'s is {spec.gbs[0]}. "
            "Make them agree; for a search, --gbs goes over both."
        )
    # The command's own layout is the baseline, if the spec sets none and that can run.
    if "baseline" in spec.model_fields_set or not present or _why_no_baseline(spec, gpus):
        return spec
    return spec.model_copy(update={"baseline": spec.command.present})


def cautions(spec: Spec, gpus: int, device: str = "cuda") -> list[str]:
    """The warnings that a user should see before spending GPU time on a search."""
    missing = [path for path in spec.training.data or () if not _holds_tokens(path)]
    found = [f"training.data: {path} is not found on this machine" for path in missing]
    if not spec.command.sandbox:
        found.append("The sandbox is off, so trials may overwrite or delete your files")
    if dropped := spec.command.launcher.dropped:
        found.append(f"Neither trials nor the script take over {', '.join(dropped)}")
    searched = (k.name for k in trainer_of(spec).own_knobs if k.is_searched and k.level != "switch")
    if names := ", ".join(name for name in searched if not hasattr(spec.knobs, name)):
        found.append(f"This study began before tune searched {names}. A new --study does")
    if names := ", ".join(spec.command.unmodelled):
        found.append(f"The cost models do not know {names}. Nothing is predicted: trials decide")
    elif spec.model and spec.model.rough:
        found.append("The model is of a family that tune does not know, so predictions are rough")
    found += [x for x in spec.command.notices if device == "cuda" or not x.startswith(ON_GPUS)]
    found += slow_settings(spec, gpus)
    return [*filter(None, [_why_no_baseline(spec, gpus)]), *found, *on_resuming(spec, gpus)]


def _words(section: Content, key: str, document: Document) -> list[str]:
    """The words of `trainer.<key>`, which a spec gives as one line or as a list."""
    value = section.get(key, [])
    try:
        if isinstance(value, str):
            return split_words(value)
        if all(isinstance(word, str) for word in value) and isinstance(value, list):
            return value
        problem = "must be one line, or a list of words; quote a word that starts with {"
    except ValueError as error:
        problem = f"cannot be split into words ({str(error).lower()})"
    raise document.error(document.lines.get(("trainer", key)), f"trainer.{key}: {problem}.")


def _defaults(
    trainer: Trainer, found: Description, line: CommandLine, content: Content, offer: Offer
) -> Content:
    """The keys that the command implies, where the spec does not have them."""
    # Part of a model is of use only where the spec has the rest.
    has_model = bool(found.model and ("layers" in found.model or "model" in content))
    defaults = {
        "name": Path(line.program).name.removesuffix(".py")[:200],
        "model": dict(found.model or {}) if has_model else None,
        "gbs": found.gbs,
        "precision": found.precision,
        "knobs": offer.values,
        "mp_across_nodes": found.has_baseline and found.values.get("mp", 1) > USUAL_NODE,
        "trial": None if trainer.can_shorten else {"shorten": False},
    }
    return {key: value for key, value in defaults.items() if value is not None}


def _refuse_secrets_in(line: CommandLine, spec: Spec) -> None:
    """Refuses a secret in a flag, which `ps` shows. Libraries read it from a variable too."""
    value = line.flags.value("hub-token", "hf-token", "token", "*api-key", "*password")
    known = [*known_secrets(spec.secrets).values(), *spec.env.values()]
    if value is not None and value not in known and not REFERENCE.fullmatch(value):
        raise InputError(
            "the command holds a secret, which the study and the script would store. Put it in a "
            "variable before the command, as in HF_TOKEN=... python ..., and if the trainer needs "
            "the flag, give it {secret:HF_TOKEN}."
        )


def _refuse_contradictions(spec: Spec, found: Description) -> None:
    """Refuses a spec whose model or precision is not the command's, which decides what trains."""
    for name in ("layers", "hidden", "heads", "seq"):
        stated = (found.model or {}).get(name)
        if stated and isinstance(spec.model, Model) and getattr(spec.model, name) != stated:
            raise InputError(
                f"model.{name} is {getattr(spec.model, name)} in the spec and {stated} in the "
                "command. Remove it from one of them."
            )
    if found.precision and spec.precision != found.precision:
        raise InputError(f"precision: the command trains in {found.precision}. Set it there.")


def _holds_tokens(path: str) -> bool:
    """True if the path, or the index file `<path>.idx`, can be read."""
    return any(os.access(each, os.R_OK) for each in (path, f"{path}.idx"))


def _why_no_baseline(spec: Spec, gpus: int) -> str | None:
    """A notice, if the command's own layout cannot run on these devices."""
    present = spec.command.present
    if spec.baseline or not present:
        return None
    problem = problem_of(spec, gpus, gpus)
    broken = broken_rules(completed(present, problem), problem)
    return f"The command's own layout is left out, by {broken[0]}" if broken else None
