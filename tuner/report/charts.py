"""The charts of the search. Measured figures are filled, and all others are open.

`ran` is always the trials that have a measurement.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import Any

import plotly.graph_objects as go

from tuner.adapters.registry import problem_of_job
from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, setting_of_job
from tuner.cost.forecast import Forecast
from tuner.knobs.layout import CORE, Layout
from tuner.profiling.findings import PARTS
from tuner.records import Measurement, Trial
from tuner.report.figures import (
    BLUE,
    GOLD,
    GREY,
    RED,
    VIOLET,
    Chart,
    count_along_x,
    figure_of,
    label,
    plain,
)
from tuner.results.ranking import Ranking
from tuner.spec.job import Job
from tuner.store.rehearsals import Rehearsal

Point = tuple[float, float, str]  # its x, its y and its label
_MARKERS = {  # each role's symbol, colour and size, in the order of drawing
    "": ("circle", BLUE, 9),
    "yours": ("square", GREY, 10),
    "trains another job": ("triangle-down", RED, 10),
    "best": ("star", GOLD, 15),
}
_FILLS = {"extrapolated": "-open", "measured": ""}
_LABEL_WIDTH = 0.12  # as a share of the axis


def charts_of(ranking: Ranking, rehearsals: Sequence[Rehearsal]) -> Iterator[Chart]:
    """Yields each chart for which the study has data; none if no trial was measured."""
    ran = [trial for trial in ranking.trials if trial.measurement]
    if not ran:
        return
    yield _progress_chart(ranking, ran)
    found = (
        _memory_chart(ranking, ran, rehearsals),
        _effects_chart(ranking),
        _accuracy_chart(ranking, ran),
    )
    yield from filter(None, found)
    if ranking.best:
        yield from _breakdown_charts(ranking, ranking.best)


def forecast_of(job: Job, layouts: Sequence[Layout]) -> Forecast | None:
    """The layouts as predicted before any trial. None if there are none, or no model."""
    setting = setting_of_job(job)
    if setting is None or not layouts:
        return None
    return Forecast.of([Case(setting, layout) for layout in layouts], fitted())


def _speed(trial: Trial) -> float:
    """The trial's sustained tokens (or samples) per second; 0 if it has no measurement."""
    return trial.measurement.sustained_per_s if trial.measurement else 0


def _needed_mib(found: Measurement | Rehearsal | None) -> float:
    """The reserved peak, which is what meets the limit, or else the allocated one; or 0."""
    return (found and (found.mem_reserved_mib or found.mem_alloc_mib)) or 0


def _role(ranking: Ranking, trial: Trial) -> str:
    """The trial's key in `_MARKERS`."""
    layout = trial.layout.effective()
    if trial == ranking.best:
        return "best"
    if trial.measurement and ranking.same_job.fault(layout):
        return "trains another job"
    return "yours" if layout == ranking.baseline else ""


def _points(ranking: Ranking, trials: Sequence[Trial], x: Sequence[float]) -> Iterator[Any]:
    """Yields a trace of the trials' throughput for each kind of marker. `x` has their places."""
    groups: defaultdict[tuple[str, str], list[Point]] = defaultdict(list)
    for place, trial in zip(x, trials, strict=True):
        assert trial.measurement is not None
        point = place, _speed(trial), label(trial)
        groups[_role(ranking, trial), trial.measurement.source].append(point)
    for (role, (symbol, color, size)), (source, fill) in product(_MARKERS.items(), _FILLS.items()):
        if points := groups[role, source]:
            name = f"{role}, {source}" if role and fill else role or source
            yield _markers(name, points, symbol=symbol + fill, color=color, size=size)


def _markers(name: str, points: Sequence[Point], **marker: object) -> Any:
    x, y, text = zip(*points, strict=True)
    return go.Scatter(x=x, y=y, text=text, name=name, mode="markers", marker=marker)


def _on_the_axis(name: str, symbol: str, color: str, points: Sequence[Point]) -> Any:
    """A trace of layouts that have a memory but no speed."""
    trace = _markers(name, points, symbol=symbol, color=color, size=10, line_width=2)
    return trace.update(hovertemplate="%{text}", cliponaxis=False)


