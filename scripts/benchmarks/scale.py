"""What planning and proposing cost on large spaces.

Targets: `tune plan gpt175b` on 4,096 GPUs in 2 s and 300 MB; a proposal among 10,000 layouts after
100 trials in 0.2 s; and ten times the layouts in at most ten times that.
"""

import random
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import replace

from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, setting_of_spec
from tuner.cost.forecast import Forecast
from tuner.dispatch.base import SerialDispatcher
from tuner.knobs.layout import Layout
from tuner.records import Measurement, Outcome, Result, Trial
from tuner.search.candidates import CandidatePool
from tuner.search.guided import SamplerInputs
from tuner.search.loop import Proposal, Search
from tuner.search.samplers import make_sampler
from tuner.space.dominance import Dominance
from tuner.space.enumeration import enumerate_layouts
from tuner.spec.knob_sections import KnobChoices
from tuner.spec.profile import profiles
from tuner.store.study import Study
from tuner.trainers.registry import problem_of
from tuner.trainers.specs import load_spec

PLAN = ("plan", "gpt175b", "--gpus", "4096", "--hardware", "a100-80g", "--json")
KNOBS = KnobChoices(interleave=(1, 2, 3, 4, 6), recompute_layers=(1, 2, 3, 4))
SPEC = load_spec("gpt175b").model_copy(update={"knobs": KNOBS, "gbs": (1536, 2304, 3072)})
SETTING = setting_of_spec(SPEC, profiles()["a100-80g"], 8)


class SlowNetwork(SerialDispatcher):
    """Made-up results: only their number matters here."""

    def run(self, trial: Trial) -> Result:
        slow = SETTING.profile.model_copy(update={"network_gb_s": 8})
        true = Forecast.of([Case(replace(SETTING, profile=slow), trial.layout)], fitted())
        if not true.fits[0]:
            return Result(Outcome.OOM_DEVICE)
        step_s = true.step_s[0] * random.Random(trial.number).uniform(0.97, 1.03)
        figures = {"mem_alloc_mib": float(true.tensors.total[0])}
        return Result(Outcome.OK, Measurement((float(step_s),), int(true.tokens[0]), **figures))


def proposal_s(space: list[Layout]) -> float:
    """From the end of one trial to the start of the next: candidates, refit, choice and journal."""
    guide = SamplerInputs(lambda layout: Case(SETTING, layout), SPEC.trial, min_gain=0)
    sampler = make_sampler("guided", space, 0, guide)
    search = Search(
        Study.in_memory(), CandidatePool(space, Dominance(SPEC.layers)), sampler, budget=1000
    )
    for layout in space[:100]:
        search.try_one(Proposal([layout], "search"), SlowNetwork(), lambda _: None)
    taken = []
    for _ in range(7):
        start = time.perf_counter()
        search.try_one(search.next_proposal(), SlowNetwork(), lambda _: None)
        taken.append(time.perf_counter() - start)
    return statistics.median(taken)


def main() -> int:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-P", "-m", "tuner", *PLAN], check=True, capture_output=True)
    plan_s = time.perf_counter() - start
    plan_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    print(f"plan: {plan_s:.2f} s and {plan_mb:.0f} MB; targets 2 s and 300 MB")
    layouts = random.Random(0).sample(enumerate_layouts(problem_of(SPEC, 384, 8)), 100_000)
    small_s, large_s = proposal_s(layouts[:10_000]), proposal_s(layouts)
    print(f"a proposal among 10,000: {small_s:.3f} s; target 0.2 s")
    print(f"among 100,000: {large_s:.3f} s, which is {large_s / small_s:.1f} times that; target 10")
    return int(plan_s > 2 or plan_mb > 300 or small_s > 0.2 or large_s > 10 * small_s)


if __name__ == "__main__":
    sys.exit(main())
