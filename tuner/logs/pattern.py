"""Any log, by the pattern in `trainer.step_time`."""

import math
import re
from collections.abc import Iterator

from tuner.logs.readings import NUMBER, WHOLE, Reader, Reading, Step, resolution_of

_VALUE = rf"['\"]?(?:\s*[:=]\s*|\s+)['\"]?(?:tensor\()?(?P<value>{NUMBER})"
_LOSS = re.compile(rf"\b(?:train_|training_|lm_|(?P<kind>[a-z]{{1,20}})[ /.-])?loss{_VALUE}", re.I)
_OTHER_LOSSES = re.compile(r"val|valid|validation|eval|test|best|min|max|aux|z|balancing", re.I)
_GRAD_NORM = re.compile(rf"\b(?:grad(?:ient)?[ _-]?norm|gnorm){_VALUE}", re.I)
_STEP_NUMBER = re.compile(
    rf"(?<![/\w])(?:global_step|step|iter|iteration)['\"]?[ :=]+({WHOLE})(?![\d.]| ?m?s(?:ec|\b))",
    re.I,
)
_BAR_COUNT = re.compile(rf"\| ({WHOLE})/\d+ \[")


class PatternLog(Reader):
    """Reads step times with the user's regular expression.

    The group `ms` holds milliseconds. Without it, `s` or the first other group holds seconds.
    The step's number, loss and gradient norm come from the groups `step`, `loss` and `grad_norm`,
    or else from the usual words, as in `step 7 | loss: 2.5`. The last two may be on earlier lines.
    """

    def __init__(self, pattern: str) -> None:
        self._pattern, self._steps = re.compile(pattern), 0
        others = {self._pattern.groupindex.get(name) for name in ("step", "loss", "grad_norm")}
        self._time_group = min(set(range(1, self._pattern.groups + 1)) - others, default=0)
        self._loss: float | None = None
        self._grad_norm: float | None = None

    def read(self, line: str) -> Iterator[Reading]:
        lower = line.lower()  # looking for a word first is many times faster
        if "loss" in lower and (loss := _training_loss(line)) is not None:
            self._loss = loss
        if "norm" in lower and (norm := _GRAD_NORM.search(line)):
            self._grad_norm = float(norm["value"])
        matches = list(self._pattern.finditer(line))
        for match in matches:
            named = match.groupdict()
            text = (
                named.get("ms")
                or named.get("s")
                or (self._time_group and match[self._time_group])
                or ""
            )
            in_a_second = 1000 if named.get("ms") else 1
            if not 0 < (time := _number(text, 0) or 0) < math.inf:
                continue
            self._steps += 1
            stated = _STEP_NUMBER.search(line) or _BAR_COUNT.search(line)
            stated = stated if len(matches) == 1 else None
            is_the_time = stated and stated.start(1) in (at for at, _ in match.regs[1:])
            number = named.get("step") or (stated[1] if stated and not is_the_time else "")
            yield Step(
                int(number) if re.fullmatch(WHOLE, number) else self._steps,
                time / in_a_second,
                _number(named.get("loss"), self._loss),
                grad_norm=_number(named.get("grad_norm"), self._grad_norm),
                resolution_s=resolution_of(text) / in_a_second,
            )
            self._loss = self._grad_norm = None


def _training_loss(line: str) -> float | None:
    """Returns the line's first loss that is not a validation, auxiliary or similar loss."""
    for match in _LOSS.finditer(line):
        if not _OTHER_LOSSES.fullmatch(match["kind"] or ""):
            return float(match["value"])
    return None


def _number(text: str | None, otherwise: float | None) -> float | None:
    """Parses `text` as a float, or returns `otherwise` if it is None or not a number."""
    try:
        return otherwise if text is None else float(text)
    except ValueError:
        return otherwise
