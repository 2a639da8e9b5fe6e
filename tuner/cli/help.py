"""`--help` as plain text: commands and options under headings, with every sentence whole.

A heading is the `rich_help_panel` of a declaration. Typer shows those only through Rich, which is
slow to load. Click's classes are `Any` here, as they move between typer's versions.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

_OTHER = "Options"  # the heading of those that declare none, which come last
_WIDEST_NAME = 22  # a longer one has its sentence on the next line


class GroupedCommands(TyperGroup):
    """The program, whose help lists the commands by purpose."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists each command with the first paragraph of its help, and then the options."""
        commands: dict[str, Any] = dict(self.commands)
        rows = [
            (each.rich_help_panel, name, each.help.partition("\n\n")[0])
            for name, each in commands.items()
        ]
        _write_sections(formatter, [*rows, *(_row(each, ctx) for each in self.get_params(ctx))])


class GroupedOptions(TyperCommand):
    """A command whose help lists the options by purpose."""

    def listed_params(self, ctx: Any) -> list[Any]:
        """The arguments and the options that the help describes."""
        return list(self.get_params(ctx))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """The usage line's words after the name: the required options, then the arguments."""
        params = self.listed_params(ctx)
        needed = [_row(each, ctx)[1] for each in params if each.required and _is_option(each)]
        return [*needed, "[OPTIONS]", *(each.metavar for each in params if not _is_option(each))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists the arguments, and then the options."""
        params = sorted(self.listed_params(ctx), key=_is_option)
        _write_sections(formatter, (_row(each, ctx) for each in params))


def _is_option(param: Any) -> bool:
    return bool(param.param_type_name == "option")


def _row(param: Any, ctx: Any) -> tuple[str, str, str]:
    """A parameter's heading, name and sentence. The sentence states any default itself."""
    if not _is_option(param):
        return "Arguments", param.metavar, param.help
    text = param.help + " Required." * param.required
    heading = getattr(param, "rich_help_panel", None)  # --help is Click's own, and may have none
    return heading or _OTHER, param.get_help_record(ctx)[0], text


def _write_sections(formatter: Any, rows: Iterable[tuple[str, str, str]]) -> None:
    """Writes rows under their headings, all with one width for the names."""
    sections = defaultdict(list)
    for heading, name, text in rows:
        sections[heading].append((name, text))
    widths = (len(name) for section in sections.values() for name, _ in section)
    width = max(each for each in widths if each <= _WIDEST_NAME)
    for heading, section in sorted(sections.items(), key=lambda each: each[0] == _OTHER):
        with formatter.section(heading):
            formatter.write_dl([(name.ljust(width), text) for name, text in section], width)
