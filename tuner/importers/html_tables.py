"""Rewrites the HTML tables in a text as Markdown, with a spanning cell in each of its places."""

import re
from collections.abc import Iterator, Sequence
from html.parser import HTMLParser

from tuner.importers.splitting import Line, as_markdown

_LONGEST_SPAN = 200
_STAND_INS = {"br": "  ", "p": "  ", "sup": "^"}  # so that no two numbers run together


def with_html_rewritten(lines: Sequence[Line]) -> Iterator[Line]:
    """Yields the lines outside any `<table>`, and a line for each row inside one."""
    table = None
    for line in lines:
        if table is None and not re.search(r"(?i)(?<!\\)<table\b", line.text):
            yield line
            continue
        table = table or _Table()
        table.number = line.number
        table.feed(line.text.replace("<![", "<!") + " ")  # html.parser asserts on a stray `<![`
        if "</table" in line.text.lower() or line is lines[-1]:
            yield from table.lines()
            table = None


class _Table(HTMLParser):
    """Collects one table's cells. A cell that spans is the same list of texts in each place."""

    def __init__(self) -> None:
        super().__init__()
        self.number = 0  # of the line that is being fed
        self._numbers: list[int] = []  # of the line on which each row starts
        self._rows: dict[int, dict[int, list[str]]] = {}
        self._cell: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._numbers.append(self.number)
        elif tag in ("td", "th"):
            spans = {name: int(n) for name, n in attrs if n and re.fullmatch(r"[1-9]\d{0,3}", n)}
            down, across = (min(spans.get(n, 1), _LONGEST_SPAN) for n in ("rowspan", "colspan"))
            top, self._cell = len(self._numbers), []
            taken = self._rows.setdefault(top, {})
            left = next(place for place in range(len(taken) + 1) if place not in taken)
            for row in range(top, top + down):
                places = dict.fromkeys(range(left, min(left + across, _LONGEST_SPAN)), self._cell)
                self._rows.setdefault(row, {}).update(places)
        else:
            self._cell.append(_STAND_INS.get(tag, ""))

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th"):
            self._cell = []

    def handle_data(self, data: str) -> None:
        self._cell.append(re.sub(r"\s+", " ", data))

    def lines(self) -> list[Line]:
        """Returns the table's rows."""
        rows = (sorted(self._rows.get(n + 1, {}).items()) for n in range(len(self._numbers)))
        return as_markdown(self._numbers, (["".join(texts) for _, texts in row] for row in rows))
