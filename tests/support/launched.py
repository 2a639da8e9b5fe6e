"""A trial's launch on two CPU ranks, with no Ray, and the steps that a rank reported or logged."""

from contextlib import closing
from functools import partial
from pathlib import Path

from tests.support.commands import Reading, write
from tests.support.ranks import Ranks
from tests.support.searches import run_search
from tuner.adapters.registry import trainer_of
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.trial.runner import TrialRunner
from tuner.logs.lines import Lines
from tuner.logs.readings import Step
from tuner.logs.reports import ProbedLog
from tuner.spec.job import Request
from tuner.store.folder import StudyFolder
from tuner.study.judging import assumed_job


def job_of(command):
    write({"spec.yaml": "trial: {steps: 3, max_steps: 3}"})
    spec = Reading.of(command, gpus=2, source="spec.yaml").spec
    return Reading(assumed_job(Request(spec=spec, gpus=2, device="cpu")))


def on_two_ranks(launch):
    with closing(Ranks(**launch.chosen_env, GLOO_SOCKET_IFNAME="lo")) as ranks:
        ended = ranks.run(2, launch, timeout_s=300)
    assert ended.statuses == {0: 0, 1: 0}, ended.text
    return ended


def lines_of(ended, rank):
    return list(Lines().feed(ended.logs[rank].encode()))


def steps_in(job, ended, rank):
    reader = ProbedLog(trainer_of(job.spec).reader(job.spec))
    readings = [each for report in ended.reports[rank] for each in reader.take(report)]
    readings += [each for line in lines_of(ended, rank) for each in reader.read(line)]
    return [each for each in readings if isinstance(each, Step)]


def study_on_ranks(job, ranks=1):
    """A whole study with real ranks and no Ray."""
    folder = StudyFolder(Path("study").absolute())
    with LocalGang(ranks=ranks) as gang:
        runner = TrialRunner(gang, trainer_of(job.spec), job, folder)
        run = partial(runner.run, on_step=lambda _: None)
        return run_search(job, run, with_terms=True)[0]