def _guide(x: Sequence[float], y: Sequence[float | None], **style: object) -> Any:
    """A grey line, which only guides the eye."""
    line = {"color": GREY, **style}
    return go.Scatter(x=x, y=y, mode="lines", line=line, showlegend=False, hoverinfo="skip")


def _memory_chart(
    ranking: Ranking, ran: Sequence[Trial], rehearsals: Sequence[Rehearsal]
) -> Chart | None:
    """Charts throughput against peak memory, if the trainer reported any."""
    job, ran = ranking.job, [trial for trial in ran if _needed_mib(trial.measurement)]
    if not ran:
        return None
    peaks = [_needed_mib(trial.measurement) for trial in ran]
    figure = figure_of("peak MiB, reserved", f"{job.spec.unit}/s", *_points(ranking, ran, peaks))
    limit_mib = job.usable_mib()
    caption = "The dashed line is the limit." if limit_mib else "This device has no limit."
    if rehearsed := [(mib, 0, plain(e.layout)) for e in rehearsals if (mib := _needed_mib(e))]:
        figure.add_trace(_on_the_axis("rehearsed", "diamond-open", VIOLET, rehearsed))
        caption += " A rehearsal has no speed."
    failed = [t for t in ranking.trials if t.result and not (t.measurement or t.is_void)]
    if forecast := forecast_of(job, [trial.layout for trial in failed]):
        needs = list(zip(forecast.needed_mib.tolist(), failed, strict=True))
        for state, name, color in (("pruned", "out of memory", RED), ("failed", "failed", GREY)):
            if own := [(need, 0, label(trial)) for need, trial in needs if trial.state == state]:
                figure.add_trace(_on_the_axis(f"{name} (predicted MiB)", "x-thin-open", color, own))
    elif failed:
        caption += " Failed trials are left out, as their memory is not known."
    if limit_mib:
        figure.add_vline(limit_mib, line_dash="dash", line_color=RED, line_width=2, opacity=1)
    figure.update_layout(xaxis_rangemode="tozero", yaxis_rangemode="tozero", showlegend=True)
    return Chart("Throughput against memory", caption, figure)


def _progress_chart(ranking: Ranking, ran: Sequence[Trial]) -> Chart:
    """Charts each trial's throughput, and the search's best so far, by trial number."""
    searched = [trial for trial in ranking.trials if trial.phase == "search"]
    faults = {each.key for each in ranking.ranked if each.fault}
    speeds = (0 if trial.layout.effective() in faults else _speed(trial) for trial in searched)
    best_so_far = [speed or None for speed in accumulate(speeds, max)]
    line = _guide([trial.number for trial in searched], best_so_far, shape="hv", width=1.5)
    points = _points(ranking, ran, [trial.number for trial in ran])
    figure = figure_of("trial", f"{ranking.job.spec.unit}/s", line, *points)
    figure.update_layout(yaxis_rangemode="tozero", showlegend=True)
    count_along_x(figure, 0, ranking.trials[-1].number)
    caption = "The line is the fastest of the search so far."
    caption += " The last points are the final." * (ran[-1].phase == "confirm")
    return Chart("Throughput by trial", caption, figure)


def _effects_chart(ranking: Ranking) -> Chart | None:
    """Charts the best throughput for each value of each knob that varied, if any did."""
    sound = [each for each in ranking.ranked if not each.fault]
    fastest: defaultdict[str, dict[Any, Measurement]] = defaultdict(dict)
    knobs = (*CORE, *problem_of_job(ranking.job).own_knobs)
    for each in sound:
        layout, found = each.key, ranking.figures_of((each.whole_runs or [each.trial])[0])
        for knob in (knob for knob in knobs if layout[knob] is not None):
            fastest[knob.name].setdefault(layout[knob], found)
    varied = {name: own for name, own in fastest.items() if len(own) > 1}
    if not varied:
        return None
    top = ranking.speed_of(sound[0].key)
    lowest = min(found.sustained_per_s for own in varied.values() for found in own.values()) / top
    figure = figure_of("share of the fastest", "")
    for name, own in varied.items():
        shares = [found.sustained_per_s / top for found in own.values()]
        words = [plain(value).lower() for value in own]
        figure.add_scatter(
            x=shares,
            y=[plain(name)] * len(own),
            text=[words[0], *_merged(words[1:], shares[1:], _LABEL_WIDTH * (1 - lowest))],
            hovertext=words,
            hoverinfo="x+text",
            mode="markers+text",
            textposition=["middle right", *["top center"] * (len(own) - 1)],
            marker_symbol=["circle" + _FILLS[found.source] for found in own.values()],
        )
    figure.update_traces(marker_size=9, marker_color=BLUE, cliponaxis=False, showlegend=False)
    figure.update_xaxes(tickformat=".0%").update_yaxes(range=[len(varied) - 0.5, -0.7])
    figure.update_layout(margin_r=60, height=max(290, 34 * len(varied) + 60))
    caption = "The search's fastest layout with each value. Other knobs differ too."
    if any(each.measurement.source == "extrapolated" for each in sound):
        caption += " Open points are extrapolated."
    return Chart("Each knob's values", caption, figure)


