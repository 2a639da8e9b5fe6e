"""The shell scripts' templates."""

from pathlib import Path

import jinja2

from tuner.export.quoting import quote
from tuner.trainers.secrets import references_in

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
    return _TEMPLATES.get_template(f"{template}.sh.jinja").render(values)
