"""Studies on two CPU ranks, under a cap that half the layouts exceed. The memory model is 30% low.

Each runs with `trial.rehearse` false, true and auto. Target: a trial runs out of memory without
rehearsals, and none does with them.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from _trials import tiny_spec

from tuner.adapters.registry import problem_of
from tuner.cost import forecast
from tuner.cost.cases import setting_of_spec
from tuner.cost.memory.peak import Tensors, context_mib, tensors_of
from tuner.cost.plan import Plan
from tuner.records import Outcome
from tuner.spec.job import Request
from tuner.spec.profile import profiles
from tuner.spec.schema import Spec
from tuner.store.folder import StudyFolder
from tuner.store.rehearsals import read_rehearsals
from tuner.study.session import run_study

RANKS, LOW = 2, 0.7


def spec_of(rehearse: bool | str) -> Spec:
    """Whole trials of a model that is mostly state, which the search trusts the models on."""
    return tiny_spec(
        model={"hidden": 256, "seq": 32},
        gbs=24,
        knobs={"dp": RANKS, "mbs": [1, 2, 3, 4, 6, 12], "recompute": "none"},
        budget={"trials": 3},
        trial={"rehearse": rehearse, "shorten": False, "steps": 2, "max_steps": 2},
        final={"finalists": 1, "rounds": 1, "extra_rounds": 0},
    )


def median_need_mib(spec: Spec) -> float:
    """By the memory model as it ships, which `scripts/bench memory` checks."""
    setting = setting_of_spec(spec, profiles()["cpu"], RANKS)
    found = Plan.of(problem_of(spec, RANKS, RANKS), setting).forecast
    return float(np.median(found.needed_mib + context_mib(setting, found.knobs)))


def study(spec: Spec, cap_mib: float) -> tuple[int, str]:
    """Runs a study with the model low, and returns its failures for memory and a summary."""
    forecast.tensors_of = lambda *given: Tensors(*(LOW * x for _, x in tensors_of(*given).items()))
    request = Request(spec=spec, gpus=RANKS, device="cpu", memory_mib=cap_mib, address="local")
    with tempfile.TemporaryDirectory() as scratch:
        folder = StudyFolder(Path(scratch, "study"))
        ranking = run_study(request, folder, lambda _: None).ranking
        outcomes = [each.outcome for each in read_rehearsals(folder)]
    searched = sum(trial.phase == "search" for trial in ranking.trials)
    failures = sum(trial.outcome is Outcome.OOM_DEVICE for trial in ranking.trials)
    return failures, (
        f"{failures} of {searched} trials out of memory; {len(outcomes)} rehearsals, "
        f"{outcomes.count('oom')} out of memory and {outcomes.count('failed')} failed; "
        f"best {ranking.best and ranking.best.layout}"
    )


def main() -> int:
    is_met, context = True, multiprocessing.get_context("spawn")
    cap_mib = round(median_need_mib(spec_of(False)))
    for rehearse in (False, True, "auto"):
        with ProcessPoolExecutor(1, context) as own:  # a process can start Ray only once
            failures, summary = own.submit(study, spec_of(rehearse), cap_mib).result()
        print(f"under {cap_mib} MiB, rehearse {rehearse}: {summary}", flush=True)
        is_met &= bool(failures) == (rehearse is False)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
