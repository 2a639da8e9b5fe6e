"""One run of a study, from the request to the launch script."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from tuner.dispatch.base import Dispatcher
from tuner.dispatch.cluster import cluster_address, connect
from tuner.dispatch.placement import ranks_per_node
from tuner.errors import InputError
from tuner.export.script import launch_script, trial_script
from tuner.job_search import search_of
from tuner.loop import Ending, Event, Listener, Notice, TrialStarted
from tuner.results.standings import Standings
from tuner.search.samplers import check_sampler
from tuner.space.enumeration import enumerate_layouts
from tuner.spec.job import Job, Request, node_size
from tuner.spec.profile import Profile
from tuner.store.compatibility import refuse_changes
from tuner.store.files import write_atomically
from tuner.store.folder import StudyFolder
from tuner.store.study import Study
from tuner.trainers.registry import problem_of, problem_of_job, trainer_of
from tuner.trainers.specs import why_no_baseline

_BYTES_A_PARAMETER = 16  # weight, gradient and Adam's two moments, however they are spread


@dataclass(frozen=True)
class Summary:
    standings: Standings
    ending: Ending


def run_study(request: Request, folder: StudyFolder, emit: Listener) -> Summary:
    """Whatever can be refused without a cluster is refused before one is started."""
    check_request(request)
    folder.refuse_if_taken()
    if str(folder.path.resolve()) in request.warm_start:
        raise InputError(f"--warm-start: {folder.path} is this study. Name another.")
    if not folder.holds_a_study():
        with _on_cluster(request, folder, None, emit) as (job, dispatcher):
            enumerate_layouts(problem_of_job(job))  # an empty space leaves no folder behind
            with folder.locked():
                return _search(job, folder, dispatcher, emit)
    with folder.locked():
        if summary := _if_finished(request, folder, emit):
            return summary
        with _on_cluster(request, folder, _measured_profile(folder), emit) as (job, dispatcher):
            return _search(job, folder, dispatcher, emit)


def check_request(request: Request) -> None:
    check_sampler(request.sampler)
    gpus, each = request.gpus, node_size(request.gpus, request.gpus_per_node, request.gpus)
    enumerate_layouts(problem_of(request.spec, gpus, each))
    if request.memory_mib and request.spec.trainer:
        raise InputError("--memory can cap only the built-in trainer. Use the spec's `headroom`.")
    if (model := request.spec.model) and request.device == "cpu" and not cluster_address(request):
        need_gib = model.parameters * _BYTES_A_PARAMETER / 2**30
        have_gib = psutil.virtual_memory().total / 2**30
        if need_gib > have_gib:
            raise InputError(
                f"{request.spec.name} needs over {need_gib:,.0f} GiB under any layout, and this "
                f"machine has {have_gib:,.0f} GiB. With --device cpu use a model such as gpt-tiny."
            )


def _if_finished(request: Request, folder: StudyFolder, emit: Listener) -> Summary | None:
    """A study with nothing left to try needs no cluster."""
    stored, study = folder.read_job(), Study.open(folder)
    if not _has_verdicts(study):
        return None
    each = request.gpus_per_node or stored.hardware.gpus_per_node
    job = Job.of(request, stored.hardware.model_copy(update={"gpus_per_node": each}))
    refuse_changes(folder, stored, job)
    move = search_of(job, study, lambda _: None).next_move()
    if not isinstance(move, Ending):
        return None
    folder.write_job(job)
    return _conclude(job, folder, study, move, emit)


def _measured_profile(folder: StudyFolder) -> Profile | None:
    """A study keeps its first timing of the devices, so that a resume changes no proposal."""
    return folder.read_job().hardware.profile if _has_verdicts(Study.open(folder)) else None


@contextmanager
def _on_cluster(
    request: Request, folder: StudyFolder, profile: Profile | None, emit: Listener
) -> Iterator[tuple[Job, Dispatcher]]:
    address = cluster_address(request)
    emit(Notice(f"Joining Ray at {address}" if address else "Starting a private Ray on loopback"))
    with connect(request) as cluster:
        # These import Ray, which must see the settings that `connect` made.
        from tuner.dispatch.gang import Gang
        from tuner.dispatch.ray_dispatcher import RayDispatcher
        from tuner.dispatch.survey import survey

        gang = Gang(request, cluster, ranks_per_node(request, cluster))
        try:
            emit(Notice("Reserving the devices, checking their installation and timing them"))
            found = survey(gang, trainer_of(request.spec), request)
            job = Job.of(request, found.model_copy(update={"profile": profile or found.profile}))
            yield job, RayDispatcher(gang, trainer_of(job.spec), job, folder)
        finally:
            gang.release()


def _search(job: Job, folder: StudyFolder, dispatcher: Dispatcher, emit: Listener) -> Summary:
    if folder.holds_a_study() and _has_verdicts(Study.open(folder)):
        stored = folder.read_job()
        refuse_changes(folder, stored, job)
        if stored.hardware.software != job.hardware.software:
            emit(Notice("The trainer's software has changed; earlier trials ran on another build"))
    folder.write_job(job)
    study = Study.open(folder)
    search = search_of(job, study, emit)
    if notice := why_no_baseline(job.spec, job.gpus):
        emit(Notice(notice))
    emit(
        Notice(
            f"Tuning {job.spec.name} in {job.precision} on {job.gpus} x {job.hardware.name}, "
            f"{job.hardware.gpus_per_node} to a node: {len(search.pool.space)} layouts, "
            f"up to {job.spec.budget.trials} trials, study {folder.path}"
        )
    )

    def keep_command(event: Event) -> None:
        if isinstance(event, TrialStarted):
            script = trial_script(job, event.trial)
            folder.trial(event.trial.number).mkdir(parents=True, exist_ok=True)
            write_atomically(folder.trial(event.trial.number) / "trial.sh", script, executable=True)
        emit(event)

    return _conclude(job, folder, study, search.run(dispatcher, keep_command), emit)


def _has_verdicts(study: Study) -> bool:
    """Until a trial has run or run out of memory, there is nothing for a change to spoil."""
    return any(trial.state in ("complete", "pruned") for trial in study.trials())


def _conclude(
    job: Job, folder: StudyFolder, study: Study, ending: Ending, emit: Listener
) -> Summary:
    standings = Standings(job, tuple(study.trials()))
    if best := standings.best:
        script = launch_script(standings, best)
        if moved := folder.write_script(script):
            emit(Notice(f"The launch script had been edited; that version is now {moved}"))
    return Summary(standings, ending)
