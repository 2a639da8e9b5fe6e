"""The real search over a Megatron job's switches, with results from a function."""

import random
import shlex
from pathlib import Path

import pytest

from tests.support.commands import Reading
from tests.support.jobs import ran
from tests.support.searches import run_search
from tuner.adapters.registry import problem_of_job
from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, setting_of_job
from tuner.cost.forecast import Forecast
from tuner.knobs.switches import FP8, FUSED_LOSS, OVERLAP_GRAD_REDUCE, SWITCHES, TP_OVERLAP
from tuner.records import Outcome, Result
from tuner.results.notes import notes
from tuner.space.enumeration import broken_rules, is_in_space
from tuner.space.switching import Switches
from tuner.study.changes import changes_of

GPT = """python pretrain_gpt.py --num-layers 16 --hidden-size 4096 --num-attention-heads 32
    --seq-length 2048 --global-batch-size 64 --micro-batch-size 1 --bf16 --sequence-parallel
    --tensor-model-parallel-size 2 --use-distributed-optimizer"""


def job_with(spec="", command=GPT, switches="all"):
    Path("spec.yaml").write_text(f"name: job\n{spec}\n")
    return Reading.of(command, switches=switches, source="spec.yaml").job


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def search(job, factor=lambda layout: 1, crash=lambda layout: None):
    """Trials run as predicted, but for `factor` on their time and `crash`, which gives a cause."""
    setting = setting_of_job(job)

    def script(trial):
        true = Forecast.of([Case(setting, trial.layout)], fitted())
        if cause := crash(trial.layout):
            return Result(Outcome.UNKNOWN, cause=cause)
        if not true.fits[0]:
            return Result(Outcome.OOM_DEVICE)
        step_s = true.step_s[0] * factor(trial.layout)
        return ran(float(step_s), int(true.tokens[0]), float(true.tensors.total[0]))

    ranking, _ = run_search(job, script)
    return ranking, [t for t in ranking.trials if t.phase == "search"]


def test_the_baseline_is_the_users_and_the_next_trial_has_an_experts_bundle():
    _, (baseline, first, *_) = search(job_with())
    assert baseline.layout.own == ()
    assert first.layout[OVERLAP_GRAD_REDUCE]
    assert first.layout[FUSED_LOSS]


def test_no_switches_keeps_the_users_own_and_tries_no_other():
    job = job_with(command=f"{GPT} --cross-entropy-loss-fusion", switches="none")
    assert {trial.layout.own for trial in search(job)[1]} == {(("fused_loss", True),)}


def test_a_baseline_outside_the_knobs_gets_no_neighbours():
    job = job_with("knobs: {mp: 8, pp: 1, mbs: 2, recompute: full}\nbudget: {min_gain: 0}")
    _, (baseline, *others) = search(job)
    assert baseline.layout.mp == 2
    assert {trial.layout.mp for trial in others} == {8}


def test_a_switch_that_slows_this_cluster_is_turned_off():
    ranking, _ = search(job_with(), factor=lambda x: 1.08 if x[FUSED_LOSS] else 1)
    assert not ranking.best.layout[FUSED_LOSS]
    assert ranking.best.layout[OVERLAP_GRAD_REDUCE]


def test_a_change_is_measured_where_two_trials_differ_in_it_alone():
    pins = "knobs: {mp: 2, pp: 1, mbs: 1, zero: 1, recompute: none, sequence_parallel: true}"
    job = job_with(f"{pins}\nbudget: {{min_gain: 0}}")
    ranking, _ = search(job, factor=lambda x: 0.8 if x[TP_OVERLAP] else 1)
    changes = {name: change for change in changes_of(ranking) for name in change.after}
    assert changes["tp_overlap"].source == "measured"
    assert changes["tp_overlap"].speedup == pytest.approx(1.3, abs=0.06)
    assert set(changes) == {name for name, _ in ranking.best.layout.own}


@pytest.mark.parametrize(("cause", "most"), [("Segmentation fault", 4), ("in cross_entropy", 1)])
def test_the_culprit_of_a_crash_is_found_and_the_other_switches_stay(cause, most):
    ranking, trials = search(job_with(), crash=lambda x: x[FUSED_LOSS] and cause)
    assert 1 <= sum(trial.state == "failed" for trial in trials) <= most
    assert ranking.best.layout[OVERLAP_GRAD_REDUCE]


def test_a_lossy_switch_is_searched_only_when_the_spec_asks_and_is_named():
    assert not any(trial.layout[FP8] for trial in search(job_with())[1])
    ranking, _ = search(job_with("knobs: {fp8: free}"), factor=lambda x: 0.7 if x[FP8] else 1)
    assert ranking.best.layout[FP8]
    assert "fp8" in " ".join(notes(ranking))


def test_a_variable_of_the_users_is_learned_across_layouts():
    spec = "own_knobs: {algo: [Tree, Ring, NVLS]}\nenv: {NCCL_ALGO: '{algo}'}"
    ranking, _ = search(job_with(spec), factor=lambda x: 0.85 if ("algo", "NVLS") in x.own else 1)
    assert ("algo", "NVLS") in ranking.best.layout.own


def test_a_knob_of_the_users_replaces_the_switch_of_its_name():
    job = job_with("own_knobs: {fused_loss: [a, b]}\nenv: {MINE: '{fused_loss}'}")
    for _, flags in Reading(job).every(mp=2, pp=1, mbs=1):
        assert not flags.has("cross-entropy-loss-fusion")


@pytest.mark.parametrize("seed", range(3))
def test_a_walk_over_neighbours_stays_valid_and_each_command_reads_back_as_its_layout(seed):
    command = f"{GPT} --num-experts 8 --swiglu --disable-bias-linear --expert-model-parallel-size 2"
    job, rng = job_with(command=command), random.Random(seed)
    problem, reading = problem_of_job(job), Reading(job)
    for layout in rng.sample(reading.layouts(), 4):
        for _ in range(4):
            layout = rng.choice(list(Switches(problem).neighbours(layout)))
        assert broken_rules(layout, problem) == []
        assert is_in_space(layout, problem)
        again = Reading.of(shlex.join(reading.command(layout)), switches="none").baseline
        assert [again[knob] for knob in SWITCHES] == [layout[knob] for knob in SWITCHES]
