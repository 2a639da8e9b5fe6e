"""What looking for a failure costs on 100 MB of a healthy run's log.

Target: at most what one search for a number costs on each of the same lines.
Lines that never repeat, such as printed samples, are shown too and have no target.
No line of 64 KiB, made of the patterns' own words, may take over 0.1 s.
"""

import random
import re
import string
import sys
import time
from collections.abc import Callable

from tuner.logs.errors.failures import Classifier
from tuner.logs.errors.patterns import ERROR_PATTERNS

MEGABYTES, TARGET, WORST_S = 100, 1, 0.1
draw = random.Random(0)
WORDS = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(5000)]


def megatron(n: int) -> str:
    return (
        f" [2026-01-02 03:04:05] iteration {n:8d}/  900000 | consumed samples: {n * 512:12d} |"
        f" elapsed time per iteration (ms): {draw.uniform(900, 1100):.1f} |"
        f" learning rate: 3.0E-04 | global batch size:   512 | lm loss: {draw.uniform(2, 9):.6E} |"
        f" loss scale: 1.0 | grad norm: {draw.random():.3f} |"
        " number of skipped iterations:   0 | number of nan iterations:   0 |"
    )


def trainer(n: int) -> str:
    if n % 2:
        bar = ("█" * (n % 40)).ljust(40)
        return f"{n % 100:3d}%|{bar}| {n}/900000 [12:34<56:07, {draw.uniform(1, 2):.2f}s/it]"
    figures = {"loss": round(draw.random(), 4), "grad_norm": draw.random()}
    return str(figures | {"learning_rate": draw.random() / 1e4, "epoch": round(n / 1e5, 2)})


def samples(_: int) -> str:
    return " ".join(draw.choices(WORDS, k=20))


def seconds(read: Callable[[int, str], object], lines: list[str]) -> float:
    start = time.process_time()
    for line in lines:
        read(0, line)
    return time.process_time() - start


def worst_s() -> float:
    texts = " ".join(text for error in ERROR_PATTERNS for text in error.messages)
    pieces = {*re.findall(r"[\w ]{3,}", texts), *" 0a.:|-", "loss ", "nan ", "1 | ", "a."}
    lines = [f"ValueError: {piece * 2**16}"[: 2**16] for piece in sorted(pieces)]
    seconds(Classifier().feed, lines[:50])  # compiles the patterns
    return max(seconds(Classifier().feed, [each]) for x in lines for each in (x, x[12:]))


def main() -> int:
    search, is_met = re.compile(r"\d+ ms").search, True
    for make in (megatron, trainer, samples):
        lines, size = [], 0
        while size < MEGABYTES * 10**6:
            lines.append(make(len(lines)))
            size += len(lines[-1].encode()) + 1
        classifier = Classifier()
        ours, one = seconds(classifier.feed, lines), seconds(lambda _, x: search(x), lines)
        print(f"{make.__name__}: {ours:.2f} s, {ours / one:.1f} times one search")
        is_met &= classifier.root_cause is None and (make is samples or ours <= TARGET * one)
    print(f"the worst line: {(worst := worst_s()):.3f} s")
    return 0 if is_met and worst <= WORST_S else 1


if __name__ == "__main__":
    sys.exit(main())
