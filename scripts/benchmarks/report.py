"""How `tune report` grows with a study's trials, before its final and after.

Target: four times the trials take at most five times as long. Start-up is left out, as it would
hide the growth. The study has a baseline, and each trial its steps and losses.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from tuner.adapters.specs import load_spec
from tuner.dispatch.base import SerialDispatcher
from tuner.records import Measurement, Outcome, Result, StepRecord, Trial
from tuner.report.page import report_of
from tuner.search.loop import Proposal, Search
from tuner.spec.job import Hardware, Job
from tuner.spec.schema import Spec
from tuner.store.folder import StudyFolder
from tuner.store.study import Study
from tuner.study.job_search import search_of

FEW, MANY, TARGET = 800, 3200, 5
STEPS = 12
HARDWARE = Hardware(
    name="A100",
    memory_mib=81050,
    gpus_per_node=8,
    default_precision="bf16",
    python="python",
    software={},
)


class MadeUp(SerialDispatcher):
    """Only the number of results matters here."""

    def run(self, trial: Trial) -> Result:
        draw = random.Random(trial.number)
        if trial.phase == "search" and trial.number % 10 == 9:
            return Result(Outcome.OOM_DEVICE)
        step_s, peak_mib = draw.uniform(5, 20), draw.uniform(2e4, 7e4)
        steps = tuple(StepRecord(step_s, 7 - n / 50, 1.5, is_timed=n > 1) for n in range(STEPS))
        figures = Measurement((step_s,) * (STEPS - 2), 2**21, 7.0, peak_mib, peak_mib)
        return Result(Outcome.OK, figures, steps=steps)


def report_s(folder: StudyFolder) -> float:
    taken = []
    for _ in range(3):
        start = time.process_time()
        report_of(folder, None)
        taken.append(time.process_time() - start)
    return min(taken)


def times_of(folder: StudyFolder, trials: int) -> dict[str, float]:
    spec = load_spec("gpt13b").overridden(trials=trials)
    spec = Spec.model_validate(spec.model_dump() | {"baseline": {"mp": 8}})
    job = Job(spec=spec, gpus=64, sampler="grid", hardware=HARDWARE)
    folder.path.mkdir()
    folder.write_job(job)
    study = Study.open(folder)
    search = search_of(job, study, lambda _: None)
    unranked = Search(study, search.pool, search.sampler, trials)  # ranking at each trial is slow
    baseline = search.ranking_of([]).baseline
    others = [layout for layout in search.pool.space if layout.effective() != baseline]
    own = [layout for layout in search.pool.space if layout.effective() == baseline]
    for layout in (own[0], *random.Random(0).sample(others, trials - 1)):
        unranked.try_one(Proposal([layout], "search"), MadeUp(), lambda _: None)
    before_s = report_s(folder)
    search.run(MadeUp(), lambda _: None)
    return {"before the final": before_s, "after the final": report_s(folder)}


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        few, many = (times_of(StudyFolder(Path(scratch, str(n))), n) for n in (FEW, MANY))
    for stage, few_s in few.items():
        print(
            f"{stage}: {few_s:.2f} s for {FEW} trials and {many[stage]:.2f} s for {MANY}, "
            f"which is {many[stage] / few_s:.1f} times that; target {TARGET}"
        )
    return int(any(many[stage] > TARGET * few[stage] for stage in few))


if __name__ == "__main__":
    sys.exit(main())
