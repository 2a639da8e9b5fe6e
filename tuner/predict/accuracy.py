"""Predictions against a table's results."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.predict.forecast import Forecast
from tuner.tables.rows import Row


@dataclass(frozen=True)
class Accuracy:
    """Errors are medians, and each figure is None where the table has no such result."""

    time_error: float | None  # of contenders: runs with at least half their sweep's best speed
    memory_error: float | None
    fit_called_fit: float | None
    oom_called_oom: float | None

    @classmethod
    def of(cls, rows: Sequence[Row], forecast: Forecast) -> "Accuracy":
        best: defaultdict[str, float] = defaultdict(float)
        for row in rows:
            best[row.sweep] = max(best[row.sweep], row.rate)
        times, peaks = [], []
        calls: defaultdict[str | None, list[bool]] = defaultdict(list)
        predicted = zip(forecast.step_s, forecast.tensors.total, forecast.fits, strict=True)
        for row, (step_s, peak_mib, fits) in zip(rows, predicted, strict=True):
            if row.step_s and 2 * row.rate >= best[row.sweep] > 0:
                times.append(abs(step_s / row.step_s - 1))
            if row.rate and row.mem_alloc_mib:
                peaks.append(abs(peak_mib / row.mem_alloc_mib - 1))
            if row.gpu_mem_gib:
                calls[row.status].append(bool(fits) == (row.status == "ok"))
        return cls(
            *(statistics.median(errors) if errors else None for errors in (times, peaks)),
            *(statistics.fmean(calls[kind]) if calls[kind] else None for kind in ("ok", "oom")),
        )
