"""Finds the date or the job's id in a name, and leaves a mark that each export's start fills in."""

import os
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from tuner.capture.slurm import JOB_ID
from tuner.command.outputs import is_input_name, is_output_name

START, JOB = "__TUNE_START__", "__TUNE_JOB__"  # as in export/templates/base.sh.jinja
# For a date that no call of `date` made, but bash's printf or Python.
_USUAL = ("%Y%m%d", "%y%m%d", "%Y-%m-%d", "%y-%m-%d", "%Y_%m_%d", "%Y.%m.%d", "%Y/%m/%d", "%s")
_USUAL_TOO = ("%d-%m-%Y", "%m-%d-%Y", "%d%m%Y", "%m%d%Y", "%b%d")
_TIME_OF_DAY = r"(?:[-_T./]?\d\d[-_:.h]?\d\d(?:[-_:.m]?\d\d)?)?"
_SHORTEST = 4  # fewer digits could be any number
_OF_A_RUN = re.compile(r"(?i)run|name|tag|stamp|date|version|job|exp")


class Stamps:
    """The dates that a script may have put in names between the times `began` and `ended`.

    `seen` are those that its calls of `date` gave. `typed` is the script with its arguments: a
    date that stands there is meant to stay.
    """

    def __init__(
        self, began: float, ended: float, seen: Iterable[str], typed: str, directory: str
    ) -> None:
        self.typed, self.directory = typed, directory
        seconds = [datetime.fromtimestamp(s, UTC) for s in range(int(began), int(ended) + 1)]
        moments = [*seconds, *(each.astimezone() for each in seconds)]
        texts = {each.strftime(form) for each in moments for form in (*_USUAL, *_USUAL_TOO)}
        texts |= {text for text in seen if len(text) >= _SHORTEST}
        # The tracer puts <N> in the place of nanoseconds.
        longest_first = sorted(texts, key=len, reverse=True)
        either = "|".join(re.escape(text).replace("<N>", r"\d+") for text in longest_first)
        self.dates = re.compile(rf"(?<!\d)(?:{either}){_TIME_OF_DAY}(?!\d)")

    def marked(self, name: str, value: str) -> str:
        """The value of the flag, key or variable `name`, with marks in place of its stamps."""
        is_output = is_output_name(name)
        if re.fullmatch(r"[\d.]+", value) and not (is_output or _OF_A_RUN.search(name)):
            return value  # a number, such as a seed
        if not is_output and (is_input_name(name) or "/" in value):
            # Today's data is there already. A run's own folder is not.
            first = self.dates.search(value)
            folder = first and value[: first.end()] + value[first.end() :].partition("/")[0]
            if folder and os.access(Path(self.directory, folder), os.F_OK):
                return value
        value = self.dates.sub(lambda m: m[0] if m[0] in self.typed else START, value)
        return re.sub(rf"(?<![\d.]){JOB_ID}(?!\d)", JOB, value)

    def in_text(self, text: str) -> str:
        """A config file's text with marks, each value judged by the key before it."""
        pair = r"""([\w.-]+)(["']?[ \t]*[:=][ \t]*["']?)([^\s"',]+)"""

        def mark(match: re.Match[str]) -> str:
            is_bare_number = re.fullmatch(r"[\d.]+", match[3]) and match[2][-1] not in "\"'"
            value = match[3] if is_bare_number else self.marked(match[1], match[3])
            return match[1] + match[2] + value

        return re.sub(rf"(?<![\w.-]){pair}", mark, text)
