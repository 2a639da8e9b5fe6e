"""What the report's charts share: their type, their colours and their frame."""

import html
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from tuner.records import Trial

# Each shows on a light page and on a dark one. style.css has the same.
BLUE, GOLD, RED, GREY, VIOLET = "#3b82f6", "#d97706", "#ef4444", "#8492a6", "#a855f7"
_CLEAR, _GRID = "rgba(0,0,0,0)", "rgba(132,146,166,0.2)"


@dataclass(frozen=True)
class Chart:
    """A Plotly figure with its title and caption."""

    title: str
    caption: str
    figure: Any


def figure_of(x: str, y: str, *traces: Any) -> Any:
    """Returns a figure in the report's style, with the axis titles `x` and `y`."""
    axis = {"automargin": True, "gridcolor": _GRID, "zeroline": False, "fixedrange": True}
    axis |= {"ticks": "outside", "ticklen": 3, "tickcolor": _CLEAR}  # a gap before the labels
    layout = go.Layout(
        template="none",
        height=290,
        margin={"l": 10, "r": 10, "t": 10, "b": 10},
        paper_bgcolor=_CLEAR,
        plot_bgcolor=_CLEAR,
        font={"family": "system-ui, sans-serif", "size": 12},
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom", "itemclick": False},
        xaxis=axis | {"title": {"text": x, "standoff": 8}, "showline": True, "linecolor": GREY},
        yaxis=axis | {"title": {"text": y, "standoff": 8}},
    )
    return go.Figure(list(traces), layout)


def count_along_x(figure: Any, first: int, last: int) -> None:
    """Makes the horizontal axis one of whole numbers, such as steps, from `first` to `last`."""
    gap = max(0.5, (last - first) / 40)
    figure.update_xaxes(range=[first - gap, last + gap], dtick=1 if last - first < 12 else None)


def plain(text: object) -> str:
    """Escapes text for Plotly, which reads tags in it and shows an escaped quote as it is."""
    return html.escape(str(text), quote=False)


def label(trial: Trial) -> str:
    """The text that shows when the pointer is over a trial."""
    return plain(f"trial {trial.number}: {trial.layout}")
