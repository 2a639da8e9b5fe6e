"""Sentences on a narrow terminal."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.cli.display.console import wrapped


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.text("ab-/.", min_size=1, max_size=30), max_size=30), st.integers(10, 80))
def test_lines_break_only_between_words(words, columns):
    text = wrapped(" ".join(words), columns)
    assert text.split() == words
    assert all(len(line) <= columns or " " not in line for line in text.splitlines())


def test_indents_and_commands_are_kept():
    text = "It failed.\n  Try `tune doctor --deep` first, or continue with: tune resume 'my runs/a'"
    assert wrapped(text, 24).splitlines() == [
        "It failed.",
        "  Try",
        "  `tune doctor --deep`",
        "  first, or continue",
        "  with:",
        "  tune resume 'my runs/a'",
    ]
