import os

from tuner.cli.options import Address, Json, KeepGoing, StudyArgument, Trials


def resume(
    study: StudyArgument,
    trials: Trials = None,
    keep_going: KeepGoing = False,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Continue a study with its stored settings."""
    from tuner.cli.searching import search
    from tuner.store.folder import StudyFolder

    folder = StudyFolder(study)
    job = folder.read_job()
    if address is None and "RAY_ADDRESS" not in os.environ:
        address = job.address
    changes = {
        "spec": job.spec.overridden(trials=trials, keep_going=keep_going),
        "address": address,
        "gpus_per_node": job.hardware.gpus_per_node,
    }
    search(job.model_copy(update=changes), folder, as_json)
