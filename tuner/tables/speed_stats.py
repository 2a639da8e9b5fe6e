"""OneFlow's "Speed stats" blocks: a line for each framework and case."""

import re

from tuner.tables.cells import Columns
from tuner.tables.numbers import NUMBER, Mark, UnreadableError, number_of

_GAP = r"[\s,;\"]+"  # a spreadsheet may have put its own between the words
_GPU = re.compile(rf"GPU{_GAP}Name:{_GAP}(.+)")
_LINE = re.compile(
    rf"(?<![\w.+-])(?P<build>[\w.+-]+){_GAP}(?P<model>[\w.+-]+){_GAP}time:{_GAP}"
    rf"(?P<ms>{NUMBER}) ?ms{_GAP}\(={_GAP}(?P<total>{NUMBER}) ?ms{_GAP}/{_GAP}(?P<steps>[1-9]\d*)"
    rf"{_GAP}input_shape=\[(?P<batch>\d+)(?P<shape>[^\]]*)\]"
    rf"(?:[^)]*?world{_GAP}size=(?P<ranks>\d+))?"
)


def gpu_in(line: str) -> str | None:
    found = _GPU.search(line)
    return found and re.sub(_GAP, " ", found[1]).strip()


def is_a_timing(line: str) -> bool:
    return "time:" in line and "input_shape" in line


def read_timing(line: str, mark: Mark) -> Columns:
    found = _LINE.search(line)
    if found is None:
        raise UnreadableError("it is not `NAME MODEL time: 1ms (= 9ms / 9, input_shape=[...])`")
    step_ms, total_ms = number_of(found["ms"], mark), number_of(found["total"], mark)
    if abs(total_ms / int(found["steps"]) - step_ms) > max(0.1, 0.01 * step_ms):
        raise UnreadableError(f"{total_ms:g} ms / {found['steps']} is not {step_ms:g} ms")
    batch, ranks = int(found["batch"]), int(found["ranks"] or 1)
    shape = "x".join(re.findall(r"\d+", found["shape"]))
    return {
        "case": f"{found['model']} {shape}, batch {batch}, world size {ranks}",
        "model": found["model"],
        "framework": found["build"],
        "build": found["build"],
        "gpus": ranks,
        "dp": ranks,
        "mbs": batch,
        "gbs": batch * ranks,
        "step_s": round(step_ms / 1000, 12),
    }
