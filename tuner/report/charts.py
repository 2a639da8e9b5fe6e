"""The report's charts. Measured figures are filled, and extrapolated or predicted ones are open.

`ran` is always the trials that have a measurement. The final is the phase after the search, which
measures the fastest layouts again.
"""

import html
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import plotly.graph_objects as go

from tuner.knobs.layout import CORE
from tuner.records import Trial
from tuner.report.facts import forecast_of
from tuner.results.ranking import Ranking
from tuner.trainers.registry import problem_of_job

_BLUE, _GOLD, _RED, _GREY = "#2563eb", "#d97706", "#dc2626", "#64748b"


@dataclass(frozen=True)
class Chart:
    """A Plotly figure with its title and caption."""

    title: str
    caption: str
    figure: Any


def charts_of(ranking: Ranking) -> Iterator[Chart]:
    """Yields each chart for which the study has data; none if no trial was measured."""
    ran = [trial for trial in ranking.trials if trial.measurement]
    if not ran:
        return
    yield _memory_chart(ranking, ran)
    yield _progress_chart(ranking, ran)
    if effects := _effects_chart(ranking):
        yield effects
    if accuracy := _accuracy_chart(ranking, ran):
        yield accuracy
    if ranking.best:
        yield from _breakdown_charts(ranking, ranking.best)


def _figure(x: str, y: str, *traces: Any) -> Any:
    """Returns a figure in the report's style, with the axis titles `x` and `y`."""
    layout = go.Layout(
        template="simple_white",
        height=310,
        margin={"l": 10, "r": 10, "t": 10, "b": 10},
        font={"family": "system-ui, sans-serif", "size": 12},
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        xaxis={"title": x},
        yaxis={"title": y},
    )
    return go.Figure(list(traces), layout)


def _label(trial: Trial) -> str:
    return html.escape(f"trial {trial.number}: {trial.layout}")  # plotly reads tags in its text


def _speed(trial: Trial) -> float:
    """The trial's sustained tokens (or samples) per second; 0 if it has no measurement."""
    return trial.measurement.sustained_per_s if trial.measurement else 0


def _points(ranking: Ranking, trials: Sequence[Trial], x: Sequence[float]) -> Iterator[Any]:
    """Yields scatter traces of the trials' throughput, one for each kind of marker.

    `x` holds each trial's position on the horizontal axis.
    """
    groups: defaultdict[str, list[tuple[float, Trial]]] = defaultdict(list)
    best = ranking.best  # read once, as it scans every trial
    for place, trial in zip(x, trials, strict=True):
        source = trial.measurement.source if trial.measurement else ""
        groups["winner" if trial == best else source].append((place, trial))
    markers = {"winner": ("star", _GOLD, 15), "extrapolated": ("circle-open", _BLUE, 9)}
    for name, points in groups.items():
        symbol, color, size = markers.get(name, ("circle", _BLUE, 9))
        yield go.Scatter(
            x=[place for place, _ in points],
            y=[_speed(trial) for _, trial in points],
            text=[_label(trial) for _, trial in points],
            name=name,
            mode="markers",
            marker={"symbol": symbol, "color": color, "size": size},
        )


def _memory_chart(ranking: Ranking, ran: Sequence[Trial]) -> Chart:
    """Charts throughput against peak memory, with failed trials at zero throughput."""
    job, peaks = ranking.job, []
    for trial in ran:
        found = trial.measurement
        peaks.append((found and (found.mem_reserved_mib or found.mem_alloc_mib)) or 0)
    figure = _figure("peak MiB", f"{job.spec.unit}/s", *_points(ranking, ran, peaks))
    failed = [t for t in ranking.trials if t.result and not (t.measurement or t.is_void)]
    forecast, limit_mib = forecast_of(ranking, failed), job.usable_mib()
    needs = forecast.needed_mib.tolist() if forecast else [limit_mib or max(peaks)] * len(failed)
    for state, name, color in (("pruned", "out of memory", _RED), ("failed", "failed", _GREY)):
        if own := [(need, t) for need, t in zip(needs, failed, strict=True) if t.state == state]:
            figure.add_scatter(
                x=[need for need, _ in own],
                y=[0] * len(own),
                text=[_label(trial) for _, trial in own],
                name=name,
                mode="markers",
                marker={"symbol": "x-thin-open", "color": color, "size": 10, "line_width": 2},
            )
    if limit_mib:
        figure.add_vline(limit_mib, line_dash="dash", line_color=_RED, line_width=2, opacity=1)
    figure.update_layout(xaxis_rangemode="tozero", yaxis_rangemode="tozero")
    caption = "The dashed line is the limit." if limit_mib else "This device has no limit."
    where = "their predicted memory" if forecast else "the right, as their memory is not known"
    caption += f" Failures lie at {where}." * bool(failed)
    return Chart("Throughput against memory", caption, figure)


