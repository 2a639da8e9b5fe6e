"""`--help`, at 80 columns."""

import re

import pytest
import typer
from typer.testing import CliRunner

from tuner.cli.app import app

COMMANDS = typer.main.get_command(app).commands


def help_of(*words):
    done = CliRunner().invoke(app, [*words, "--help"], prog_name="tune", terminal_width=78)
    assert done.exit_code == 0, done.output
    assert max(map(len, done.output.splitlines())) <= 80
    return done.output


def sections_of(text):
    """The names under each heading."""
    found = re.findall(r"(?m)^(\S.*):\n((?:  .*\n)+)", text)
    return {heading: re.findall(r"(?m)^  (\S+)", rows) for heading, rows in found}


def unwrapped(text):
    return re.sub(r"\s|\x08", "", text)


def test_the_commands_are_grouped_by_purpose_with_their_whole_summaries():
    sections = sections_of(text := help_of())
    assert sections.pop("Options") == ["--version", "-h,"]
    assert sections["Tune a job"] == ["run", "submit", "resume", "init"]
    assert sorted(name for names in sections.values() for name in names) == sorted(COMMANDS)
    for command in COMMANDS.values():
        assert unwrapped(command.help.partition("\n\n")[0]) in unwrapped(text)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_parameter_has_a_whole_sentence(name):
    text = unwrapped(help_of(name))
    assert unwrapped(COMMANDS[name].help) in text
    for param in COMMANDS[name].params:
        assert re.fullmatch(r"[A-Z].*\.", param.help), param.name
        assert unwrapped(param.help) in text


@pytest.mark.parametrize("name", ["run", "submit", "plan"])
def test_long_lists_of_options_are_grouped_and_state_their_defaults(name):
    sections = sections_of(help_of(name))
    assert sections["Options"] == ["-h,"]
    assert max(map(len, sections.values())) <= 8
    for param in COMMANDS[name].params:
        if not (param.required or param.default is None or param.default is False):
            assert f"Default: {param.default}." in param.help


def test_submit_lists_the_options_that_it_hands_on_to_run():
    text = help_of("submit")
    assert text.startswith("Usage: tune submit --gpus N [OPTIONS] [SPEC] [-- COMMAND]\n")
    assert sections_of(text)["Budget"] == sections_of(help_of("run"))["Budget"]
    assert "--address" not in text


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("run gpt-tiny", "'--gpus'. Give the number of devices"),
        ("plan gpt-tiny --gpus 8", "'--hardware'. Name the devices' profile, such as a100-80g"),
        ("run --gpus 8 train.py --lr 3", "If train.py starts your command, put `--` before it."),
        ("submit --print --gpus 8 sh train.sh", "If sh starts your command"),
        ("run gpt-tiny --gpus 8 --trails 3", "Error: No such option"),
        ("run --gpus 8 --trails 3 -- sh train.sh", "Error: No such option"),
    ],
)
def test_a_mistake_in_the_line_gets_its_own_hint(line, hint):
    done = CliRunner().invoke(app, line.split())
    assert done.exit_code == 2
    assert hint in done.output
