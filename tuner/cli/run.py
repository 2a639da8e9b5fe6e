from pathlib import Path
from typing import Annotated, Literal

import typer

from tuner.cli.options import Address, Json, Trials
from tuner.errors import InputError
from tuner.spec.units import parse_size_mib


def run(
    spec: Annotated[str, typer.Argument(metavar="SPEC", help="A preset, or a YAML file.")],
    gpus: Annotated[int, typer.Option(min=1, max=2**20, metavar="N", help="Devices to train on.")],
    device: Annotated[
        Literal["cuda", "cpu"], typer.Option(case_sensitive=False, help="What each rank runs on.")
    ] = "cuda",
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Cap each rank's memory, as in 16GiB.")
    ] = None,
    gbs: Annotated[
        int | None,
        typer.Option(min=1, max=2**24, metavar="N", help="The global batch, over the spec's."),
    ] = None,
    trials: Trials = None,
    study: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: runs/<spec>-<N>gpu.")
    ] = None,
    address: Address = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: as many as the nodes allow.")
    ] = None,
    sampler: Annotated[str, typer.Option(metavar="NAME", help="tpe, random or grid.")] = "tpe",
    seed: Annotated[int, typer.Option(metavar="N", help="For the sampler.")] = 0,
    as_json: Json = False,
) -> None:
    """Search for the fastest layout. Continues the study if it exists."""
    from tuner.cli.searching import search
    from tuner.spec.job import Request
    from tuner.spec.load import load_spec
    from tuner.store.folder import StudyFolder

    try:
        memory_mib = None if memory is None else parse_size_mib(memory)
    except ValueError as error:
        raise InputError(f"--memory: {error}.") from None
    request = Request(
        spec=load_spec(spec).overridden(gbs=gbs, trials=trials),
        gpus=gpus,
        device=device,
        memory_mib=memory_mib,
        gpus_per_node=gpus_per_node,
        sampler=sampler.lower(),
        seed=seed,
        address=address,
    )
    folder = StudyFolder(study) if study else StudyFolder.default_for(request.spec.name, gpus)
    search(request, folder, as_json)
