"""The command that checks an installation."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import typer

from tuner.api.declaring import CHECKS, CLUSTER
from tuner.api.options import RunOptions, lower
from tuner.cli.display.console import say
from tuner.cli.options import JSON
from tuner.errors import InputError

if TYPE_CHECKING:
    from tuner.doctor.finding import Finding

_STARTUP_TIMEOUT_S = 120.0


def _python_path(python: str) -> str:
    """Parses the name of an interpreter into its absolute path."""
    from tuner.command.line import is_python

    path = shutil.which(python)
    if path is None or not is_python(path):
        raise ValueError(f"{python} is no Python. Give a path such as venv/bin/python")
    return str(Path(path).absolute())  # not resolved: a venv's Python is a symlink


def doctor(
    study: Path | None = CHECKS.option(
        "DIR", "Check this study, or where one would go. Default: runs."
    ),
    python: str | None = CHECKS.option(
        "PATH", "Check the torch of your trainer's Python. Default: tune's own.", parse=_python_path
    ),
    deep: bool = CHECKS.flag(
        "Prove this machine with real training runs, which take minutes, and print a Markdown "
        "table. It takes no --study, --python or --address."
    ),
    device: Literal["cuda", "cpu"] | None = CLUSTER.option(
        "cuda|cpu",
        "Check ranks on GPUs, or on CPU. Default: cuda; with --deep and no GPU, cpu.",
        parse=lower,
    ),
    address: str | None = RunOptions.address,
    as_json: bool = JSON,
) -> None:
    """Check the installation, the devices, the study folder and the cluster.

    It exits with 1 if it finds an error.
    """
    from tuner.spec.job import Request
    from tuner.spec.schema import Spec, TrialLimits

    spec = Spec(name="doctor", gbs=(1,), trial=TrialLimits(startup_timeout=_STARTUP_TIMEOUT_S))
    request = Request(spec=spec, gpus=1, device=device or "cuda", address=address)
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

        checks = examine(request, StudyFolder(study or Path("runs")), python)
    if deep and not as_json:
        typer.echo(f"{_row('check', 'result', 'detail')}\n{_row('-' * 15, '-' * 7, '-' * 6)}")
    findings = []
    for finding in checks:
        findings.append(finding)
        if deep and not as_json:
            typer.echo(_as_row(finding))
        elif not as_json:
            say(_as_lines(finding))
    if as_json:
        typer.echo(json.dumps({"findings": [asdict(finding) for finding in findings]}))
    if any(finding.level == "error" for finding in findings):
        raise typer.Exit(1)


def _as_lines(finding: "Finding") -> str:
    fix = f"\n{'':8}Fix: {finding.fix}" if finding.fix else ""
    return f"{finding.level:8}{finding.check}: {finding.detail}{fix}"


def _as_row(finding: "Finding") -> str:
    fix = f". Fix: {finding.fix}" if finding.fix else ""
    return _row(finding.check, finding.level, finding.detail.rstrip(".") + fix)


def _row(check: str, level: str, detail: str) -> str:
    """Formats one Markdown row. Rows print as they come, so a cut-short run leaves a table."""
    detail = detail.replace("|", r"\|")
    return f"| {check:15} | {level:7} | {detail} |"
