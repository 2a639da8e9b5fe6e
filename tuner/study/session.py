"""One run of a study, from the request to the launch script.

A request is what the user asked for, and a job is a request with the hardware that was found.
`stored` is the job that an earlier run saved, once it has trials that new ones must compare with.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import psutil

from tuner.adapters.registry import problem_of, problem_of_job, trainer_of
from tuner.adapters.specs import cautions
from tuner.command.hiding import referenced_secrets
from tuner.dispatch.base import Dispatcher
from tuner.dispatch.ray.allocation import allocation_end
from tuner.dispatch.ray.cluster import allocation_of, cluster_address, connect
from tuner.errors import InputError, Passing, TuneError
from tuner.export.script import launch_script, trial_script
from tuner.rehearsal.launches import why_not
from tuner.rehearsal.rounds import RehearsingDispatcher, recall
from tuner.search.budget import LimitReachedError, TimeBudget, until
from tuner.search.loop import Search, SearchEnd
from tuner.search.running import BETWEEN_TRIALS, Event, Listener, Stage, TrialStarted
from tuner.search.sampling.samplers import check_sampler
from tuner.space.enumeration import enumerate_layouts
from tuner.spec.job import Hardware, Job, Request, node_size
from tuner.spec.schema import NEEDS_PROBE, UNWATCHED
from tuner.spec.units import counted
from tuner.store.compatibility import as_begun, refuse_changes
from tuner.store.files import write_atomically
from tuner.store.folder import StudyFolder
from tuner.store.imported import read_imported
from tuner.store.ledger import CostMeter, refuse_a_remote_writer
from tuner.store.rehearsals import drop_if_stale, read_rehearsals
from tuner.store.study import Study
from tuner.study.job_search import expected_cost, search_of
from tuner.study.telling import Summary
from tuner.study.watching import WATCHING, AfterAWatch, Reread, watch

if TYPE_CHECKING:
    from tuner.dispatch.ray.dispatcher import RayDispatcher
    from tuner.dispatch.survey import Survey

_BYTES_A_PARAMETER = 16  # weight, gradient and Adam's two moments, however they are spread


def run_study(
    request: Request,
    folder: StudyFolder,
    emit: Listener,
    began: float | None = None,
    reread: Reread | None = None,
) -> Summary:
    """Starts or continues the study in `folder`, and writes the best layout's launch script.

    Whatever can be refused without a cluster is refused before one is started. The budgets count
    from `began`, by `time.monotonic`. A script that has not been watched needs `reread`.
    """
    if UNWATCHED in request.spec.command.features and not reread:
        raise InputError("that script's knobs are not known yet. Give it a study of its own.")
    check_request(request)
    folder.refuse_if_taken()
    if str(folder.path.resolve()) in request.warm_start:
        raise InputError(f"--warm-start: {folder.path} is this study. Name another.")
    if names := ", ".join(referenced_secrets(request.spec)):
        emit(f"Secrets are not stored. To resume, and to run the script, set {names}")
    with folder.locked():
        refuse_a_remote_writer(folder)
        meter, study = CostMeter(folder), Study.open(folder) if folder.holds_a_study() else None
        # Until a trial has run or run out of memory, there is nothing for a change to spoil.
        has_verdicts = study and any(t.state in ("complete", "pruned") for t in study.trials())
        stored = folder.read_job() if has_verdicts else None
        if study and stored:
            request = as_begun(request, stored)
            search = _search_as_stored(request, stored, folder, study, meter)
            if isinstance(ending := search.next_proposal(), SearchEnd):  # so it needs no cluster
                return _conclude(search, folder, search.record(ending), emit)
        if request.spec.container and "SLURM_JOB_ID" not in os.environ:
            raise InputError(
                "srun --container-image works only in a Slurm job. Use `tune submit`, or salloc."
            )
        _check_secrets(request, emit, has_begun=stored is not None)
        ends_at = allocation_end()
        with meter.running(began), ExitStack() as stack:
            try:
                budget, seen = TimeBudget(request, meter, ends_at), None
                with until(budget.used_up):
                    on_cluster = _on_cluster(request, folder, meter, emit)
                    found, dispatcher = stack.enter_context(on_cluster)
                    if reread and UNWATCHED in request.spec.command.features:
                        job = Job.of(request, found.hardware)
                        _check_probe(job, emit)
                        emit(WATCHING)
                        seen = dispatcher.lend(partial(watch, job, budget.left_s / 2)).result()
                        check_request(request := reread(seen.facts))
                        dispatcher.request = request
            except LimitReachedError as limit:
                if not (study and stored):
                    raise TuneError(
                        f"time ran out while Ray started and the devices were checked: {limit}. "
                        "Run it again with more --time or --gpu-hours, or in a new allocation. "
                        "`tune doctor` checks the devices alone."
                    ) from None
                ending = search.record(search.cut_short(str(limit)))
                return _conclude(search, folder, ending, emit)
            job = _job_on(found.hardware, request, stored, folder, emit)
            _check_probe(job, emit)
            if study is None:
                enumerate_layouts(problem_of_job(job))  # an empty space leaves no folder behind
            drop_if_stale(folder, job)
            folder.write_job(job)
            time_budget = TimeBudget(job, meter, ends_at, found.took_s)
            study = study or Study.open(folder)
            search = search_of(job, study, emit, time_budget, read_imported(folder))
            recall(search, read_rehearsals(folder))
            _announce(search, job, folder, emit)
            trials: Dispatcher = RehearsingDispatcher(dispatcher, search, job, folder, emit)
            trials = AfterAWatch(trials, seen, job, folder) if seen else trials
            emit(BETWEEN_TRIALS)
            ending = search.run(trials, _writing_scripts(job, folder, emit))
            emit(Stage("giving the devices back"))
        return _conclude(search, folder, ending, emit)


def check_request(request: Request, *, is_elsewhere: bool = False) -> None:
    """Raises `InputError` for a request that cannot work, as far as shows without a cluster.

    `is_elsewhere` says that it will run on another machine, so this one's memory is no limit.
    """
    check_sampler(request.sampler)
    gpus, each = request.gpus, node_size(request.gpus, request.gpus_per_node, request.gpus)
    enumerate_layouts(problem_of(request.spec, gpus, each))
    if request.spec.budget.tokens and request.spec.budget.samples:
        raise InputError("--tokens and --samples both give the run's length. Remove one.")
    if request.spec.budget.tokens and request.spec.unit != "tokens":
        raise InputError("--tokens: the tokens in this job's samples are not known. Use --samples.")
    if request.memory_mib and request.spec.trainer:
        raise InputError("--memory can cap only the built-in trainer. Use the spec's `headroom`.")
    if request.spec.trial.rehearse is True and (reason := why_not(request.spec)):
        raise InputError(f"{reason}. Run it without --rehearse and trial.rehearse.")
    if request.spec.command.launcher.gpus_differ and request.device == "cuda":
        raise InputError(
            "deepspeed's --include or --exclude chooses GPUs node by node, and tune uses the same "
            "GPUs on every node. List them before the command, as in CUDA_VISIBLE_DEVICES=2,3."
        )
    is_local = not (is_elsewhere or cluster_address(request) or allocation_of(request))
    if (model := request.spec.model) and request.device == "cpu" and is_local:
        need_gib = model.parameters * _BYTES_A_PARAMETER / 2**30
        have_gib = psutil.virtual_memory().total / 2**30
        if need_gib > have_gib:
            raise InputError(
                f"{request.spec.name} needs over {need_gib:,.0f} GiB under any layout, and this "
                f"machine has {have_gib:,.0f} GiB. With --device cpu use a model such as gpt-tiny."
            )


def _check_secrets(request: Request, emit: Listener, *, has_begun: bool) -> None:
    """Raises `InputError` if a secret variable that the trainer needs is not set here.

    One that the spec only lists is needed once the study `has_begun`; until then it gets a notice.
    """
    # On the user's own Ray, the nodes may have the variables that the spec only lists.
    listed = () if cluster_address(request) else request.spec.secrets
    needed = [*referenced_secrets(request.spec), *(listed if has_begun else ())]
    if missing := ", ".join(dict.fromkeys(name for name in needed if name not in os.environ)):
        raise InputError(
            f"the trainer needs secrets that the study does not store. Set {missing} and run this "
            "again; an empty value will do where it needs none."
        )
    if unset := ", ".join(name for name in listed if name not in os.environ):
        emit(f"Listed in `secrets`, but not set: {unset}")


def _check_probe(job: Job, emit: Listener) -> None:
    """Says if the trials' probe did not load in the survey, and refuses a job that needs it."""
    if job.hardware.has_probe or not trainer_of(job.spec).needs_probe(job.spec):
        return
    cause = "tune's probe does not load in the trainer's Python"
    fix = "Let PYTHONPATH and the temporary folder through to it, and drop `python -I` or `-E`"
    if NEEDS_PROBE in job.spec.command.features:
        raise InputError(
            f"{cause}, and flags alone cannot keep this job's trials from your run. {fix}."
        )
    emit(f"{cause}, so trials run whole steps, timed more coarsely and slowly. {fix}")


