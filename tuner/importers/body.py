"""Reads the rows under a header into runs, and says what was left out or assumed.

A figure is a measured time, throughput or memory peak. An odd cell is one that cannot be read. It
becomes a note, and costs its row only if that leaves the row no speed. Under a status, it
leaves the run with none.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import starmap

from tuner.importers.cells import UNKNOWN, Stated, is_a_mark, read_cell
from tuner.importers.checking import ImportedRun, Skipped, run_of
from tuner.importers.header import Header
from tuner.importers.headings import VAGUE, Heading
from tuner.importers.vocabulary import FIGURES, OOM, SPEED
from tuner.knobs.layout import CORE_BY_NAME
from tuner.tables.case_names import ACCUMULATION, NODES
from tuner.tables.numbers import decimal_mark
from tuner.tables.rows import Run, UnreadableError
from tuner.tables.splitting import Line

_RESULTS = (*FIGURES, "tflops", "status", OOM, "note")
_DITTO = re.compile(r"(?i)same(?: as above)?|ditto|\u3003|同上")


def read_body(header: Header, rows: Sequence[Line], file: str) -> Iterator[ImportedRun | Skipped]:
    """Yields a run, or the reason for skipping it, for each row and build; and any notices."""
    notes = [heading for heading in header.headings if heading.text and heading.is_a_note]
    listed = ", ".join(repr(heading.text) for heading in notes)
    if header.lack:
        reason = f"no column of this table is known as {header.lack}"
        if notes:
            reason += f". If one of {listed} is, say so, as in {notes[-1].option()}"
        yield Skipped(file, header.line, reason, headings=header.names)
        return
    if notes:
        reason = f"kept only as notes: {listed}. To read one, give {notes[0].option()}"
        yield Skipped(file, header.line, reason, is_a_notice=True)
    body = _Body(header, rows)
    for line, run in body.runs():
        if isinstance(run, Run):
            yield ImportedRun(run, file, line, headings=header.names)
        else:
            yield Skipped(file, line, run, headings=header.names)
    for reason, lines in body.notices.values():
        more = f" ({len(lines) - 1} more like it)" * (len(lines) > 1)
        yield Skipped(file, min(lines), reason + more, is_a_notice=True)


class _Body:
    """Reads a table's rows in order, and gathers one notice of each kind for each column."""

    def __init__(self, header: Header, rows: Sequence[Line]) -> None:
        self.notices: dict[tuple[str, str], tuple[str, set[int]]] = {}  # a reason, and its lines
        self._header, self._line = header, header.line
        self._rows = [(line.number, header.cells(line.text)) for line in rows]
        self._above = [""] * len(header.headings)
        for heading in header.headings:
            if heading.field == SPEED and heading.rank == VAGUE:
                fix = heading.option("ignore")
                self._say(heading, "vague", f"a time is read as one step's. If not, give {fix}")
        fields = list(enumerate(heading.field for heading in header.headings))
        self._figures = [place for place, field in fields if field in (*FIGURES, "tflops")]
        others = [place for place, field in fields if field not in ("model", "build")]
        self._mark = decimal_mark([cells for _, cells in self._rows], self._figures, others)

    def runs(self) -> Iterator[tuple[int, Run | str]]:
        """Yields each row's line, with its run for each build or the reason why it has none."""
        for line, cells in self._rows:
            self._line = line
            try:
                self._above = self._filled(self._header.fitted(cells, self._figures))
            except UnreadableError as error:
                yield line, str(error)
                continue
            for build in self._header.build_names:
                try:
                    yield line, self._run(self._above, build)
                except UnreadableError as error:
                    yield line, f"for {build}, {error}" if build else str(error)

    def _say(self, heading: Heading, kind: str, reason: str) -> None:
        """Records a notice about a column on this line."""
        first = _cause(heading, reason), set[int]()
        self.notices.setdefault((heading.text, kind), first)[1].add(self._line)

    def _filled(self, cells: list[str]) -> list[str]:
        """Repeats the settings above for a ditto, and for the blanks that open a grouped row."""
        if any(heading.field == "sweep" for heading in self._header.headings):
            return cells  # in tune's own CSV, a blank is a value that is not known
        filled = list(cells)
        for place, heading in enumerate(self._header.headings):
            cell, above = cells[place], self._above[place]
            if heading.field in _RESULTS or not above:
                continue
            if _DITTO.fullmatch(cell):
                filled[place] = above
            elif not any(cells[: place + 1]) and not is_a_mark(above):
                filled[place] = above
                self._say(heading, "above", f"a blank is read as {above!r}, the same as above")
            elif not cell and heading.field in CORE_BY_NAME:
                fix = "Fill it in if it means the same as above"
                self._say(heading, "blank", f"a blank is not known{_if_a_knob(heading)}. {fix}")
        return filled

    def _run(self, cells: Sequence[str], build: str) -> Run:
        """Returns the row's run for `build`. Columns of no build count for every one."""
        header = self._header
        own = [
            (h, c) for h, c in zip(header.headings, cells, strict=True) if h.build in ("", build)
        ]
        figures = [heading.text for heading, _ in own if heading.field in FIGURES]
        if twice := [text for text in figures if figures.count(text) > 1]:
            raise UnreadableError(f"the header on line {header.line} has {twice[0]!r} twice")
        parts: list[Stated] = []
        odd: list[tuple[Heading, UnreadableError]] = []
        for heading, cell in own:
            try:
                parts.append(read_cell(heading, cell, self._mark))
            except UnreadableError as error:
                parts.append({UNKNOWN: f"{heading.text}: {cell}"})
                odd.append((heading, error))
        parts.append({name: text for name, text in (("build", build), ("gpu", header.gpu)) if text})
        untimed = [each for each in odd if each[0].field == SPEED]
        try:
            run = run_of(parts)
        except UnreadableError as error:
            causes = [_cause(*untimed[0])] if untimed else [*starmap(_cause, odd[:1]), str(error)]
            raise UnreadableError("; ".join(causes)) from None
        if run.status in ("oom", "failed"):  # its figures, as in `>80`, do not matter
            odd = [each for each in odd if each[0].field not in FIGURES]
        elif untimed and not run.has_run:
            raise UnreadableError(_cause(*untimed[0]))
        elif any(heading.field in ("status", OOM) for heading, _ in odd):
            run = run.model_copy(update={"status": None})
        if odd and header.has_loose_notes:  # an odd cell is the only sign of a shifted row
            raise UnreadableError(_cause(*odd[0]))
        for heading, problem in odd:
            self._say(heading, "odd", f"{problem}. It is kept as a note{_if_a_knob(heading)}")
        return _with_lone_factors_noted(run, own)


def _with_lone_factors_noted(run: Run, cells: Sequence[tuple[Heading, str]]) -> Run:
    """Notes the nodes and micro-batches, which a run keeps only as part of its gpus and gbs."""
    products: dict[str | None, int | None] = {ACCUMULATION: run.gbs, NODES: run.gpus}
    lone = [f"{h.text}: {c}" for h, c in cells if c.isdigit() and not products.get(h.field, 1)]
    note = "; ".join(filter(None, [run.note, *lone]))
    return run.model_copy(update={"note": note}) if lone else run


def _cause(heading: Heading, problem: object) -> str:
    """Words a problem with a cell."""
    return f"under {heading.text!r}, {problem}"


def _if_a_knob(heading: Heading) -> str:
    """Returns a warning for a column that the search reads, and else nothing."""
    is_optional = heading.field in CORE_BY_NAME.keys() - {"dp", "mbs", "gbs"}
    return f", so a search takes {heading.field} as off" * is_optional
