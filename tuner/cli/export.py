from typing import Annotated, Literal

import typer

from tuner.cli import options
from tuner.cli.options import StudyArgument, trainers_command
from tuner.errors import InputError, TuneError


def export(
    context: typer.Context,
    study: StudyArgument,
    output: options.OutputFile = None,
    trial: Annotated[int | None, typer.Option(metavar="N", help="Default: the best.")] = None,
    launcher: Annotated[
        Literal["torchrun", "deepspeed", "slurm", "pbs", "sge", "flags", "json"],
        typer.Option(case_sensitive=False, help="What starts the ranks; or only flags, or JSON."),
    ] = "torchrun",
) -> None:
    """Write the best layout's launch script. A command after `--` names another trainer for it."""
    from tuner.cli.output import write_over
    from tuner.export.script import launch_script
    from tuner.export.transfer import for_command
    from tuner.results.standings import Standings
    from tuner.store.folder import StudyFolder
    from tuner.store.study import read_trials

    folder = StudyFolder(study)
    standings = Standings(folder.read_job(), tuple(read_trials(folder)))
    if trial is None:
        if standings.best is None:
            raise TuneError(
                f"no layout has run at the full batch in {study} yet. "
                "Continue it with `tune resume`, or name a trial with --trial."
            )
        if standings.verdict is None:
            typer.echo("This is the best so far. `tune resume` will confirm a winner.", err=True)
        trial = standings.best.number
    chosen = next((each for each in standings.trials if each.number == trial), None)
    if chosen is None:
        raise InputError(f"--trial: {study} has no trial {trial}. `tune status` lists them.")
    if chosen.measurement is None:
        raise InputError(
            f"--trial: trial {trial} has no measurement ({chosen.outcome or 'running'}). "
            f"Choose a complete one; {folder.trial(trial) / 'trial.sh'} repeats this one."
        )
    command = trainers_command(context)
    other = for_command(standings.job, chosen.layout, command) if command else None
    script = launch_script(standings, chosen, launcher, other)
    if output is None or str(output) in ("-", "/dev/stdout"):
        typer.echo(script, nl=False)
        return
    write_over(output, script, folder, executable=launcher not in ("flags", "json"))
    typer.echo(f"Wrote {output}: trial {trial}, {chosen.layout}", err=True)
