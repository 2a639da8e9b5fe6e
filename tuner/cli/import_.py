import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.cli.options import Json
from tuner.errors import InputError

if TYPE_CHECKING:
    from tuner.logs.runs import LoggedRun


def import_(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="One for each run.")],
    as_json: Json = False,
) -> None:
    """Read training logs: the step time, the memory, and how each run ended."""
    from tuner.cli import output
    from tuner.logs.formats import FORMATS
    from tuner.logs.lines import lines_of
    from tuner.logs.runs import read_run

    rows = []
    for path in logs:
        run = read_run(lines_of(path))
        if not (run.steps_s or run.failure):
            raise InputError(
                f"{path} has no step time and no failure. Give a log that reaches its first steps, "
                f"from one of: {', '.join(FORMATS)}."
            )
        rows.append({"file": str(path), **_columns(run)})
    if as_json:
        typer.echo("\n".join(map(json.dumps, rows)))
        return
    styles = {"gbs": ",", "step_s": "#.4g", "samples_per_s": ",.2f"}
    styles |= {"mem_alloc_mib": ",.0f", "mem_reserved_mib": ",.0f"}
    listed = output.table("file", "framework", "status", "steps", *styles)
    for row in rows:
        figures = (format(row[key], style) if row.get(key) else "" for key, style in styles.items())
        steps = str(len(row["steps_s"]))
        listed.add_row(row["file"], row.get("framework"), row["status"], steps, *figures)
    output.console().print(listed, soft_wrap=False)


def _columns(run: "LoggedRun") -> dict[str, Any]:
    """A run that timed steps and then lost its node or its allocation was a good one."""
    outcome, gbs = run.failure and run.failure.sign.outcome, run.facts.get("gbs")
    status = "oom" if outcome == "oom_device" else "failed"
    if run.step_s and outcome in (None, "infra"):
        status = "ok"
    known = {
        "framework": run.framework,
        **run.facts,
        "status": status,
        "step_s": run.step_s,
        "mem_alloc_mib": run.peak.alloc_mib,
        "mem_reserved_mib": run.peak.reserved_mib,
        "note": run.failure and run.failure.line,
    }
    rate = int(gbs) / run.step_s if gbs and run.step_s else None
    always = {"build": None, "samples_per_s": rate, "steps_s": run.steps_s}
    return {key: value for key, value in known.items() if value is not None} | always
