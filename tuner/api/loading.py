"""From a call's options to the spec and the request that they describe."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tuner.adapters import pinning
from tuner.adapters.offers import Scope
from tuner.adapters.specs import load_spec
from tuner.api.options import JobOptions, ResumeOptions, RunOptions
from tuner.command.hiding import SecretHider, known_secrets
from tuner.errors import InputError, Notify
from tuner.spec.job import Request
from tuner.spec.load import read_spec
from tuner.spec.schema import UNWATCHED, Spec
from tuner.store.folder import StudyFolder
from tuner.study.asking import with_answer


def request_of(options: RunOptions, notify: Notify) -> tuple[Request, StudyFolder]:
    """What `run` is asked to do, and the folder of its study."""
    for other in options.warm_start:
        StudyFolder(other).read_job()
    request = _request(options, spec_of(options, options.gpus, options.device, notify))
    folder = _folder_of(options, request.spec.name)
    if UNWATCHED in request.spec.command.features and folder.holds_a_study():
        own, stored = request.spec.command, folder.read_job().spec.command
        if stored.watched and stored.command == own.command:
            return reread(options, request, stored.watched), folder
    return request, folder


def reread(options: RunOptions, request: Request, watched: Mapping[str, Any]) -> Request:
    """The request for a script, now that it has been watched."""
    gpus, captured = options.gpus, request.spec.command.captured
    return _request(
        options, spec_of(options, gpus, options.device, lambda _: None, captured, watched)
    )


def _request(options: RunOptions, spec: Spec) -> Request:
    spec = _budgeted(spec, options)
    if UNWATCHED not in spec.command.features:
        spec = pinning.allowing(spec, options.gpus, options.allow)
    if options.rehearse is not None:
        spec = spec.with_limits(rehearse=options.rehearse)
    as_given = ("gpus", "device", "gpus_per_node", "sampler", "seed", "parallel", "address")
    return Request(
        spec=spec,
        memory_mib=options.memory,
        warm_start=tuple(dict.fromkeys(str(each.resolve()) for each in options.warm_start)),
        **{name: getattr(options, name) for name in as_given},
    )


def resumed(folder: StudyFolder, options: ResumeOptions) -> Request:
    """A study's stored request, but for the options that are given."""
    job = folder.read_job()
    spec = job.spec.sandboxed(False) if options.no_sandbox else job.spec
    changes = {
        "spec": _budgeted(pinning.allowing(spec, job.gpus, options.allow), options),
        "address": options.address or (None if "RAY_ADDRESS" in os.environ else job.address),
        "parallel": options.parallel or job.parallel,
        "gpus_per_node": job.hardware.gpus_per_node,
    }
    return job.model_copy(update=changes)


def _budgeted(spec: Spec, options: ResumeOptions) -> Spec:
    """The spec with the parts of its budget that the options give."""
    names = ("trials", "time", "gpu_hours", "tokens", "samples")
    limits = {name: getattr(options, name) for name in names}
    return spec.overridden(**limits, min_gain=0.0 if options.keep_going else None)


def spec_of(
    options: JobOptions,
    gpus: int,
    device: str,
    notify: Notify,
    captured: Sequence[str] = (),
    watched: Mapping[str, Any] | None = None,
) -> Spec:
    """Captures, asks and pins as the options say. What is `captured` is not run again."""
    if options.allow_network and not options.capture:
        raise InputError("--allow-network: is for a script under --capture. Leave it out.")
    if wrong := [each for each in options.knob if "=" not in each]:
        raise InputError(f"--knob: {wrong[0]!r} is not of the form KNOB=SETTING.")
    name = _script_name(options) if options.capture else None
    command: Sequence[str] = options.command
    if name:
        command = captured or _captured(options, name, gpus, notify)
    sandbox, scope = not options.no_sandbox, scope_of(options, device)
    asking = None if options.no_ask else partial(with_answer, notify=notify, sandbox=sandbox)
    named, sizes = dict(each.split("=", 1) for each in options.knob), (options.gbs, options.seq)
    spec = load_spec(options.spec, command, gpus, *sizes, asking, scope, named, watched)
    if name and spec.trainer:
        hider = SecretHider(known_secrets(spec.secrets))
        words = {"captured_from": hider.words(options.command), "captured": hider.words(command)}
        changes = {"name": name, "trainer": spec.trainer.model_copy(update=words)}
        spec = spec.model_copy(update=changes)
    spec = spec.sandboxed(sandbox)
    return spec if UNWATCHED in spec.command.features else pinned(spec, options, gpus)


def scope_of(options: JobOptions, device: str) -> Scope:
    """Which of the trainer's switches are searched unasked."""
    return "none" if options.no_switches else "cpu" if device == "cpu" else "all"


def pinned(spec: Spec, options: JobOptions, gpus: int) -> Spec:
    """The spec under --only and --keep-checkpoints."""
    if options.only is not None:
        names = options.only.replace(",", " ").split()
        spec = pinning.only(spec, gpus, names or [""])
    return pinning.keeping_checkpoints(spec, gpus) if options.keep_checkpoints else spec


@contextmanager
def keeping_variables() -> Iterator[None]:
    """Restores the caller's variables, as reading a command moves its secrets among them."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


def _folder_of(options: RunOptions, name: str) -> StudyFolder:
    if options.study:
        return StudyFolder(Path(options.study))
    return StudyFolder.default_for(name, options.gpus)


def _script_name(options: JobOptions) -> str:
    """The spec's own name, or else the script's. It must be known before the script runs."""
    from tuner.capture.script import SCRIPTS

    named = options.spec and read_spec(options.spec, options.seq)[0].get("name")
    scripts = (Path(word).stem for word in options.command if Path(word).suffix in SCRIPTS)
    return str(named or next(scripts, "captured"))[:200]


def _captured(options: JobOptions, name: str, gpus: int, notify: Notify) -> Sequence[str]:
    """The script's launch. A study is captured only once."""
    from tuner.capture.script import captured

    folder = _folder_of(options, name) if isinstance(options, RunOptions) else None
    stored = folder.read_job().spec if folder and folder.holds_a_study() else None
    words = SecretHider(known_secrets(stored.secrets if stored else ())).words(options.command)
    if stored and stored.trainer and stored.trainer.captured_from == words:
        notify("The script is not run again: this study has its command. A new --study captures")
        return stored.trainer.captured
    how = {"sandbox": not options.no_sandbox, "allow_network": options.allow_network}
    return captured(options.command, gpus, notify, **how)
