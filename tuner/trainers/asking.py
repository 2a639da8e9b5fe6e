"""Asks a trainer about its job: runs it once, with the hook, on one process with no GPU."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from tuner.logs.failures import Classifier
from tuner.trainers.command import CommandLine, split_command
from tuner.trainers.flags import Flags
from tuner.trainers.launch import Launch
from tuner.trainers.placeholders import has_placeholder
from tuner.trainers.secrets import revealed, secret_values
from tuner.trainers.shell import NO_TRACKERS, without_job_step

LIMIT_S = 120  # for the trainer to start and to answer
JUDGE_S = 60  # more, for its verdicts on the candidates
_NOTHING_OUTSIDE = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
}
_NO_HOOK, _NO_LIBRARY = 71, 72
# Its arguments are the script's folder and a library. It runs none of the user's script.
_IS_READY = f"""
import importlib.util, sys
sys.path.insert(0, sys.argv[1])
has_library = importlib.util.find_spec(sys.argv[2]) is not None
sys.exit({_NO_HOOK} if "tune_hook" not in sys.modules else 0 if has_library else {_NO_LIBRARY})
"""
# A job may also start an older Python, such as its system's. There it gives way to the user's own.
_SITECUSTOMIZE = """import os, sys
if sys.version_info < (3, 8):
    sys.path.remove(os.path.dirname(__file__))
    ours = sys.modules.pop("sitecustomize")  # Python 2 clears a module that nothing holds
    import sitecustomize
else:
    import json, tune_hook
    tune_hook.start(json.loads({settings!r}))
"""
Candidate = tuple[Sequence[str], Mapping[str, str]]  # a command's flags and its variables


@dataclass(frozen=True)
class Question:
    """How to run a trainer so that it only answers."""

    family: str  # the hook's module for it
    library: str  # that the user's Python must have
    flags: Flags  # the user's, under a trial's guards
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    """What the hook reported, by name, and why it reported no more if it did not finish."""

    facts: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None


def hook_files(settings: Mapping[str, object]) -> dict[str, str]:
    """The files that load the hook with these settings, from a folder on PYTHONPATH."""
    start = _SITECUSTOMIZE.format(settings=json.dumps(settings))
    return {"sitecustomize.py": start, **_sources(settings.get("family"))}


@cache
def _sources(family: str | None) -> dict[str, str]:
    folder = Path(__file__).with_name("hook")
    paths = [folder / "__init__.py", folder / "trackers.py"]
    paths += sorted(folder.glob(f"{family}*.py")) if family else []
    return {f"tune_hook/{path.name}": path.read_text() for path in paths}


def why_not_asked(line: CommandLine) -> str | None:
    """The reason that this command cannot be run here to ask it, if one is plain to see."""
    if line.launcher.container:
        return "its container starts only inside a job"
    if any(map(has_placeholder, [*line.command, *line.env.values()])):
        return "its command has placeholders"
    is_missing = line.program.endswith(".py") and not line.located(line.program).is_file()
    return f"{line.program} is not on this machine" if is_missing and not line.prefix else None


def ask(line: CommandLine, question: Question, candidates: Sequence[Candidate] = ()) -> Answer:
    """Runs the user's script until the hook has answered, or for the time limit at most."""
    head, limit_s = split_command(line.command)[0], LIMIT_S + JUDGE_S * bool(candidates)
    with tempfile.TemporaryDirectory(prefix="tune-") as scratch:
        folder = Path(scratch)
        answers, output = folder / "answers.jsonl", folder / "output.log"
        settings = {"family": question.family, "answers": str(answers), "candidates": candidates}
        hook = hook_files(settings | {"limit_s": limit_s + 5, "judge_s": JUDGE_S})
        launch = Launch(
            (*head, *question.flags.words), files=question.files, prefix=line.prefix, hook=hook
        )
        env = {**without_job_step(os.environ), **line.env, **question.env}
        env = {
            k: revealed(v, os.environ) for k, v in (env | NO_TRACKERS | _NOTHING_OUTSIDE).items()
        }
        env |= launch.hook_env(folder, env)
        launch.write_files(folder, env)
        options = [word for word in head[:-1] if word != "-m"]
        beside = str(line.located(line.program).parent) if "-m" not in head else "."
        is_ready = [*line.prefix, *options, "-c", _IS_READY, beside, question.library]
        if status := _run(is_ready, line, env, output, limit_s):
            known = {_NO_HOOK: "the hook does not load in its Python"}
            known[_NO_LIBRARY] = f"its Python has no {question.library}"
            return Answer(problem=known.get(status) or _last_error(output, env))
        words = [revealed(word, env) for word in launch.spelled(folder, "")]
        status = _run(words, line, env, output, limit_s)
        lines = answers.read_text().split("\n")[:-1] if answers.exists() else []
        facts = {name: value for each in lines for name, value in json.loads(each).items()}
        if status is None:
            return Answer(facts, f"it took over {limit_s} s")
        if status:
            return Answer(facts, _last_error(output, env))
        return Answer(
            facts, None if facts else "it never reached the trainer that its flags suggest"
        )


def _run(
    words: Sequence[str], line: CommandLine, env: Mapping[str, str], output: Path, limit_s: float
) -> int | None:
    """Runs a command, then ends all that it started. Returns its status, or None if it ran late."""
    with output.open("wb") as log:
        try:
            process = subprocess.Popen(
                words,
                cwd=line.directory,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            log.write(f"cannot run {words[0]}: {error.strerror}".encode())
            return 127
    try:
        return process.wait(limit_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _last_error(output: Path, env: Mapping[str, str]) -> str:
    """The line of a failed run's output that best explains it, with no secret in it."""
    lines, classifier = output.read_text(errors="replace").splitlines()[-500:], Classifier()
    for each in lines:
        classifier.feed(0, each)
    cause = classifier.root_cause.line if classifier.root_cause else "".join(lines[-1:])
    for secret in secret_values(env, ()):
        cause = cause.replace(secret, "***")
    return f"it ended with `{cause[:300].strip()}`"
