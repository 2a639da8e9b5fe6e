"""The command that says why a job is slow."""

import json

import typer

from tuner.api.options import ProfileOptions
from tuner.cli.display.console import printable, say, seconds, show_table
from tuner.cli.options import JSON

_PARTS = {
    "communication": "exposed communication",
    "data": "waiting for data",
    "idle": "other waits",
}


def profile(options: ProfileOptions, as_json: bool = JSON) -> None:
    """Show where a step's time goes, and what would fix it.

    It runs your COMMAND once, in the sandbox, or reads torch profiler traces. For example:

    \b
      tune profile --gpus 8 -- torchrun --nproc_per_node 8 train.py
    """
    from tuner.api.profiling import profile_of
    from tuner.cli.display.activity import showing

    try:
        with showing("profiling") as activity:
            found = profile_of(options, activity.say)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    if as_json:
        typer.echo(json.dumps(found.as_dict()))
        return
    shares = [(_PARTS.get(k, k), v) for k, v in found.shares.items() if v >= 0.0005]
    rows = [(name, f"{share:.1%}", seconds(share * found.step_s)) for name, share in shares]
    show_table(("part", "share", "seconds"), rows, f"A step takes {seconds(found.step_s)} s")
    if found.untraced:
        say(
            f"No step was traced, as {found.untraced}. So compute stands for all that is not timed."
        )
    for place, each in enumerate(found.findings, 1):
        say(f"{place}. {each.cause}: at most {each.most_speedup:.2f}x to gain", style="bold")
        say(printable(f"   {each.evidence}."))
        say(printable(f"   {each.fix}"))
    if not found.findings:
        say("No finding: no cause that tune knows takes much of the step.")
