"""Real trials of layouts that a benchmark chooses, on CPU ranks that start warm."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from tuner.adapters.base import Purpose, Trainer
from tuner.adapters.builtin.trainer import BuiltinTrainer
from tuner.adapters.specs import load_spec
from tuner.command.launch import Launch
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.survey import survey
from tuner.dispatch.trial.runner import TrialRunner
from tuner.knobs.layout import Layout
from tuner.measure.rule import Terms
from tuner.records import Measurement, Trial
from tuner.spec.job import Job, Request
from tuner.spec.schema import Spec
from tuner.store.folder import StudyFolder
from tuner.study.judging import assumed_job

Measure = Callable[[Spec, Layout], Measurement]


class PinnedTrainer(BuiltinTrainer):
    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        launch = super().launch(job, layout, purpose)
        command = tuple("_pinned_rank" if word == "trials" else word for word in launch.command)
        env = {**launch.env, "PYTHONPATH": str(Path(__file__).parent)}
        return replace(launch, command=command, env=env)


def tiny_spec(**changes: object) -> Spec:
    """gpt-tiny, with a section's keys or a value replaced."""
    content = load_spec("gpt-tiny").model_dump()
    for key, value in changes.items():
        content[key] = (content[key] or {}) | value if isinstance(value, dict) else value
    return Spec.model_validate(content)


def cpu_job(spec: Spec, ranks: int, *, shorten: bool) -> Job:
    """The spec's job on CPU ranks, with short or whole steps in its search trials."""
    limits = spec.trial.model_copy(update={"shorten": shorten})
    request = Request(spec=spec.model_copy(update={"trial": limits}), gpus=ranks, device="cpu")
    return assumed_job(request)


@contextmanager
def cpu_ranks(ranks: int, trainer: Trainer, surveyed: Spec | None = None) -> Iterator[Measure]:
    request = Request(spec=surveyed or tiny_spec(), gpus=ranks, device="cpu")
    numbers = count()
    with LocalGang(ranks=ranks) as gang, tempfile.TemporaryDirectory() as scratch:
        hardware = survey(gang, trainer, request).hardware

        def measure(spec: Spec, layout: Layout) -> Measurement:
            job = Job.of(request.model_copy(update={"spec": spec}), hardware)
            runner = TrialRunner(gang, trainer, job, StudyFolder(Path(scratch)))
            result = runner.run(Trial(next(numbers), layout, None), Terms(), lambda _: None)
            if result.measurement is None:
                raise SystemExit(f"{layout} failed: {result.cause}")
            return result.measurement

        yield measure
