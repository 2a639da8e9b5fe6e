"""The shell scripts' templates, and quoting in which each secret is read from its variable."""

import shlex
from pathlib import Path

import jinja2

from tuner.command.secrets import REFERENCE, references_in


def quote(text: str, variable_prefix: str = "") -> str:
    """Quotes text for the shell. Each `{secret:NAME}` becomes `${<variable_prefix>NAME}`."""
    parts = REFERENCE.split(text)  # text and names, in turn
    words = (
        f'"${{{variable_prefix}{part}}}"' if place % 2 else shlex.quote(part)
        for place, part in enumerate(parts)
        if part
    )
    return "".join(words) or "''"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["quote"] = quote
_TEMPLATES.filters["references"] = references_in
_TEMPLATES.filters["one_line"] = lambda text: "".join(c if c.isprintable() else " " for c in text)


def render(template: str, **values: object) -> str:
    """Renders `templates/<template>.sh.jinja` with these values."""
    return _TEMPLATES.get_template(f"{template}.sh.jinja").render(values)
