"""What planning and proposing cost on large spaces.

Targets: `tune plan gpt175b` on 4,096 GPUs in 2 s and 300 MB; a proposal among 10,000 layouts after
100 trials in 0.2 s; and ten times the layouts in at most ten times that. For DeepSeek-V3 on 2,048
GPUs with Megatron's switches: a plan in 3 s and 400 MB, and a proposal in 0.3 s.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tuner.adapters.registry import problem_of
from tuner.adapters.specs import load_spec, sketched_spec
from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, Setting, setting_of_spec
from tuner.cost.forecast import Forecast
from tuner.cost.plan import Plan
from tuner.dispatch.base import SerialDispatcher
from tuner.knobs.layout import Layout
from tuner.records import Measurement, Outcome, Result, Trial
from tuner.search.candidates import CandidatePool
from tuner.search.loop import Proposal, Search
from tuner.search.neighbours import Neighbours
from tuner.search.sampling.guided import SamplerInputs
from tuner.search.sampling.samplers import make_sampler
from tuner.space.dominance import Dominance
from tuner.space.enumeration import enumerate_layouts
from tuner.space.switching import Switches
from tuner.spec.knob_sections import KnobChoices
from tuner.spec.profile import profiles
from tuner.store.study import Study

PLAN = ("gpt175b", "--gpus", "4096", "--hardware", "a100-80g")
KNOBS = KnobChoices(interleave=(1, 2, 3, 4, 6), recompute_layers=(1, 2, 3, 4))
SPEC = load_spec("gpt175b").model_copy(update={"knobs": KNOBS, "gbs": (1536, 2304, 3072)})
SETTING = setting_of_spec(SPEC, profiles()["a100-80g"], 8)

DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "intermediate_size": 18432,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "vocab_size": 129280,
}
EXPERTS = ("--trainer=megatron-lm", "--gpus=2048", "--gbs=8192", "--seq=4096")


@dataclass(frozen=True)
class SlowNetwork(SerialDispatcher):
    """Made-up results: only their number matters here."""

    setting: Setting

    def run(self, trial: Trial) -> Result:
        slow = self.setting.profile.model_copy(update={"network_gb_s": 8})
        true = Forecast.of([Case(replace(self.setting, profile=slow), trial.layout)], fitted())
        if not true.fits[0]:
            return Result(Outcome.OOM_DEVICE)
        step_s = true.step_s[0] * random.Random(trial.number).uniform(0.97, 1.03)
        figures = {"mem_alloc_mib": float(true.tensors.total[0])}
        return Result(Outcome.OK, Measurement((float(step_s),), int(true.tokens[0]), **figures))


def proposal_s(search: Search, dispatcher: SlowNetwork) -> float:
    """From the end of one trial to the start of the next: candidates, refit, choice and journal."""
    taken = []
    for _ in range(7):
        start = time.perf_counter()
        search.try_one(search.next_proposal(), dispatcher, lambda _: None)
        taken.append(time.perf_counter() - start)
    return statistics.median(taken)


def dense_proposal_s(space: list[Layout]) -> float:
    guide = SamplerInputs(lambda layout: Case(SETTING, layout), SPEC.trial)
    sampler = make_sampler("guided", space, 0, guide)
    search = Search(
        Study.in_memory(), CandidatePool(space, Dominance(SPEC.layers)), sampler, budget=1000
    )
    for layout in space[:100]:
        search.try_one(Proposal([layout], "search"), SlowNetwork(SETTING), lambda _: None)
    return proposal_s(search, SlowNetwork(SETTING))


def switched_proposal_s(config: Path) -> float:
    spec = sketched_spec("megatron-lm", str(config), 2048, 8192, 4096, "all")
    problem, setting = problem_of(spec, 2048, 8), setting_of_spec(spec, profiles()["h100-80g"], 8)
    space = enumerate_layouts(problem)
    guide = SamplerInputs(partial(Case, setting), spec.trial, problem.own_knobs)
    neighbours = Neighbours(Switches(problem), Plan.of(problem, setting, space).layouts)
    pool = CandidatePool(space, Dominance(spec.layers, problem.own_knobs), neighbours=neighbours)
    search = Search(Study.in_memory(), pool, make_sampler("guided", space, 0, guide), budget=1000)
    return proposal_s(search, SlowNetwork(setting))


def plan_cost(*arguments: str) -> tuple[float, float]:
    """The seconds and the peak MB of `tune plan`."""
    start = time.perf_counter()
    command = [sys.executable, "-P", "-m", "tuner", "plan", *arguments, "--json"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    plan_s, plan_mb = plan_cost(*PLAN)
    print(f"plan: {plan_s:.2f} s and {plan_mb:.0f} MB; targets 2 s and 300 MB")
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(DEEPSEEK_V3))
        wide_s, wide_mb = plan_cost(str(config), *EXPERTS, "--hardware=h100-80g")
        print(f"plan of DeepSeek-V3: {wide_s:.2f} s and {wide_mb:.0f} MB; targets 3 s and 400 MB")
        switched_s = switched_proposal_s(config)
    print(f"a proposal for it: {switched_s:.3f} s; target 0.3 s")
    layouts = random.Random(0).sample(enumerate_layouts(problem_of(SPEC, 384, 8)), 100_000)
    small_s, large_s = dense_proposal_s(layouts[:10_000]), dense_proposal_s(layouts)
    print(f"a proposal among 10,000: {small_s:.3f} s; target 0.2 s")
    print(f"among 100,000: {large_s:.3f} s, which is {large_s / small_s:.1f} times that; target 10")
    is_slow = plan_s > 2 or plan_mb > 300 or small_s > 0.2 or large_s > 10 * small_s
    return int(is_slow or wide_s > 3 or wide_mb > 400 or switched_s > 0.3)


if __name__ == "__main__":
    sys.exit(main())
