from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options


def run(
    context: typer.Context,
    gpus: options.Gpus,
    spec: options.OptionalSpec = None,
    device: options.Device = "cuda",
    memory: options.Memory = None,
    gbs: options.Gbs = None,
    seq: options.Seq = None,
    trials: options.Trials = None,
    time: options.Time = None,
    gpu_hours: options.GpuHours = None,
    keep_going: options.KeepGoing = False,
    study: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: runs/<spec>-<N>gpu.")
    ] = None,
    address: options.Address = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: as many as the nodes allow.")
    ] = None,
    parallel: options.Parallel = None,
    sampler: options.Sampler = "guided",
    seed: options.Seed = 0,
    warm_start: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Another study to learn from. May be repeated."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print each layout's command, and run nothing.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest layout. Continues the study if it exists."""
    from tuner.cli.dry_run import show_commands
    from tuner.cli.searching import search
    from tuner.spec.job import Request
    from tuner.store.folder import StudyFolder
    from tuner.trainers.specs import load_spec

    for other in warm_start or ():
        StudyFolder(other).read_job()
    loaded = load_spec(spec, options.trainers_command(context), gpus, gbs, seq)
    request = Request(
        spec=loaded.overridden(**options.budget(trials, time, gpu_hours, keep_going)),
        gpus=gpus,
        device=device,
        memory_mib=options.memory_mib(memory),
        gpus_per_node=gpus_per_node,
        sampler=sampler.lower(),
        seed=seed,
        parallel=parallel,
        address=address,
        warm_start=tuple(dict.fromkeys(str(other.resolve()) for other in warm_start or ())),
    )
    if dry_run:
        show_commands(request, as_json)
        return
    folder = StudyFolder(study) if study else StudyFolder.default_for(request.spec.name, gpus)
    (context.obj or search)(request, folder, as_json)  # `submit` takes the request in its place
