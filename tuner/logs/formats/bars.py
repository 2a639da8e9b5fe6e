"""Progress bars: tqdm's, and the one that Lightning draws with Rich.

A log has bars for loading, mapping, downloading and evaluating too. A title or a loss tells the
training bar from them. A bar with neither, such as Trainer's, is taken only for want of a better.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from tuner.logs.progress import Progress
from tuner.logs.readings import WHOLE

CLOCK = r"((?:\d{1,6}:)?\d\d:\d\d)"
_RATE = r"(\d{1,9}\.\d+|\?) ?([A-Za-z ]*/ ?[A-Za-z]+)"
_TQDM = rf" ?\[{CLOCK}(?=[<,\]])(?:<[\d:?]+)?(?:, +{_RATE})?([^\]]*)\]?"
# By a word that it has. The groups are the count, total, clock, rate, its unit, and the rest.
_FRAMES = {
    "/": re.compile(rf"[|%](?:\|?[^|]*+\|)? *({WHOLE})/({WHOLE}|\?){_TQDM}"),
    "it [": re.compile(rf"(?<!\d)({WHOLE})it(){_TQDM}"),
    "•": re.compile(rf"(?<= )[━╸╺]++ ++({WHOLE})/({WHOLE}|-+) +{CLOCK} • \S+ +{_RATE}(.*)"),
}
CUES = ("%|", "/? [", "it/s", "s/it")
_STEP_UNITS = ("it", "iter", "step", "steps", "batch", "batches")
_IS_SECONDS = {f"s/{unit}": True for unit in _STEP_UNITS} | {f"{u}/s": False for u in _STEP_UNITS}
# What launchers and loggers put first: `[rank0]:`, `(worker pid=7)`, `node3:`, a time stamp.
_PREFIX = re.compile(r"(?:[\s:]++|\[[^\]]*+\]|\([^)]*+\)|<\w++>|[a-z_.-]*+\d[\w.,-]*+)*+", re.I)
_TRAINING = re.compile(r"train|epoch\W*\d|\bsteps?\b|\biter|loss|fine-?tun", re.I)
_OTHER_WORK = re.compile(
    r"\b(?:eval|valid|val\b|test|sanity|predict|infer|(?:down)?load|fetch|sav|map|filter|pack"
    r"|tokeniz|generat|sampling|(?:pre)?process|dataset|split|cach|finding|epochs?\W*$)",
    re.I,
)
_LOSS = re.compile(r"\b(?:train\w*)?loss", re.I)
# A bar with no title is not believed if it is too quick, or has ended this soon.
_QUICKEST_S, _FEWEST_STEPS, _SHORTEST_S = 0.01, 10, 10
_MANY_LINES, _ONE_IN = 20_000, 16

_Title = Literal["training", "other work", "unknown", "none"]


@dataclass(eq=False)
class Bar:
    """The frames of one bar, or of bars of the same kind and total, as in successive epochs."""

    total: int | None
    is_titled: bool  # True if its title or its loss shows that it is training
    count: int = 0
    longest_s: float = 0
    progress: Progress = field(default_factory=Progress)

    @property
    def is_finished(self) -> bool:
        return self.count == self.total


class Bars:
    """Follows a log's bars, and picks the one that counts training steps."""

    def __init__(self) -> None:
        self._bars: dict[tuple[str, bool], Bar] = {}
        self._latest: Bar | None = None
        self._lines, self._head, self._skipped = 0, "", ""
        self.takes_new_untitled = True

    def read(self, line: str) -> bool:
        """Takes every frame in a line, and returns whether there was one.

        Far into a long log, most frames that repeat the last one's title and percentage are
        skipped. The count and the clock are cumulative, so the next frame makes up for them.
        """
        is_alike = self._lines > _MANY_LINES and line.startswith(self._head) and line[-1] == "]"
        if is_alike and "100%" not in self._head:
            self._lines += 1
            if self._lines % _ONE_IN:
                self._skipped = line
                return True
        return self._read_frames(line)

    def latest(self) -> Bar | None:
        """Returns the bar that was drawn last, as it then stood."""
        if self._skipped:
            self._read_frames(self._skipped)
        return self._latest

    def forget_untitled(self, is_other_work: Callable[[Bar], bool]) -> None:
        """Drops the bars with no title that a later line has shown to be of something else."""
        self.latest()
        bars = self._bars.items()
        self._bars = {key: bar for key, bar in bars if bar.is_titled or not is_other_work(bar)}
        if self._latest not in self._bars.values():
            self._latest = None

    def training(self) -> Bar | None:
        """Returns the likeliest training bar."""
        latest = self.latest()
        if titled := [bar for bar in self._bars.values() if bar.is_titled]:
            # Of nested ones, the inner counts steps.
            return max(titled, key=lambda bar: (bool(bar.progress.ticks), bar.total or bar.count))
        # What ended before the bar that is running prepared for it. Training outlasts evaluation.
        is_running = latest and not latest.is_finished
        bars = [bar for bar in self._bars.values() if not (is_running and bar.is_finished)]
        return max(filter(_may_train, bars), key=lambda bar: bar.longest_s, default=None)

    def _read_frames(self, line: str) -> bool:
        end = 0
        for word, pattern in _FRAMES.items():
            if word in line and not end:
                for frame in pattern.finditer(line):
                    self._take(_title(line[end : frame.start()].rstrip("0123456789")), frame)
                    self._head, end = line[: frame.start() + 2], frame.end()
        if end:
            self._lines, self._skipped = self._lines + 1, ""
        return bool(end)

    def _take(self, title: _Title, frame: re.Match[str]) -> None:
        count, total, clock, rate, unit, rest = frame.groups()
        is_seconds = _IS_SECONDS.get(unit) if unit else None
        if title == "other work" or (unit and is_seconds is None):
            return
        is_titled = title == "training" or bool(rest and _LOSS.search(rest))
        if not (is_titled or (title == "none" and unit and total.isdecimal())):
            return
        if (bar := self._bars.get((total, is_titled))) is None:
            if not (is_titled or self.takes_new_untitled):
                return
            bar = Bar(int(total) if total.isdecimal() else None, is_titled)
            self._bars[total, is_titled] = bar
        printed = float(rate) if rate and rate != "?" else 0
        elapsed_s = clock_s(clock)
        bar.count, bar.longest_s, self._latest = int(count), max(bar.longest_s, elapsed_s), bar
        printed_s = printed if is_seconds or not printed else 1 / printed
        bar.progress.add(bar.count, elapsed_s, printed_s)


def clock_s(clock: str) -> int:
    """Returns the seconds in `MM:SS` or `H:MM:SS`."""
    return int(clock[:-6] or 0) * 3600 + int(clock[-5:-3]) * 60 + int(clock[-2:])


def _may_train(bar: Bar) -> bool:
    is_brief = bar.is_finished and (bar.count < _FEWEST_STEPS or bar.longest_s < _SHORTEST_S)
    return not is_brief and bar.longest_s >= _QUICKEST_S * bar.count


@lru_cache(maxsize=1024)
def _title(text: str) -> _Title:
    """Says what the text before a bar calls it."""
    text = text.rpartition("}")[2][-200:]  # a record may be glued to it
    if _OTHER_WORK.search(text):
        return "other work"
    title = _PREFIX.sub("", text, count=1)
    if _TRAINING.search(title):
        return "training"
    return "unknown" if title.rstrip().endswith(":") else "none"
