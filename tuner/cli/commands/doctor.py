import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tuner.cli import options
from tuner.errors import InputError

if TYPE_CHECKING:
    from tuner.doctor.finding import Finding

_PATIENCE_S = 120.0


def doctor(
    study: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A study, or where one would go. Default: runs."),
    ] = None,
    address: options.Address = None,
    device: Annotated[
        Literal["cuda", "cpu"] | None,
        typer.Option(
            case_sensitive=False,
            help="What each rank runs on. Default: cuda; with --deep and no GPU, cpu.",
        ),
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="Check the torch of your trainer's Python.")
    ] = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Prove this machine with real runs. It takes minutes.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check the installation, the devices, the study folder and the cluster."""
    from tuner.spec.job import Request
    from tuner.spec.schema import Spec, TrialLimits

    spec = Spec(name="doctor", gbs=(1,), trial=TrialLimits(startup_timeout=_PATIENCE_S))
    request = Request(spec=spec, gpus=1, device=device or "cuda", address=address)
    checks: Iterator[Finding]
    if deep:
        if study or python or address not in (None, "local"):
            raise InputError(
                "--deep trains on this machine, in this Python, and keeps no study. "
                "Run it on a node, without --address, --python and --study."
            )
        from tuner.doctor.deep.checks import examine_deeply

        checks = examine_deeply(request, may_use_cpu=device is None)
    else:
        from tuner.doctor.checks import examine
        from tuner.store.folder import StudyFolder

        checks = examine(request, StudyFolder(study or Path("runs")), python and _found(python))
    if deep and not as_json:
        typer.echo(f"{_row('check', 'result', 'detail')}\n{_row('-' * 15, '-' * 7, '-' * 6)}")
    findings = []
    for found in checks:
        findings.append(found)
        if not as_json:
            typer.echo(_as_row(found) if deep else _as_lines(found))
    if as_json:
        typer.echo(json.dumps({"findings": [asdict(found) for found in findings]}))
    if any(found.level == "error" for found in findings):
        raise typer.Exit(1)


def _found(python: str) -> str:
    from tuner.trainers.command import is_python

    path = shutil.which(python)
    if path is None or not is_python(path):
        raise InputError(f"--python: {python} is no Python. Give a path such as venv/bin/python.")
    return str(Path(path).absolute())  # not resolved, as a venv's is a link


def _as_lines(found: "Finding") -> str:
    fix = f"\n{'':8}Fix: {found.fix}" if found.fix else ""
    return f"{found.level:8}{found.check}: {found.detail}{fix}"


def _as_row(found: "Finding") -> str:
    fix = f". Fix: {found.fix}" if found.fix else ""
    return _row(found.check, found.level, found.detail.rstrip(".") + fix)


def _row(check: str, level: str, detail: str) -> str:
    """Markdown, a row at a time, so that a run which is cut short still leaves a table."""
    detail = detail.replace("|", r"\|")
    return f"| {check:15} | {level:7} | {detail} |"