def _search_as_stored(
    request: Request, stored: Job, folder: StudyFolder, study: Study, meter: CostMeter
) -> Search:
    """Builds the search on the study's stored hardware, and saves the request's changes."""
    each = request.gpus_per_node or stored.hardware.gpus_per_node
    job = Job.of(request, stored.hardware.model_copy(update={"gpus_per_node": each}))
    refuse_changes(folder, stored, job)
    time_budget = TimeBudget(job, meter, allocation_end())
    search = search_of(job, study, lambda _: None, time_budget, read_imported(folder))
    recall(search, read_rehearsals(folder))
    folder.write_job(job)
    return search


@contextmanager
def _on_cluster(
    request: Request, folder: StudyFolder, meter: CostMeter, emit: Listener
) -> Iterator[tuple["Survey", "RayDispatcher"]]:
    """Connects to Ray, reserves one trial's devices, and has the meter count those held.

    Yields the survey, which is what a survey found on them, and the dispatcher for the trials.
    """

    if allocation := allocation_of(request):  # its devices are paid for while Ray starts
        held = sum(share.gpus * len(share.hosts) for share in allocation.shares)
        meter.devices = lambda: max(held * (request.device == "cuda"), request.gpus)
    with connect(request, emit) as cluster:
        # This imports Ray, which must see the settings that `connect` made.
        from tuner.dispatch.ray.dispatcher import RayDispatcher

        trainer = trainer_of(request.spec)
        with closing(RayDispatcher(request, cluster, trainer, folder, emit)) as dispatcher:
            paid_for = sum(cluster.devices) if cluster.is_allocation else 0
            meter.devices = lambda: max(paid_for, dispatcher.devices())
            emit(Passing("Reserving the devices, checking their installation and timing them"))
            yield dispatcher.survey(), dispatcher
            meter.read()  # while the devices are still held


