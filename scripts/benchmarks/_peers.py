"""Other tuners' procedures, as orders in which to try a sweep's rows.

Each is written from that tuner's own description of its loop and its rules for skipping. A row
that failed counts as out of memory, as these tuners cannot tell either.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tuner.cost.forecast import Forecast
from tuner.knobs.layout import Layout
from tuner.tables.rows import Row

_RECOMPUTE = {"none": 0, "selective": 1, "full": 2}
Skips = Callable[[Layout, Layout, bool], bool]  # this one, an earlier one, whether that ran


def model_only(rows: Sequence[Row], layouts: Sequence[Layout], forecast: Forecast) -> list[int]:
    return np.lexsort((forecast.step_s / forecast.tokens, ~forecast.fits)).tolist()


def paddle(rows: Sequence[Row], layouts: Sequence[Layout], forecast: Forecast) -> list[int]:
    """PaddlePaddle's auto_tuner, in its "performance" order."""

    def place_in_loops(n: int) -> tuple[int, ...]:
        x = layouts[n]
        return x.mp, -x.pp, x.zero, -x.mbs, _RECOMPUTE[x.recompute]

    def skips(x: Layout, earlier: Layout, ran: bool) -> bool:
        gaps = [-(x.mbs - earlier.mbs), x.zero - earlier.zero, _recompute_gap(x, earlier)]
        if _sizes(x) != _sizes(earlier) or np.count_nonzero(gaps) != 1:
            return False
        return (sum(gaps) > 0) == ran  # more frugal than one that ran, or less than one that failed

    return _in_order(sorted(range(len(rows)), key=place_in_loops), rows, layouts, skips)


def flagscale(rows: Sequence[Row], layouts: Sequence[Layout], forecast: Forecast) -> list[int]:
    """FlagScale's order, and then the rows that it leaves out."""
    order = flagscale_alone(rows, layouts, forecast)
    share = forecast.tensors.total / forecast.limit_mib
    return order + [n for n in np.argsort(-share).tolist() if n not in order]


def flagscale_alone(
    rows: Sequence[Row], layouts: Sequence[Layout], forecast: Forecast, with_skipped: bool = True
) -> list[int]:
    """FlagScale's auto_tuner, given our memory model in place of its own."""
    share = forecast.tensors.total / forecast.limit_mib
    kept = [n for n in np.argsort(-share).tolist() if 0.2 <= share[n] <= 0.8]

    def skips(x: Layout, earlier: Layout, ran: bool) -> bool:
        if ran:
            is_alike = (_sizes(x), x.zero) == (_sizes(earlier), earlier.zero)
            gaps = earlier.mbs - x.mbs, _recompute_gap(x, earlier)
            return is_alike and min(gaps) == 0 < max(gaps)
        return (
            x.mp * x.pp == earlier.mp * earlier.pp
            and min(earlier.mp - x.mp, x.mbs - earlier.mbs, earlier.zero - x.zero) >= 0
            and min(_recompute_gap(earlier, x), earlier.sequence_parallel - x.sequence_parallel)
            >= 0
        )

    return (_in_order if with_skipped else _unskipped)(kept, rows, layouts, skips)


def _in_order(
    places: list[int], rows: Sequence[Row], layouts: Sequence[Layout], skips: Skips
) -> list[int]:
    """Rows that the rules skip come last, so that a longer budget is not wasted."""
    order = _unskipped(places, rows, layouts, skips)
    return order + [n for n in places if n not in order]


def _unskipped(
    places: list[int], rows: Sequence[Row], layouts: Sequence[Layout], skips: Skips
) -> list[int]:
    order: list[int] = []
    for n in places:
        if not any(skips(layouts[n], layouts[m], rows[m].rate > 0) for m in order):
            order.append(n)
    return order


def _sizes(x: Layout) -> tuple[int, ...]:
    return x.dp, x.mp, x.pp, x.cp, x.interleave


def _recompute_gap(a: Layout, b: Layout) -> int:
    return _RECOMPUTE[a.recompute] - _RECOMPUTE[b.recompute]
