"""Asks a trainer about its job: runs it once in the sandbox, with the probe and with no GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tuner.adapters.base import Question, Trainer
from tuner.adapters.placeholders import has_placeholder
from tuner.command.launch import Launch
from tuner.command.line import CommandLine, split_command
from tuner.command.outputs import outputs_in
from tuner.command.shell import NO_TRACKERS
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.trial.recorder import Recorder
from tuner.errors import InputError, Notify, Passing
from tuner.logs.formats.declared import Format
from tuner.sandbox.hold import NO_SANDBOX, Hold, kind_here
from tuner.spec.schema import TrialLimits

LIMIT_S = 120  # for the trainer to start and to answer
JUDGE_S = 60  # more, for its verdicts on the candidates
_NOTHING_OUTSIDE = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
}
_NO_PROBE, _NO_LIBRARY = 71, 72
# Its arguments are the script's folder and a library. It runs none of the user's script.
_IS_READY = f"""
import importlib.util, sys
sys.path.insert(0, sys.argv[1])
has_library = importlib.util.find_spec(sys.argv[2]) is not None
sys.exit({_NO_PROBE} if "tune_probe" not in sys.modules else 0 if has_library else {_NO_LIBRARY})
"""
Candidate = tuple[Sequence[str], Mapping[str, str]]  # a command's flags and its variables


@dataclass(frozen=True)
class Answer:
    """What the probe reported, by name, and why it reported no more if it did not finish."""

    facts: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None


def with_answer(
    trainer: Trainer, line: CommandLine, notify: Notify, sandbox: bool = True
) -> CommandLine:
    """The command with the trainer's answer about it, as far as the trainer can be asked."""
    if (question := trainer.question(line)) is None:
        return line
    if not (problem := _why_not_asked(line)):
        if sandbox and not kind_here():
            raise InputError(f"{NO_SANDBOX}. With --no-ask, only the flags are read here.")
        where = "in the sandbox" if sandbox else "in place"
        how = f"it runs once, with no GPU, {where} and for {LIMIT_S} s at most"
        notify(Passing(f"Asking {line.program} about the job ({how}; --no-ask prevents that)"))
        answer = ask(line, question, sandbox=sandbox)
        line, problem = replace(line, answer=answer.facts), answer.problem
    if problem:
        whole = "answered only in part" if line.answer else "could not be asked"
        notify(f"The trainer {whole}, as {problem}. The rest is read from its flags and files")
    return line


def _why_not_asked(line: CommandLine) -> str | None:
    """The reason that this command cannot be run here to ask it, if one is plain to see."""
    if line.launcher.container:
        return "its container starts only inside a job"
    if any(map(has_placeholder, [*line.command, *line.env.values()])):
        return "its command has placeholders"
    is_missing = line.program.endswith(".py") and not line.located(line.program).is_file()
    return f"{line.program} is not on this machine" if is_missing and not line.prefix else None


def ask(
    line: CommandLine,
    question: Question,
    candidates: Sequence[Candidate] = (),
    *,
    sandbox: bool = True,
) -> Answer:
    """Runs the user's script until the probe has answered, or for the time limit at most."""
    head, limit_s = split_command(line.command)[0], LIMIT_S + JUDGE_S * bool(candidates)
    settings = {"packages": question.packages, "to_judge": candidates, "judge_s": JUDGE_S}
    outputs = tuple(outputs_in(line.command, line.env))
    launch = Launch(
        (*head, *question.flags.words),
        {**line.env, **question.env, **NO_TRACKERS, **_NOTHING_OUTSIDE},
        question.files,
        prefix=line.prefix,
        directory=str(line.directory),
        probe={"asking": settings, question.instrument: {}},
        hold=Hold(outputs=outputs, fills_caches=False) if sandbox else None,
        is_alone=True,
    )
    options = [word for word in head[:-1] if word != "-m"]
    beside = str(line.located(line.program).parent) if "-m" not in head else "."
    is_ready = replace(launch, command=(*options, "-c", _IS_READY, beside, question.library))
    unready = {_NO_PROBE: "the probe does not load in its Python"}
    unready[_NO_LIBRARY] = f"its Python has no {question.library}"
    with LocalGang() as gang:
        # An empty format finds no step, so the time limit holds whatever a script prints.
        run = Recorder(gang, TrialLimits(startup_timeout=limit_s), Format)
        if run.run(is_ready):
            return Answer(problem=unready.get(run.statuses.get(0, 0)) or _problem(run, limit_s))
        run = Recorder(gang, TrialLimits(startup_timeout=limit_s), Format)
        run.run(launch)
    facts = {name: value for each in run.reports[0] for name, value in each["facts"].items()}
    if run.failure:
        return Answer(facts, _problem(run, limit_s))
    return Answer(facts, None if facts else "it never reached the trainer that its flags suggest")


def _problem(run: Recorder, limit_s: float) -> str:
    """Explains a failed run: by the best line of its output, or else by how it ended."""
    if run.lost:
        return run.lost.reason
    if not run.statuses:
        return f"it took over {limit_s} s"
    if found := run.classifier.root_cause:
        return f"it ended with `{found.line[:300].strip()}`"
    return run.classifier.with_last_words(0, f"it ended with status {run.statuses[0]}")