def _merged(words: Sequence[str], places: Sequence[float], width: float) -> list[str]:
    """Labels for points at falling places. One within `width` of an earlier label joins it."""
    labels, first = list(words), 0
    for n in range(1, len(labels)):
        if places[first] - places[n] <= width:
            labels[first], labels[n] = f"{labels[first]}, {words[n]}", ""
        else:
            first = n
    return labels


def _accuracy_chart(ranking: Ranking, ran: list[Trial]) -> Chart | None:
    """Charts the trials' throughput against the predicted one, if the cost models apply."""
    forecast = forecast_of(ranking.job, [trial.layout for trial in ran])
    if forecast is None:
        return None
    predicted, unit = (forecast.tokens / forecast.step_s).tolist(), ranking.job.spec.unit
    ends = [0, 1.05 * max(*predicted, *map(_speed, ran))]
    line = _guide(ends, ends, dash="dot")
    points = _points(ranking, ran, predicted)
    figure = figure_of(f"predicted {unit}/s", f"{unit}/s in the trial", line, *points)
    caption = "As predicted before any trial had run. On the dotted line the two are equal."
    return Chart("Trials against the prediction", caption, figure.update_layout(showlegend=True))


def _profile_chart(ranking: Ranking, best: Trial) -> Chart | None:
    """Charts the user's step and the best one's side by side, as their profiles measured them."""
    layouts = {"best": best.layout.effective()}
    if ranking.baseline and ranking.baseline != layouts["best"]:
        layouts["yours"] = ranking.baseline
    profiles = {name: found for name, x in layouts.items() if (found := ranking.profile_of(x))}
    if "best" not in profiles:
        return None
    figure = figure_of("measured s", "")
    for part, color in zip(PARTS, (BLUE, VIOLET, GOLD, RED, GREY), strict=True):
        sizes = [dict(each.shares)[part] * each.step_s for each in profiles.values()]
        figure.add_bar(x=sizes, y=list(profiles), name=part, orientation="h", marker_color=color)
    figure.update_layout(barmode="stack", showlegend=True, legend_traceorder="normal")
    caption = " ".join(
        f"{name.capitalize()}: {', '.join(x.cause for x in each.bottlenecks) or 'no finding'}."
        for name, each in reversed(profiles.items())
    )
    return Chart("Where a step's time goes", f"Measured. {caption}", figure)


def _breakdown_charts(ranking: Ranking, best: Trial) -> Iterator[Chart]:
    """Yields the best layout's step time and memory by part: measured, or else predicted."""
    forecast, measured = forecast_of(ranking.job, [best.layout]), _profile_chart(ranking, best)
    yield from filter(None, [measured])
    if forecast is None:
        return
    kinds = (("time", "s", forecast.timing), ("memory", "MiB", forecast.tensors))
    for title, unit, parts in kinds[bool(measured) :]:
        sizes = sorted((float(part[0]), name.replace("_", " ")) for name, part in parts.items())
        sizes = [(size, name) for size, name in sizes if size > parts.total[0] / 1000]
        bars = go.Bar(
            x=[size for size, _ in sizes],
            y=[name for _, name in sizes],
            text=[f"{size / parts.total[0]:.0%}" for size, _ in sizes],
            orientation="h",
            textangle=0,
            marker={"color": "rgba(59,130,246,0.2)", "line": {"color": BLUE, "width": 1}},
        )
        caption = "Predicted by the cost models, and not measured."
        figure = figure_of(f"predicted {unit}", "", bars)
        yield Chart(f"Where the best layout's {title} goes", caption, figure)
