"""Reads a benchmark's results outside any table, as in `NAME MODEL time: 1ms (...)`."""

import re
from collections.abc import Iterator, Sequence

from tuner.importers.checking import ImportedRun, Skipped, run_of
from tuner.importers.figures import CellValues
from tuner.importers.numbers import NUMBER, DecimalMark, UnreadableError, decimal_mark, number_of
from tuner.importers.splitting import Line

_GAP = r"[\s,;\"]+"  # a spreadsheet may have put separators between the words
_GPU = re.compile(rf"GPU{_GAP}Name:{_GAP}(.+)")
_TIMING = re.compile(
    rf"(?<![\w.+-])(?P<build>[\w.+-]+){_GAP}(?P<model>[\w.+-]+){_GAP}time:{_GAP}"
    rf"(?P<ms>{NUMBER}) ?ms{_GAP}\(={_GAP}(?P<total>{NUMBER}) ?ms{_GAP}/{_GAP}(?P<steps>[1-9]\d*)"
    rf"{_GAP}input_shape=\[(?P<batch>\d+)(?P<shape>[^\]]*)\]"
    rf"(?:[^)]*?world{_GAP}size=(?P<ranks>\d+))?"
)


def read_timings(lines: Sequence[Line], file: str) -> Iterator[ImportedRun | Skipped]:
    """Yields a run for each timing line, on the GPU that was last named above it."""
    if not any("input_shape" in line.text for line in lines):
        return
    times = (found for line in lines for found in re.findall(r"([\d.,]+) ?ms", line.text))
    gpu, mark = "", decimal_mark(times)
    for number, text, _ in lines:
        if named := _GPU.search(text):
            gpu = re.sub(_GAP, " ", named[1]).strip()
        if "time:" in text and "input_shape" in text:
            try:
                yield ImportedRun(run_of([_read_timing(text, mark), {"gpu": gpu}]), file, number)
            except UnreadableError as error:
                yield Skipped(file, number, str(error))


def _read_timing(line: str, mark: DecimalMark) -> CellValues:
    """Returns the column values of a timing line, after checking its arithmetic."""
    found = _TIMING.search(line)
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
