"""A trial's steps, with the warm-up marked: small in its row of the table, and large as a chart."""

from dataclasses import dataclass
from typing import Literal, Self

import plotly.graph_objects as go

from tuner.records import StepRecord, Trial
from tuner.report.figures import BLUE, GREY, RED, Chart, figure_of

Kind = Literal["warm-up", "timed", "short", "skipped"]

_STYLES: dict[Kind, tuple[str, str, str]] = {  # the legend's name, the fill and the outline
    "warm-up": ("warm-up", GREY, GREY),
    "timed": ("timed", BLUE, BLUE),
    "short": ("timed, short step", "rgba(59,130,246,0.2)", BLUE),
    "skipped": ("skipped by the optimizer", RED, RED),
}
_HEIGHT = 100  # of a sparkline, in its own units
_TALLEST = 2.5  # times the slowest timed step; a first step can take a hundred times as long


@dataclass(frozen=True)
class Steps:
    """The seconds of each step of one trial, and what each counted as."""

    times_s: tuple[float, ...]
    kinds: tuple[Kind, ...]

    @classmethod
    def of(cls, trial: Trial) -> Self:
        """The steps as they ran."""
        found = trial.measurement
        timed: Kind = "short" if found and found.source == "extrapolated" else "timed"
        records = trial.result.steps if trial.result else ()

        def kind(step: StepRecord) -> Kind:
            if not step.is_applied:
                return "skipped"
            return timed if step.is_timed else "warm-up"

        return cls(tuple(step.step_s for step in records), tuple(map(kind, records)))

    def __str__(self) -> str:
        return ", ".join(f"{n} {kind}" for kind in _STYLES if (n := self.kinds.count(kind)))

    @property
    def series(self) -> list[list[float | None]]:
        """For each trace of `steps_chart`, the time of each step that is of its kind."""
        steps = list(zip(self.times_s, self.kinds, strict=True))
        return [
            [step_s if own == kind else None for step_s, own in steps] if kind in self.kinds else []
            for kind in _STYLES
        ]

    @property
    def sparkline(self) -> dict[Kind, str]:
        """An SVG path for each kind. Each step is an upright line, one unit from the last."""
        steps = list(zip(self.times_s, self.kinds, strict=True))
        timed_s = [step_s for step_s, kind in steps if kind in ("timed", "short")]
        top_s = min(max(self.times_s), _TALLEST * max(timed_s or self.times_s)) or 1
        paths: dict[Kind, str] = {}
        for place, (step_s, kind) in enumerate(steps, 1):
            height = round(_HEIGHT * min(1, step_s / top_s))
            paths[kind] = paths.get(kind, "") + f"M{place} {_HEIGHT}v-{height}"
        return paths


def steps_chart() -> Chart:
    """The chart of one trial's steps, still empty. The page fills in the chosen trial's."""
    bars = (
        go.Bar(name=name, x0=1, marker={"color": fill, "line": {"color": line, "width": 1}})
        for name, fill, line in _STYLES.values()
    )
    figure = figure_of("step", "seconds", *bars)
    figure.update_layout(barmode="overlay", showlegend=True, height=230, xaxis_showgrid=False)
    figure.update_traces(hovertemplate="step %{x}: %{y:.4~g} s")
    caption = (
        "Only timed steps count. A short step runs part of the batch, and the whole step is "
        "extrapolated from it. Choose another trial's steps in the table."
    )
    return Chart("Steps", caption, figure)