def _progress_chart(ranking: Ranking, ran: Sequence[Trial]) -> Chart:
    """Charts each trial's throughput, and the best so far, by trial number."""
    searched = [trial for trial in ranking.trials if trial.phase == "search"]
    line = go.Scatter(
        x=[trial.number for trial in searched],
        y=[speed or None for speed in accumulate(map(_speed, searched), max)],
        name="best so far",
        mode="lines",
        line={"shape": "hv", "color": _GREY},
    )
    points = _points(ranking, ran, [trial.number for trial in ran])
    figure = _figure("trial", f"{ranking.job.spec.unit}/s", line, *points)
    figure.update_xaxes(dtick=1 if len(ranking.trials) <= 25 else None)
    caption = "The line is the search. Points after it are the final."
    return Chart("The best so far", caption, figure)


def _effects_chart(ranking: Ranking) -> Chart | None:
    """Charts the best throughput for each value of each knob that varied, if any did."""
    speeds: defaultdict[str, defaultdict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    knobs = (*CORE, *problem_of_job(ranking.job).own_knobs)
    for layout_result in ranking.ranked:
        layout = layout_result.layout.effective()
        for each in (each for each in knobs if layout[each] is not None):
            speeds[each.name][layout[each]].append(layout_result.measurement.sustained_per_s)
    varied = [
        (knob, value, own[value])
        for knob, own in speeds.items()
        for value in sorted(own, key=lambda value: (isinstance(value, str), value))
        if len(own) > 1
    ]
    if not varied:
        return None
    top = ranking.ranked[0].measurement.sustained_per_s
    dots = go.Scatter(
        x=[max(found) / top for _, _, found in varied],
        y=[knob.replace("_", " ") for knob, _, _ in varied],
        text=[html.escape(str(value).lower()) for _, value, _ in varied],
        hovertext=[f"{len(found)} layouts" for _, _, found in varied],
        mode="markers+text",
        textposition=["middle right" if max(f) == top else "top center" for _, _, f in varied],
        marker={"size": 9, "color": [_GOLD if max(f) == top else _BLUE for _, _, f in varied]},
        cliponaxis=False,
    )
    figure = _figure("share of the fastest", "", dots).update_xaxes(tickformat=".0%")
    figure.update_yaxes(showgrid=True, autorange="reversed").update_layout(margin_r=50)
    caption = "The fastest layout of the search with each value. Other knobs differ too."
    return Chart("Each knob's effect", caption, figure)


def _accuracy_chart(ranking: Ranking, ran: list[Trial]) -> Chart | None:
    """Charts measured against predicted throughput, if the cost models apply."""
    forecast = forecast_of(ranking, ran)
    if forecast is None:
        return None
    predicted, unit = (forecast.tokens / forecast.step_s).tolist(), ranking.job.spec.unit
    ends = [0, 1.05 * max(*predicted, *map(_speed, ran))]
    line = go.Scatter(
        x=ends, y=ends, mode="lines", name="equal", line={"dash": "dot", "color": _GREY}
    )
    points = _points(ranking, ran, predicted)
    figure = _figure(f"predicted {unit}/s", f"measured {unit}/s", line, *points)
    return Chart("Predicted against measured", "As predicted before any trial had run.", figure)


def _breakdown_charts(ranking: Ranking, best: Trial) -> Iterator[Chart]:
    """Yields the predicted breakdowns of the winner's step time and memory."""
    forecast = forecast_of(ranking, [best])
    if forecast is None:
        return
    for title, unit, parts in (("time", "s", forecast.timing), ("memory", "MiB", forecast.tensors)):
        sizes = sorted((float(part[0]), name.replace("_", " ")) for name, part in parts.items())
        sizes = [(size, name) for size, name in sizes if size > parts.total[0] / 1000]
        bars = go.Bar(
            x=[size for size, _ in sizes],
            y=[name for _, name in sizes],
            text=[f"{size / parts.total[0]:.0%}" for size, _ in sizes],
            orientation="h",
            marker={"color": "#dbeafe", "line": {"color": _BLUE, "width": 1}},
        )
        caption = "From the cost model, not measured part by part."
        figure = _figure(f"predicted {unit}", "", bars)
        yield Chart(f"Where the winner's {title} goes", caption, figure)
