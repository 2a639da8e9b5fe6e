"""The spec that the arguments of `run`, `submit`, `init` and `plan` describe."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tuner.cli.display.prose import notify
from tuner.errors import InputError
from tuner.spec.job import Request
from tuner.spec.load import read_spec
from tuner.spec.schema import Spec
from tuner.store.folder import StudyFolder
from tuner.study.asking import with_answer
from tuner.study.judging import judged
from tuner.trainers import pinning
from tuner.trainers.hiding import SecretHider, known_secrets
from tuner.trainers.offers import Scope
from tuner.trainers.specs import load_spec


@dataclass(frozen=True)
class JobArguments:
    """What the user typed to say which job is to be tuned."""

    source: str | None
    command: Sequence[str]
    gpus: int
    gbs: int | None
    seq: int | None
    capture: bool
    allow_network: bool
    no_sandbox: bool
    no_ask: bool
    only: str | None
    keep_checkpoints: bool
    no_switches: bool
    device: str = "cuda"

    @property
    def scope(self) -> Scope:
        """Which of the trainer's switches are searched unasked."""
        return "none" if self.no_switches else "cpu" if self.device.lower() == "cpu" else "all"

    def spec(self, study: Path | None = None, *, may_resume: bool = False) -> Spec:
        """Captures, asks and pins as the arguments say. A study is captured only once."""
        if self.allow_network and not self.capture:
            raise InputError("--allow-network: is for a script under --capture. Leave it out.")
        name = self._script_name() if self.capture else None
        command = self._captured(name, study, may_resume=may_resume) if name else self.command
        sandbox = not self.no_sandbox
        asking = None if self.no_ask else partial(with_answer, notify=notify, sandbox=sandbox)
        spec = load_spec(self.source, command, self.gpus, self.gbs, self.seq, asking, self.scope)
        if name and spec.trainer:
            hider = SecretHider(known_secrets(spec.secrets))
            words = {"captured_from": hider.words(self.command), "captured": hider.words(command)}
            changes = {"name": name, "trainer": spec.trainer.model_copy(update=words)}
            spec = spec.model_copy(update=changes)
        return self.pinned(spec.sandboxed(sandbox))

    def pinned(self, spec: Spec) -> Spec:
        """The spec under --only and --keep-checkpoints."""
        if self.only is not None:
            names = self.only.lower().replace("-", "_").replace(",", " ").split()
            spec = pinning.only(spec, self.gpus, names or [""])
        return pinning.keeping_checkpoints(spec, self.gpus) if self.keep_checkpoints else spec

    def _script_name(self) -> str:
        """The spec's own name, or else the script's. It must be known before the script runs."""
        from tuner.trainers.capture.script import SCRIPTS

        named = self.source and read_spec(self.source, self.seq)[0].get("name")
        scripts = (Path(word).stem for word in self.command if Path(word).suffix in SCRIPTS)
        return str(named or next(scripts, "captured"))[:200]

    def _captured(self, name: str, study: Path | None, *, may_resume: bool) -> Sequence[str]:
        from tuner.trainers.capture.script import captured

        folder = StudyFolder(study) if study else StudyFolder.default_for(name, self.gpus)
        stored = folder.read_job().spec if may_resume and folder.holds_a_study() else None
        words = SecretHider(known_secrets(stored.secrets if stored else ())).words(self.command)
        if stored and stored.trainer and stored.trainer.captured_from == words:
            notify(
                "The script is not run again: this study has its command. A new --study captures"
            )
            return stored.trainer.captured
        how = {"sandbox": not self.no_sandbox, "allow_network": self.allow_network}
        return captured(self.command, self.gpus, notify, **how)


def with_verdicts(request: Request) -> Request:
    """The request without the layouts that its trainer's own checks reject."""
    return request.model_copy(update={"spec": judged(request, notify)})
