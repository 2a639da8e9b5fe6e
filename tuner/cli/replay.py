import json
from collections import defaultdict
from typing import Annotated

import typer

from tuner.cli.options import Json, OtherHardware, Sampler, Seed, TableArgument
from tuner.errors import InputError


def replay(
    table: TableArgument,
    trials: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Rows to try in each sweep, even past the stop."),
    ] = None,
    sampler: Sampler = "guided",
    seed: Seed = 0,
    hardware: OtherHardware = None,
    as_json: Json = False,
) -> None:
    """Run the search on a table, whose rows are its layouts and their results."""
    from tuner.cli import output
    from tuner.cli.table_input import read_cases
    from tuner.predict.calibration import fitted
    from tuner.replay import replay_sweep

    rows, cases = read_cases(table, hardware, will_learn=True)
    sweeps = defaultdict(list)
    for number, row in enumerate(rows):
        if row.step_s is None and row.status not in ("oom", "failed"):
            raise InputError(
                f"{table}: row {number} has no result to replay. "
                "Give it a step_s, or the status oom or failed."
            )
        sweeps[row.sweep].append(number)
    listed = output.table("sweep", "rows", "stop", "layout", "of the best", title="Replayed")
    for name, members in sweeps.items():
        own_rows, own_cases = [rows[n] for n in members], [cases[n] for n in members]
        done = replay_sweep(own_rows, own_cases, fitted(), sampler.lower(), seed, trials)
        order = [members[place] for place in done.order]
        if as_json:
            line = {"sweep": name, "order": order, "stop": done.stop, "reason": done.reason}
            typer.echo(json.dumps(line))
        found = max(order[: done.stop], key=lambda number: rows[number].rate)
        speed, best = rows[found].rate, max(row.rate for row in own_rows)
        layout = f"row {found}: {cases[found].layout}" if speed else "none that ran"
        share = f"{speed / best:.1%}" if best else ""
        listed.add_row(name, str(len(members)), str(done.stop), layout, share)
    if not as_json:
        output.console().print(listed, soft_wrap=False)
