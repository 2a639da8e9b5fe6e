"""Notices that a run's loss or gradients stopped being finite and stayed so, in any log format.

fp16 overflows on purpose while it looks for a loss scale, so one bad gradient is no failure.
"""

import math
import re
from collections import Counter

_MOST_BAD = 3  # in a row
_MOST_OVERFLOWS = 32  # in a row; fp16 needs about 20 to bring its loss scale down from 2^32

_NUMBER = r"[-+]?\d{1,30}(?:\.\d{0,30})?(?:e[-+]?\d{1,3})?"
_VALUE = rf"['\"]? ?(?:[:=]|is|became)? {{0,20}}['\"\[]?(?:tensor\()?({_NUMBER}|-?(?:nan|inf)\b)"
_LOSS = re.compile(rf"loss(?!.?(?:scal|weight|coef))[\w/]{{0,20}}+{_VALUE}")
_GRADIENT = re.compile(rf"g(?:rad(?:ient)?[ _/-]?)?norm{_VALUE}")
_SCALE = re.compile(rf"loss[ _]scale(?: to| from)?{_VALUE}")
_NEW_SCALE = re.compile(r"(?:attempted|reducing|setting) (?:dynamic )?loss scale")
_RATE = re.compile(rf"learning_rate{_VALUE}")
_NOT_MEASURED = re.compile(r"(best|lowest|min|max|clip)[\w ]{0,12}$")  # these often start as inf
_EVALUATION = re.compile(r"(val|valid|validation|test)[ _/-](lm )?$")
_SKIPPED = re.compile(r"number.of.skipped.iterations[:=] *[1-9]")
_NAN_STEPS = re.compile(r"number.of.nan.iterations[:=] *[1-9]")
_ROW = re.compile(r"[ |]*\d[\d/]*[ |]+\d[\d.g]*[ |]")  # of a table of steps, under its one heading
_NAN_CELL = re.compile(r"[\d.g/| -]+[ |]-?nan(?![^ |])")  # pandas writes a missing cell as NaN
_BAD_SHAPE = re.compile(
    rb"[ :='\"|(\[]-?(nan|inf)(?![a-z_-]| iterations)|(ing|ed|dynamic) loss scale"
)
_ROW_SHAPE = re.compile(rb"[ |/]+[.g]*[ |]")
_LOSS_SHAPE = re.compile(rb"loss[:=]")


def may_have_figure(shape: bytes) -> bool:
    """Returns False if no line of this shape can show a step's figures, good or bad."""
    return b"loss" in shape or b"norm" in shape or bool(_ROW_SHAPE.match(shape))


def may_diverge(shape: bytes) -> bool:
    """Returns False if no line of this shape can show a bad step."""
    # Megatron leaves the loss out of a step's line if it is NaN, or if the step was skipped.
    lacks_loss = b"skipped" in shape and not _LOSS_SHAPE.search(shape)
    return lacks_loss or bool(_BAD_SHAPE.search(shape))


class Divergence:
    """Follows one rank's figures. A finite one cancels the bad ones of its kind before it."""

    def __init__(self) -> None:
        self._streaks = Counter[str]()  # of bad lines in a row, by figure
        self._evidence: dict[str, str] = {}  # by figure, the line at which its streak was too long

    @property
    def is_pending(self) -> bool:
        """True if some figure was bad when it was last printed."""
        return bool(self._streaks)

    @property
    def evidence(self) -> str | None:
        """A line that shows the divergence, if the run has diverged."""
        return next(iter(self._evidence.values()), None)

    def feed(self, line: str) -> bool:
        """Takes the next line, and returns whether it reports a finite training loss."""
        text = line.lower()
        if _NEW_SCALE.search(text):
            self._count("gradient", line, is_bad=_last(_SCALE, text, math.inf) <= 1)
            return False
        losses, evaluations = _figures(_LOSS, text)
        norms = _figures(_GRADIENT, text)[0]
        has_bad_norm = not all(map(math.isfinite, norms))
        if losses:
            # The Trainer logs 0 in place of a NaN loss. One auxiliary loss may be NaN by design.
            bad = [not math.isfinite(loss) or (has_bad_norm and not loss) for loss in losses]
            self._count("loss", line, is_bad=bad[0] or 2 * sum(bad) > len(bad), most=1)
        if evaluations:
            self._count("evaluation", line, is_bad=not math.isfinite(evaluations[0]))
        if has_bad_norm or (not losses and _SKIPPED.search(text)):
            # The Trainer prints no loss scale, but holds its rate at 0 until a step is applied.
            is_scaling = _last(_SCALE, text, 1) > 1 or not _last(_RATE, text, 1)
            most = _MOST_OVERFLOWS if is_scaling and not _NAN_STEPS.search(text) else _MOST_BAD
            self._count("gradient", line, is_bad=True, most=most)
        elif norms or (losses and "skipped" in text):
            self._count("gradient", line, is_bad=False)
        if _ROW.match(text):
            self._count("row", line, is_bad=bool(_NAN_CELL.match(line.replace("G", ""))))
        return bool(losses) and "loss" not in self._streaks

    def _count(self, figure: str, line: str, *, is_bad: bool, most: int = _MOST_BAD) -> None:
        """Extends or ends a figure's streak. With `most` bad lines in a row it has diverged."""
        if not is_bad:
            self._streaks.pop(figure, None)
            self._evidence.pop(figure, None)
            return
        self._streaks[figure] += 1
        if self._streaks[figure] >= most:
            self._evidence.setdefault(figure, line)


def _figures(pattern: re.Pattern[str], text: str) -> tuple[list[float], list[float]]:
    """Returns the values that the pattern finds: those of training, and those of evaluation."""
    training: list[float] = []
    evaluation: list[float] = []
    for match in pattern.finditer(text):
        before = text[max(0, match.start() - 18) : match.start()]
        if not _NOT_MEASURED.search(before):
            (evaluation if _EVALUATION.search(before) else training).append(float(match[1]))
    return training, evaluation


def _last(pattern: re.Pattern[str], text: str, default: float) -> float:
    found = pattern.findall(text)
    return float(found[-1]) if found else default
