"""The page's figures and rows, by their names in its templates.

The baseline is the user's present layout.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from tuner.export.script import launch_script
from tuner.records import Trial
from tuner.report.charts import forecast_of
from tuner.report.losses import loss_result
from tuner.report.steps import Steps
from tuner.results.formats import tflops_of
from tuner.results.payback import Payback, study_gpu_hours
from tuner.results.ranking import Ranking
from tuner.store.ledger import Ledger
from tuner.store.rehearsals import Rehearsal
from tuner.study.changes import changes_of

Part = dict[str, Any]
_USUAL_AMOUNT = {"tokens": 300e9, "samples": 100e6}


def headline(ranking: Ranking, best: Trial, spent: Ledger, amount: float | None) -> Part:
    """The figures that the page leads with, for a run of `amount` tokens (or samples)."""
    job, spec, found = ranking.job, ranking.job.spec, ranking.figures_of(best)
    amount = amount or (spec.run_samples or 0) * spec.tokens_per_sample or _USUAL_AMOUNT[spec.unit]
    speed = ranking.speeds.interval(best.layout.effective())
    step_s = found.tokens_per_step / speed.value
    peak_tflops = job.profile.flops(job.precision) / 1e12, "in a large matmul"
    if job.profile.peak_tflops and job.precision != "fp32":  # the data sheet's
        peak_tflops = job.profile.peak_tflops, "peak"
    return {
        "speed": speed,
        "step_s": step_s,
        "speedup": ranking.verdict and ranking.verdict.speedup,
        "peak_mib": found.peak_mib,
        "tflops": tflops_of(job, best.layout.gbs, step_s),
        "peak_tflops": peak_tflops,
        "amount": amount,
        "training_hours": amount / speed.value / 3600,
        "search_gpu_hours": study_gpu_hours(ranking, spent),
        "payback": Payback.of(ranking, spent),
    }


def differences(ranking: Ranking, best: Trial) -> Part | None:
    """What differs from the baseline, in knobs and in the script. None if it is best or not run."""
    baseline = next((each for each in ranking.ranked if each.is_baseline), None)
    if baseline is None or best.layout.effective() == baseline.key:
        return None
    scripts = (launch_script(ranking, trial).splitlines() for trial in (baseline.trial, best))
    before, after = ([x for x in map(str.strip, each) if x[:1] != "#"] for each in scripts)
    return {
        "steps": changes_of(ranking),
        "removed": [line for line in before if line not in after],
        "added": [line for line in after if line not in before],
        "baseline_mib": baseline.measurement.peak_mib,
    }


def trial_rows(ranking: Ranking) -> Iterator[Part]:
    """Each trial with its steps, its layout's loss check, and why it failed or does not count."""
    finalists = ranking.verdict.results if ranking.verdict else ()
    set_aside = {run.number for each in finalists for run in each.set_aside}
    left_out = {each.key for each in ranking.ranked if not each.is_eligible}
    faults = {each.key: each.fault for each in ranking.ranked}
    for trial in ranking.trials:
        layout, found = trial.layout.effective(), trial.measurement
        remarks = (
            trial.result and trial.result.cause,
            found and faults.get(layout),
            found and layout in left_out and "outside the present space",
            trial.number in set_aside and "set aside, as its repeats were far faster",
            found and not found.is_steady and "still speeding up",
            found and found.is_memory_climbing and "memory still climbing",
        )
        yield {
            "trial": trial,
            "steps": Steps.of(trial),
            "loss": loss_result(ranking.losses, layout) if found else "",
            "remark": "; ".join(each for each in remarks if each),
        }


def rehearsal_rows(ranking: Ranking, rehearsals: Sequence[Rehearsal]) -> Iterator[Part]:
    """Each rehearsal, with its layout's predicted peak and its last search trial that ended."""
    ended = (t for t in ranking.trials if t.phase == "search" and t.result and not t.is_void)
    tried = {trial.layout.effective(): trial for trial in ended}
    forecast = forecast_of(ranking.job, [each.layout for each in rehearsals])
    peaks_mib = forecast.tensors.total.tolist() if forecast else [None] * len(rehearsals)
    for each, mib in zip(rehearsals, peaks_mib, strict=True):
        yield {"rehearsal": each, "predicted_mib": mib, "trial": tried.get(each.layout.effective())}
