"""What a search's trials would run: for people the likeliest few, and as JSON every one."""

import json
import math
import re
import shlex
import sys
from collections.abc import Iterator
from difflib import ndiff
from pathlib import PurePath

import typer

from tuner.adapters.registry import problem_of_job, trainer_of
from tuner.adapters.specs import cautions
from tuner.cli.display.activity import showing
from tuner.cli.display.console import notify
from tuner.cli.display.plan import trainer_name
from tuner.command.launch import OVERRIDES, Launch
from tuner.cost.plan import USUAL_TRIALS
from tuner.dispatch.gang import LocalGang
from tuner.space.enumeration import baseline_of, enumerate_layouts
from tuner.spec.job import Request
from tuner.spec.schema import UNWATCHED
from tuner.spec.units import counted
from tuner.study.judging import assumed_job, likeliest_first
from tuner.study.session import check_request
from tuner.study.watching import WATCHING, Reread, watch

# A flag, a `key=value`, or a subcommand as tyro spells one: `some-section:choice`.
_OPENS_A_PART = re.compile(r"^--|=|^[a-z]+[-_][a-z_-]+:[a-z_-]+$")


def show_commands(request: Request, as_json: bool, reread: Reread | None) -> None:
    """Prints trials' commands, the baseline's first, without probing any device."""
    check_request(request)
    if UNWATCHED in request.spec.command.features:
        if not (reread and request.device == "cpu"):
            _show_the_first(request, as_json)
            return
        with showing("starting") as activity, LocalGang(ranks=request.gpus) as gang:
            activity.say(WATCHING)
            request = reread(watch(assumed_job(request), math.inf, gang).facts)
    job = assumed_job(request)
    problem, trainer = problem_of_job(job), trainer_of(job.spec)
    baseline = baseline_of(problem)
    baseline = baseline and baseline.effective()
    layouts = sorted(enumerate_layouts(problem), key=lambda layout: layout.effective() != baseline)
    notify(
        f"{counted(len(layouts), 'layout')} for {trainer_name(job.spec.trainer_kind)}, with "
        f"{counted(problem.gpus_per_node, 'device')} to a node. A search would run "
        f"{job.spec.budget.trials} at most, each once for every rank."
    )
    for notice in cautions(job.spec, job.gpus, job.device):
        notify(notice)
    shown = layouts if as_json else likeliest_first(job)[: 1 + USUAL_TRIALS]
    first: Launch | None = None
    for layout in shown:
        is_baseline = layout.effective() == baseline
        launch = trainer.launch(job, layout, "confirm" if is_baseline else "search")
        if as_json:
            line = {"layout": layout.as_dict(), "baseline": is_baseline, "command": _words(launch)}
            line |= {"env": launch.chosen_env, "files": dict(launch.files)}
            typer.echo(
                json.dumps(line | ({"container": launch.container} if launch.container else {}))
            )
            continue
        typer.echo(f"# {layout}{' (baseline)' if is_baseline else ''}")
        typer.echo("\n".join(_differences(first, launch)) if first else " ".join(_parts(launch)))
        first = first or launch
    if rest := len(layouts) - len(shown):
        typer.echo(f"# and {rest:,} more. --json has every command whole.")


def _show_the_first(request: Request, as_json: bool) -> None:
    """Prints all that is known of a script that has not run: its own launch."""
    job = assumed_job(request)
    launch = trainer_of(job.spec).launch(job, likeliest_first(job)[0], "confirm")
    notify("tune finds this script's knobs in its first launch, which is your own command:")
    line = {"layout": None, "baseline": True, "command": _words(launch), "env": launch.chosen_env}
    typer.echo(json.dumps(line | {"files": {}}) if as_json else " ".join(_parts(launch)))


def _words(launch: Launch) -> list[str]:
    return launch.spelled(PurePath("TRIAL"), sys.executable, local_rank="0")


def _parts(launch: Launch) -> list[str]:
    """A launch as a shell's text, cut into its variables and its flags with their values."""
    parts = [f"{name}={shlex.quote(value)}" for name, value in launch.chosen_env.items()]
    srun = ["srun", *launch.container] if launch.container else []
    for place, word in enumerate([*srun, *_words(launch)]):
        if place == 0 or _OPENS_A_PART.search(word):
            parts.append(shlex.quote(word))
        else:
            parts[-1] += f" {shlex.quote(word)}"
    return parts


def _differences(first: Launch, launch: Launch) -> Iterator[str]:
    """What a launch lacks (-) and has (+) against the first: in its command, then in its files."""
    before, after = _parts(first), _parts(launch)
    for sign, these, those in (("-", before, after), ("+", after, before)):
        if changed := [part for part in these if part not in those]:
            yield f"  {sign} {' '.join(changed)}"
    yield from (f"  + {edit}" for edit in launch.edits)
    for name in (name for name in launch.files if name != OVERRIDES):
        lines = ndiff(first.files.get(name, "").splitlines(), launch.files[name].splitlines())
        if added := [line[1:].strip() for line in lines if line.startswith("+")]:
            yield f"  + {name}: {' '.join(added)}"
