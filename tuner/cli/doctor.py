import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options

_PATIENCE_S = 120.0


def doctor(
    study: Annotated[
        Path, typer.Option(metavar="DIR", help="A study, or where one would go.")
    ] = Path("runs"),
    address: options.Address = None,
    device: options.Device = "cuda",
    as_json: options.Json = False,
) -> None:
    """Check the installation, the devices, the study folder and the cluster."""
    from tuner.doctor import examine
    from tuner.spec.job import Request
    from tuner.spec.schema import Spec, TrialLimits
    from tuner.store.folder import StudyFolder

    spec = Spec(name="doctor", gbs=(1,), trial=TrialLimits(startup_timeout=_PATIENCE_S))
    findings = []
    for found in examine(
        Request(spec=spec, gpus=1, device=device, address=address), StudyFolder(study)
    ):
        findings.append(found)
        if not as_json:
            typer.echo(f"{found.level:8}{found.check}: {found.detail}")
            if found.fix:
                typer.echo(f"{'':8}Fix: {found.fix}")
    if as_json:
        typer.echo(json.dumps({"findings": [asdict(found) for found in findings]}))
    if any(found.level == "error" for found in findings):
        raise typer.Exit(1)
