from typing import Annotated

import typer

from tuner.cli import options
from tuner.errors import InputError, TuneError


def plan(
    spec: options.SpecArgument,
    gpus: options.Gpus,
    hardware: Annotated[
        str, typer.Option(metavar="NAME", help="A profile such as a100-80g, or a file.")
    ],
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: the profile's.")
    ] = None,
    gbs: options.Gbs = None,
    memory: options.Memory = None,
    layout: Annotated[
        str | None,
        typer.Option(metavar="WORDS", help='Explain one, as in "mp4 pp8 mbs2 recompute=full".'),
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Layouts to list.")] = 10,
    as_json: options.Json = False,
) -> None:
    """Rank layouts by the cost models, with no device."""
    from tuner.cli.plan_display import show_layout, show_plan, to_json
    from tuner.predict.cases import setting_of_spec
    from tuner.predict.plan import Plan
    from tuner.space.enumeration import broken_rules, completed
    from tuner.space.naming import parse_layout
    from tuner.spec.job import node_size
    from tuner.spec.profile import load_profile
    from tuner.trainers.registry import problem_of
    from tuner.trainers.specs import load_spec

    loaded, profile = load_spec(spec, (), gpus, gbs), load_profile(hardware)
    each = node_size(gpus, gpus_per_node and min(gpus_per_node, gpus), profile.gpus_per_node)
    problem = problem_of(loaded, gpus, each)
    setting = setting_of_spec(loaded, profile, each, options.memory_mib(memory))
    if setting is None:
        raise InputError(
            f"{spec}: the cost models need the shape of a dense GPT or Llama under `model`. "
            "They do not cover experts or LoRA."
        )
    named = None if layout is None else completed(parse_layout(layout), problem)
    if named and (broken := broken_rules(named, problem)):
        raise TuneError("\n  ".join([f"{named} is not valid on {gpus} GPUs:", *broken]))
    planned = Plan.of(problem, setting, [named] if named else None)
    if as_json:
        typer.echo(to_json(planned))
    elif named:
        show_layout(planned)
    else:
        show_plan(planned, top)
