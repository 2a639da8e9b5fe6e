"""The manual's tables of options, knobs and presets are made from their declarations.

After a change to one, `scripts/test tests/docs/test_reference.py --record` rewrites them.
"""

import re

import pytest
import typer

from tests.support.ranks import ROOT
from tuner.adapters.specs import load_spec
from tuner.cli.app import app
from tuner.knobs.layout import CORE
from tuner.knobs.switches import SWITCHES
from tuner.spec.load import presets

BLOCK = re.compile(r"(<!-- from the code: (.+?) -->\n).*?(<!-- end -->)", re.S)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def options_of(name):
    listed = (each for each in COMMANDS[name].params if each.param_type_name == "option")
    return {(*each.opts, *each.secondary_opts): each for each in listed}


def options(name):
    """What the command does, and its options. Those that `run` has too are only named."""
    of_run, rows, shared = options_of("run") if name != "run" else {}, [], []
    for flags, option in options_of(name).items():
        if flags in of_run and of_run[flags].help == option.help:
            shared.append(f"`{flags[0]}`")
            continue
        typed = ", ".join(f"`{flag} {option.metavar or ''}".strip() + "`" for flag in flags)
        text = re.sub(r"(?<![`\w=-])(--[a-z][\w=-]*)", r"`\1`", option.help).replace("<", r"\<")
        rows.append([typed, text + " Required." * option.required])
    parts = [re.sub(r"\x08\n *", "    ", COMMANDS[name].help) + "\n"]
    parts += [table(["Option", "Meaning"], rows)] * bool(rows)
    parts += [f"As for `run`: {', '.join(shared)}.\n"] * bool(shared)
    return "\n".join(parts)


def values_of(knob):
    if knob.is_switch:
        return "true, false"
    if len(knob.values) > 9:
        return f"{knob.values[0]} to {knob.values[-1]}"
    return ", ".join(map(str, knob.values)) or "1 or more"


def knobs(declared):
    rows = [
        [
            ", ".join(f"`{name}`" for name in (knob.name, *knob.synonyms)),
            values_of(knob),
            knob.help + " **Lossy.**" * knob.is_lossy,
            "If you ask" if not knob.is_searched else "On GPUs" if knob.needs_gpu else "Yes",
        ]
        for knob in declared
    ]
    return table(["Name", "Values", "What it does", "Searched"], rows)


def preset_rows():
    specs = {name: load_spec(name, [], 1) for name in presets()}
    for name, spec in sorted(specs.items(), key=lambda each: each[1].model.parameters):
        model, batches = spec.model, ", ".join(map(str, spec.gbs))
        yield f"`{name}`", model.layers, model.hidden, model.heads, model.seq, batches


def generated(what):
    match what.split():
        case ["tune", command]:
            return options(command)
        case ["knobs"]:
            return knobs(CORE)
        case ["switches"]:
            return knobs(SWITCHES)
    assert what == "presets"
    return table(["Preset", "Layers", "Hidden", "Heads", "Sequence", "Global batch"], preset_rows())


@pytest.mark.parametrize("name", ["commands.md", "knobs.md", "specs.md"])
def test_the_tables_are_those_of_the_code(name, request):
    page = ROOT / "docs" / name
    current, blocks = BLOCK.subn(lambda m: f"{m[1]}{generated(m[2])}\n{m[3]}", page.read_text())
    if request.config.getoption("--record"):
        page.write_text(current)
    assert blocks
    assert page.read_text() == current, "add --record to rewrite them"


def test_every_command_is_in_the_reference():
    described = re.findall(r"from the code: tune (\w+)", (ROOT / "docs/commands.md").read_text())
    assert sorted(described) == sorted(COMMANDS)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{name}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