def _job_on(
    hardware: Hardware, request: Request, stored: Job | None, folder: StudyFolder, emit: Listener
) -> Job:
    """Joins the request with the hardware found, refusing changes that spoil a stored study."""
    if stored is None:
        return Job.of(request, hardware)
    # A study keeps its first timing of the devices, so that a resume changes no proposal.
    profile = stored.hardware.profile or hardware.profile
    job = Job.of(request, hardware.model_copy(update={"profile": profile}))
    refuse_changes(folder, stored, job)
    if stored.hardware.software != hardware.software:
        emit("The trainer's software has changed; earlier trials ran on another build")
    return job


def _announce(search: Search, job: Job, folder: StudyFolder, emit: Listener) -> None:
    """Tells the user what is being tuned, the spec's cautions, and the budget."""
    devices = f"{job.gpus} x {job.hardware.name}"
    devices += f", {job.hardware.gpus_per_node} to a node" * (job.nodes > 1)
    space = f"{counted(len(search.pool.space), 'layout')}, study {folder.path}"
    emit(f"Tuning {job.spec.name} in {job.precision} on {devices}: {space}")
    for notice in cautions(job.spec, job.gpus, job.device):
        emit(notice)
    emit(str(search.time_budget))
    if not search.study.trials() and (cost := expected_cost(job, search)):
        emit(cost)


def _writing_scripts(job: Job, folder: StudyFolder, emit: Listener) -> Listener:
    """Wraps `emit` to write each trial's script before it."""

    def listen(event: Event) -> None:
        if isinstance(event, TrialStarted):
            folder.keep_reserve()
            script = trial_script(job, event.trial, event.terms.purpose)
            folder.trial(event.trial.number).mkdir(parents=True, exist_ok=True)
            write_atomically(folder.trial(event.trial.number) / "trial.sh", script, executable=True)
        emit(event)

    return listen


def _conclude(search: Search, folder: StudyFolder, ending: SearchEnd, emit: Listener) -> Summary:
    """Ranks the trials, writes any best one's launch script, and says why the search ended."""
    assert search.ranking_of is not None
    ranking = search.ranking_of(search.study.trials())
    if ranking.best and (moved := folder.write_script(launch_script(ranking, ranking.best))):
        emit(f"The launch script had been edited; that version is now {moved}")
    summary = Summary(ranking, ending)
    emit(str(summary))
    return summary
