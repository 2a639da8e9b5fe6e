from typing import TYPE_CHECKING, Annotated

import typer

from tuner.cli import options
from tuner.errors import InputError, TuneError
from tuner.spec.fields import MAX_GPUS

if TYPE_CHECKING:
    from tuner.predict.plan import Plan

_MOST_COUNTS = 32


def plan(
    context: typer.Context,
    gpus: Annotated[
        str,
        typer.Option(metavar="N", help="Devices; or several, as 8,16,24, or 8-256 by doubling."),
    ],
    hardware: Annotated[
        str, typer.Option(metavar="NAME", help="A profile such as a100-80g, or a file.")
    ],
    spec: options.OptionalSpec = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: the profile's.")
    ] = None,
    gbs: options.Gbs = None,
    seq: options.Seq = None,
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
    from tuner.cli.scaling_display import scaling_to_json, show_scaling
    from tuner.predict.cases import setting_of_spec
    from tuner.predict.plan import Plan
    from tuner.space.enumeration import broken_rules, completed
    from tuner.space.naming import parse_layout
    from tuner.spec.job import node_size
    from tuner.spec.profile import load_profile
    from tuner.trainers.registry import problem_of
    from tuner.trainers.specs import load_spec

    counts, profile = _counts(gpus), load_profile(hardware)
    loaded = load_spec(spec, options.trainers_command(context), counts[0], gbs, seq)
    cap_mib = options.memory_mib(memory)
    named = None if layout is None else parse_layout(layout, problem_of(loaded, 1, 1))
    if loaded.model is None:
        raise InputError(f"{loaded.name}: the cost models need the model's shape, under `model`.")

    def plan_on(count: int) -> "Plan":
        each = node_size(count, gpus_per_node and min(gpus_per_node, count), profile.gpus_per_node)
        problem, setting = (
            problem_of(loaded, count, each),
            setting_of_spec(loaded, profile, each, cap_mib),
        )
        assert setting is not None
        one = named and completed(named, problem)
        if one and (broken := broken_rules(one, problem)):
            raise TuneError("\n  ".join([f"{one} is not valid on {count} GPUs:", *broken]))
        return Plan.of(problem, setting, [one] if one else None)

    if len(counts) > 1:
        loaded, plans = loaded.model_copy(update={"baseline": None}), dict[int, Plan | None]()
        for count in counts:
            try:
                plans[count] = plan_on(count)
            except TuneError as error:
                typer.echo(str(error), err=True)
                plans[count] = None
        typer.echo(scaling_to_json(plans)) if as_json else show_scaling(plans, loaded)
    elif as_json:
        typer.echo(to_json(plan_on(counts[0])))
    elif named:
        show_layout(plan_on(counts[0]))
    else:
        show_plan(plan_on(counts[0]), top)


def _counts(text: str) -> list[int]:
    counts = set()
    for part in text.split(","):
        ends = [int(e) if e.strip().isdecimal() and len(e) < 12 else 0 for e in part.split("-")]
        if len(ends) > 2 or not 0 < ends[0] <= ends[-1] <= MAX_GPUS:
            raise InputError(
                f"--gpus: {part!r} is not a count up to {MAX_GPUS}, or a range as 8-256."
            )
        counts |= {ends[0] << n for n in range((ends[-1] // ends[0]).bit_length())}
    if len(counts) > _MOST_COUNTS:
        raise InputError(f"--gpus: give at most {_MOST_COUNTS} counts.")
    return sorted(counts)
