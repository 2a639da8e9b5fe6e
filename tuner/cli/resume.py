import os

from tuner.cli import options


def resume(
    study: options.StudyArgument,
    trials: options.Trials = None,
    time: options.Time = None,
    gpu_hours: options.GpuHours = None,
    keep_going: options.KeepGoing = False,
    address: options.Address = None,
    parallel: options.Parallel = None,
    as_json: options.Json = False,
) -> None:
    """Continue a study with its stored settings."""
    from tuner.cli.searching import search
    from tuner.store.folder import StudyFolder

    folder = StudyFolder(study)
    job = folder.read_job()
    if address is None and "RAY_ADDRESS" not in os.environ:
        address = job.address
    changes = {
        "spec": job.spec.overridden(**options.budget(trials, time, gpu_hours, keep_going)),
        "address": address,
        "parallel": parallel or job.parallel,
        "gpus_per_node": job.hardware.gpus_per_node,
    }
    search(job.model_copy(update=changes), folder, as_json)
