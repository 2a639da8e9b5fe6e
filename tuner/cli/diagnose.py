import json
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.options import Json

_MEANINGS = {
    "oom_device": "A device ran out of memory. Use a smaller mbs, recomputation, or more mp or pp.",
    "oom_host": "A host ran out of memory. Ask for more, or use fewer data loader workers.",
    "invalid_config": "The trainer refused this layout or batch.",
    "hang_timeout": "A rank waited too long. Look for one that stopped earlier, or a dead link.",
    "infra": "A device, the network, a disk or the scheduler failed. Run it again, elsewhere.",
    "numeric": "The loss or the gradients stopped being finite.",
    "user_error": "The command or its environment is wrong, whatever the layout.",
    "unknown": "It failed, in a way that tune does not know.",
    "none": "No failure shows in this log.",
}


def diagnose(
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG...", help="One run's log, or one for each rank.")
    ],
    as_json: Json = False,
) -> None:
    """Say why a run failed."""
    from tuner.logs.failures import Classifier
    from tuner.logs.lines import lines_of

    classifier = Classifier()
    for place, path in enumerate(logs):
        for line in lines_of(path):
            classifier.feed(place, line)
    found = classifier.evidence
    kind, is_suspected = (found.sign.outcome, found.sign.is_suspected) if found else ("none", False)
    if as_json:
        evidence = found and found.line
        typer.echo(json.dumps({"kind": kind, "evidence": evidence, "suspected": is_suspected}))
        return
    typer.echo(f"{kind}{' (suspected)' if is_suspected else ''}: {_MEANINGS[kind]}")
    if found:
        typer.echo(f"{logs[found.rank]}: {found.line}")
        if found.sign.fix:
            typer.echo(f"Fix: {found.sign.fix}.")
