"""The loss check in the report: each layout's result, and the curves of those that matter.

The reference is the layout that the others are compared with: the user's own, if it ran.
"""

from collections.abc import Iterator

import plotly.graph_objects as go

from tuner.knobs.layout import Layout
from tuner.records import Trial
from tuner.report.figures import GOLD, GREY, RED, Chart, count_along_x, figure_of, label
from tuner.results.loss_check import LossCheck
from tuner.results.ranking import Ranking

_MOST_FAILED = 5  # curves; the table of trials names every one


def loss_result(losses: LossCheck, layout: Layout) -> str:
    """One word on a layout's loss check, or none if it was not compared."""
    layout = layout.effective()
    if layout in losses.faults:
        return "FAILED"
    if layout == losses.reference:
        return "reference" if any(losses.compared.values()) or losses.faults else ""
    return "agrees" if losses.compared.get(layout) else ""


def loss_chart(ranking: Ranking) -> Chart | None:
    """Charts the loss of the reference, the best layout and the fastest that failed the check."""
    logged = sorted((t for t in ranking.trials if t.measurement and _losses(t)), key=_worth)
    longest = {trial.layout.effective(): trial for trial in logged}
    lines, named = [], set()
    for layout, role, color, width in _shown(ranking):
        if trial := longest.pop(layout, None):
            is_whole, _ = _worth(trial)
            name = role if is_whole else f"{role} (short steps)"
            style = {"color": color, "width": width, "dash": "solid" if is_whole else "dot"}
            line = go.Scatter(x0=1, y=_losses(trial), text=label(trial), mode="lines", line=style)
            lines.append(line.update(name=name, showlegend=name not in named))
            named.add(name)
    if not lines:
        return None
    figure = figure_of("applied step", "loss", *lines).update_layout(showlegend=True, height=240)
    count_along_x(figure, 1, max(len(line.y) for line in lines))
    return Chart("The loss check", "A few steps show only gross faults.", figure)


def _shown(ranking: Ranking) -> Iterator[tuple[Layout, str, str, float]]:
    """Yields each layout to draw, with its name, colour and width.

    The reference is wide, so that a curve that agrees with it does not hide it.
    """
    losses = ranking.losses
    if losses.reference:
        yield losses.reference, "your layout" if losses.is_baseline else "reference", GREY, 6
    if ranking.best:
        yield ranking.best.layout.effective(), "best", GOLD, 2
    for each in [each for each in ranking.ranked if each.fault][:_MOST_FAILED]:
        yield each.layout.effective(), "failed the check", RED, 2


def _worth(trial: Trial) -> tuple[bool, int]:
    """Orders a layout's trials: whole steps count for more than short ones, then more of them."""
    return bool(trial.measurement and trial.measurement.source == "measured"), len(_losses(trial))


def _losses(trial: Trial) -> list[float]:
    """The loss at each applied step, as the check lines them up."""
    steps = trial.result.steps if trial.result else ()
    return [step.loss for step in steps if step.is_applied and step.loss is not None]
