"""From a command's declared options to typer's parameters, and from their values to its call.

A command's parameter has an `Option` as its default, or is a class of `Options`, or is `context`.
"""

import shutil
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Any, TypeVar

import typer

from tuner.api.declaring import ARGUMENTS, CLUSTER, OUTPUT, REQUIRED, Heading, Option, Options
from tuner.cli.help import GroupedOptions

T = TypeVar("T", bound=Options)
_UsageError: Any = typer.BadParameter.__base__  # which typer does not export
_SCRIPTS = (".py", ".sh", ".sbatch", ".slurm")

STUDY = ARGUMENTS.option("DIR", "The study's folder.", default=REQUIRED)
TABLE = ARGUMENTS.option("TABLE.csv", "A table with a row for each run.", default=REQUIRED)
JSON = OUTPUT.flag("Write only JSON to stdout.", "--json")
CSV = OUTPUT.flag("Write CSV, with a row for each run.", "--csv")
MARKDOWN = OUTPUT.flag("Write a Markdown table to paste.", "--markdown")
HARDWARE = CLUSTER.option(
    "NAME", "Use this profile, such as a100-80g, or a profile's file. Default: each row's `gpu`."
)


def for_typer(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer takes one: a parameter for each option, in the order of `--help`."""
    own, declared = signature(command).parameters, {}
    for name, each in own.items():
        if isinstance(each.default, Option):
            declared[name] = each.annotation, each.default
        elif name != "context":
            declared |= each.annotation.declared()
    declared.pop("command", None)  # `TakesCommand` parses it

    def call(context: typer.Context, **_: object) -> None:
        command(**{name: _argument(context, each) for name, each in own.items()})

    def place(name: str) -> tuple[int, bool]:
        option = declared[name][1]
        return list(Heading).index(option.heading), option.default is not REQUIRED

    context = Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)
    listed = (_parameter(name, *declared[name]) for name in sorted(declared, key=place))
    vars(call)["__signature__"], call.__doc__ = Signature([context, *listed]), command.__doc__
    return call


def _parameter(name: str, kind: Any, option: Option) -> Parameter:
    """An option for typer, which only gathers its text. `Option.read` checks that."""
    default = None if option.default == () else option.default
    words: dict[str, Any] = {"metavar": option.metavar, "help": option.help}
    if option.heading is ARGUMENTS:
        info = typer.Argument(default, **words)
    else:  # with no flag named, typer makes the pair --x and --no-x
        flags = () if kind == bool | None else option.flags_of(name)
        info = typer.Option(default, *flags, rich_help_panel=option.heading.value, **words)
    gathered = list[str] if option.is_repeated else str if option.metavar else bool
    return Parameter(name, Parameter.KEYWORD_ONLY, default=info, annotation=gathered)


def _argument(context: typer.Context, parameter: Parameter) -> object:
    name, kind, option = parameter.name, parameter.annotation, parameter.default
    if isinstance(option, Option):
        return option.read(name, kind, _typed(context, name))
    return context if name == "context" else given(context, kind)


def given(context: typer.Context, kind: type[T]) -> T:
    """The command line's values of a class of options."""
    return kind(**{name: _typed(context, name) for name in kind.declared()})


def _typed(context: typer.Context, name: str) -> object:
    return context.meta.get(name) if name == "command" else context.params[name]


class TakesCommand(GroupedOptions):
    """A command that keeps the words after `--` apart from tune's own arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Takes the words after `--` as the option `command`, and parses the rest.

        An error gains a hint: what a missing option is, or that a command lacks its `--`.
        """
        takes_one = self.name in ("run", "init", "export", "submit", "rerun", "plan", "profile")
        if "--" in args and takes_one:
            place = args.index("--")
            args, ctx.meta["command"] = args[:place], args[place + 1 :]
        try:
            return super().parse_args(ctx, list(args))
        except _UsageError as error:
            programs = (word for word in args if word.endswith(_SCRIPTS) or shutil.which(word))
            if param := getattr(error, "param", None):
                error.message = error.message or param.help  # it is empty if the value is missing
            elif takes_one and "command" not in ctx.meta and (word := next(programs, None)):
                hint = f"If {word} starts your command, put `--` before it."
                error.message = f"{hint} {error.message}"
            raise
