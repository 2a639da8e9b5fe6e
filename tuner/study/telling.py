"""The sentences that tell how a trial and a search have ended."""

from dataclasses import dataclass

from tuner.records import Trial
from tuner.results.notes import advice
from tuner.results.ranking import Ranking
from tuner.search.loop import SearchEnd
from tuner.spec.units import counted
from tuner.store.folder import StudyFolder


def outcome_of(trial: Trial, folder: StudyFolder) -> str:
    """A trial's measurement, why it failed, or that it is running."""
    if trial.result is None:
        return "running"
    if trial.measurement:
        return str(trial.measurement)
    if trial.state == "pruned":
        doubt = f", suspected from {trial.result.cause}" if trial.result.is_suspected else ""
        return f"pruned, out of memory ({trial.outcome}){doubt}"
    log = folder.log_of(trial)
    return f"failed ({trial.outcome}): {trial.result.cause}" + (f"\n    log: {log}" if log else "")


@dataclass(frozen=True)
class Summary:
    """A study's ranking after one run, and why that run ended."""

    ranking: Ranking
    ending: SearchEnd

    def __str__(self) -> str:
        """Why the search stopped, and what its failures ruled out."""
        text = f"Stopped: {self.ending.reason}."
        if ruled_out := len(self.ending.candidates.ruled_out):
            text += f" Running out of memory ruled out {counted(ruled_out, 'untried layout')}."
        if rejected := len(self.ending.candidates.rejected):
            text += f" Other failures ruled out {rejected} that should fail alike."
        return text

    @property
    def failure(self) -> str | None:
        """Why the search ended with no best layout, and what would help. None if it has one."""
        ranking = self.ranking
        if ranking.best:
            return None
        if self.ending.is_cut_short or not ranking.trials:
            return (
                "time ran out before a layout was measured at the full batch. Continue with "
                "`tune resume`, in a new allocation or with more --time or --gpu-hours."
            )
        if ranking.ranked:
            return "layouts ran, but none of them can win. The notes above say why."
        untried, verdict = len(self.ending.candidates.untried), "no layout ran."
        if any(trial.state == "pruned" for trial in ranking.trials):
            verdict = "nothing fits so far." if untried else "nothing fits."
        return "\n  ".join([f"{verdict} What would help:", *advice(ranking, untried)])
