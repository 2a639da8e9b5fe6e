from pathlib import Path
from typing import Annotated, Literal

import typer

from tuner.cli import options


def run(
    spec: options.SpecArgument,
    gpus: options.Gpus,
    device: Annotated[
        Literal["cuda", "cpu"], typer.Option(case_sensitive=False, help="What each rank runs on.")
    ] = "cuda",
    memory: options.Memory = None,
    gbs: options.Gbs = None,
    trials: options.Trials = None,
    keep_going: options.KeepGoing = False,
    study: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: runs/<spec>-<N>gpu.")
    ] = None,
    address: options.Address = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: as many as the nodes allow.")
    ] = None,
    sampler: options.Sampler = "guided",
    seed: options.Seed = 0,
    warm_start: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Another study to learn from. May be repeated."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest layout. Continues the study if it exists."""
    from tuner.cli.searching import search
    from tuner.spec.job import Request
    from tuner.spec.load import load_spec
    from tuner.store.folder import StudyFolder

    for other in warm_start or ():
        StudyFolder(other).read_job()
    request = Request(
        spec=load_spec(spec).overridden(gbs=gbs, trials=trials, keep_going=keep_going),
        gpus=gpus,
        device=device,
        memory_mib=options.memory_mib(memory),
        gpus_per_node=gpus_per_node,
        sampler=sampler.lower(),
        seed=seed,
        address=address,
        warm_start=tuple(dict.fromkeys(str(other.resolve()) for other in warm_start or ())),
    )
    folder = StudyFolder(study) if study else StudyFolder.default_for(request.spec.name, gpus)
    search(request, folder, as_json)
