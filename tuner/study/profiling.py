"""`tune profile` on a command: one launch of the user's own job, with a few steps traced."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tuner.adapters.registry import ANY_SCRIPT, problem_of_job
from tuner.adapters.script.finding import Watched
from tuner.adapters.specs import spec_of
from tuner.command.line import parse_command
from tuner.dispatch.gang import Gang, LocalGang
from tuner.dispatch.node.gpus import offered_gpus
from tuner.dispatch.ray.cluster import allocation_of, cluster_address, connect
from tuner.dispatch.trial.fingerprint import Ranks
from tuner.dispatch.trial.runner import with_checks
from tuner.dispatch.trial.supervise import Supervisor
from tuner.dispatch.trial.trial_logs import TrialLogs, log_name
from tuner.errors import InputError, Notify, Passing, TuneError
from tuner.logs.formats.declared import Format
from tuner.logs.readings import JobReport, Reading
from tuner.profiling.findings import of_a_launch
from tuner.profiling.settings import slow_settings
from tuner.records import Checks, StepProfile
from tuner.space.enumeration import baseline_of
from tuner.spec.job import Job, Request
from tuner.spec.schema import Setting
from tuner.spec.units import counted
from tuner.store.folder import StudyFolder
from tuner.study.judging import assumed_job
from tuner.study.watching import refuse_unseen

_TRACED_AFTER = 5  # steps, once it has warmed up and compiled
# It runs for this many plain steps, to see the loader's queue drain and some saves; or this long.
_STEPS, _SECONDS = 100, 20


def profile_command(
    command: Sequence[str], asked: dict[str, object], sandbox: bool, notify: Notify
) -> tuple[StepProfile, dict[str, Setting]]:
    """Returns the profile, and the job's own settings by knob. `asked` goes to `Request`."""
    line, gpus = parse_command(command, (), Path().absolute(), ()), asked["gpus"]
    assert isinstance(gpus, int)
    if not ANY_SCRIPT.recognises(line):
        raise InputError(f"{command[0]} hides the trainer. Give the Python command that it runs.")
    spec = spec_of({"trainer": {"kind": ANY_SCRIPT.kind}}, [], command, gpus).sandboxed(sandbox)
    request = Request.model_validate({**asked, "spec": spec})
    for notice in slow_settings(spec, gpus):
        notify(notice)
    notify(Passing(f"Running {line.program} once, {'in the sandbox' if sandbox else 'in place'}"))
    with TemporaryDirectory(prefix="tune-") as scratch:
        ranks = _on_devices(request, Path(scratch), notify)
    if (profile := of_a_launch(ranks.having("timers"))) is None:
        raise TuneError(f"{line.program} ended after too few steps to profile. Let it run ten.")
    return profile, Watched(replace(line, answer=ranks.watched), {}).settings


def _on_devices(request: Request, scratch: Path, notify: Notify) -> Ranks:
    """Runs it here, or through Ray on a cluster or an allocation."""
    if not (cluster_address(request) or allocation_of(request)):
        gpus = offered_gpus(request.gpu_ids)[: request.gpus] if request.device == "cuda" else []
        if request.device == "cuda" and len(gpus) < request.gpus:
            raise InputError(
                f"this machine has {len(gpus)} of the {counted(request.gpus, 'GPU')}. Give "
                "--address, run it in an allocation, or pass --device cpu."
            )
        job = assumed_job(request.model_copy(update={"gpus_per_node": request.gpus}))
        with LocalGang(gpus, request.gpus) as gang:
            return _launched(job, scratch, gang)
    with connect(request, notify) as cluster:
        # This imports Ray, which must see the settings that `connect` made.
        from tuner.dispatch.ray.dispatcher import RayDispatcher

        folder = StudyFolder(scratch)
        with closing(RayDispatcher(request, cluster, ANY_SCRIPT, folder, notify)) as dispatcher:
            job = Job.of(request, dispatcher.survey().hardware)
            return dispatcher.lend(partial(_launched, job, scratch)).result()


def _launched(job: Job, scratch: Path, gang: Gang) -> Ranks:
    layout, ranks, logs = baseline_of(problem_of_job(job)), Ranks(), TrialLogs(scratch)
    assert layout is not None
    launch = with_checks(ANY_SCRIPT.launch(job, layout, "confirm"), job, Checks())
    launch = replace(launch, probe={**(launch.probe or {}), "profile": {"at": _TRACED_AFTER}})

    def take(rank: int, reading: Reading) -> None:
        if isinstance(reading, JobReport):
            ranks.take(rank, reading.fields)

    def has_enough() -> bool:
        done = [(each["steps"], each["timers"]["step"]) for each in ranks.having("trace")]
        return len(done) == job.gpus and all(n >= _STEPS or n * s > _SECONDS for n, s in done)

    failure = Supervisor(gang, Format, job.spec.trial, logs, take).run(launch, has_enough)
    logs.close(cited_rank=failure.rank if failure else 0)
    if failure or "ranks" not in ranks.watched:
        cause = failure.cause if failure else "status 0"
        log = scratch / log_name(failure.rank if failure else 0)
        refuse_unseen(job, ranks.watched, cause, log.read_bytes() if log.exists() else b"")
    return ranks
