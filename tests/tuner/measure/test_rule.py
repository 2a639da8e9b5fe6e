"""What a study runs, through the real loop. A layout is known by its mbs; 1 is the baseline."""

import json
import math
import random
import re
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import count, repeat

import pytest

from tests.support.jobs import gpu_job, make_job, make_spec, ran
from tests.support.logged import study_of, template_job, timed
from tests.support.searches import ScriptedWithTerms, run_search
from tuner.cli.display.ranking import show_ranking
from tuner.export.script import launch_script
from tuner.knobs.switches import COMPILE
from tuner.measure.rule import Option, Price
from tuner.records import Measurement, Outcome, Result, rate
from tuner.report.page import report_of
from tuner.results.formats import to_json
from tuner.results.notes import notes, warnings
from tuner.results.payback import Payback
from tuner.search.budget import TimeBudget
from tuner.store.folder import StudyFolder
from tuner.store.ledger import Ledger
from tuner.store.study import Study
from tuner.study.changes import changes_of
from tuner.study.job_search import search_of


def steady(times_s, spread=0, seed=0, launch_s=30, **changes):
    """A study whose launches differ by `spread`, and each layout's number of launches."""
    rng = random.Random(seed)

    def lines(trial):
        return repeat(1.00000001 * times_s[trial.layout.mbs] * rng.lognormvariate(0, spread))

    ranking = study_of(template_job(tuple(times_s), **changes), lines, launch_s=launch_s)
    return ranking, Counter(trial.layout.mbs for trial in ranking.trials)


def test_a_clear_winner_needs_one_launch_and_the_result_says_what_that_assumes():
    ranking, launches = steady({1: 2, 2: 1, 4: 1.3})
    assert (launches, warnings(ranking)) == ({1: 1, 2: 1, 4: 1}, [])
    assert ranking.verdict.speedup.low < 2 < ranking.verdict.speedup.high
    assert any("intervals assume typical noise" in x for x in notes(ranking))


def test_a_lone_layout_is_never_repeated():
    assert steady({1: 2})[1] == {1: 1}
    job = make_job(make_spec(layouts=[{"mbs": 1}]), gpus=1)
    purposes = []
    run_search(job, lambda _, terms: purposes.append(terms.purpose) or ran(1), with_terms=True)
    assert purposes[0] == "confirm", "the built-in trainer's first launch is whole and cold"


def test_only_close_layouts_are_repeated_and_runs_that_agree_end_the_study():
    ranking, launches = steady({1: 2, 2: 1, 4: 1.004, 8: 1.3})
    assert (launches[1], launches[8], ranking.best.layout.mbs) == (1, 1, 2)
    assert 3 <= launches[2] + launches[4] <= 4
    assert ranking.verdict.sure > 0.9


def test_noise_between_launches_is_learned_and_buys_repeats():
    def median_of(spread):
        found = [steady({1: 1.03, 2: 1, 4: 1.01, 8: 1.02}, spread, seed)[0] for seed in range(9)]
        speeds = [each.verdict.winner.tokens_per_s for each in found]
        widths = sorted(each.high / each.low for each in speeds)
        return sum(len(each.trials) for each in found), widths[4]

    (few, narrow), (many, wide) = median_of(0.002), median_of(0.05)
    assert few < many
    assert narrow < wide


def test_a_run_of_unknown_length_is_never_the_reason_to_stop():
    refusal = Price(min_gain=0.01, spent_s=1000).refuses(Option(0, 60))
    assert refusal.startswith("more trials are unlikely to pay")


def test_stated_rounds_run_whatever_the_gaps():
    assert steady({1: 2, 2: 1, 4: 1.5}, final={"rounds": 3})[1] == {1: 4, 2: 4, 4: 1}


@pytest.mark.parametrize("seed", range(8))
def test_a_noisy_study_ends_within_the_specs_limits(seed):
    rng = random.Random(seed)
    times_s = {mbs: rng.uniform(1, 1.1) for mbs in (1, 2, 4, 8, 16)}
    ranking, launches = steady(times_s, 0.2, seed, final={"finalists": 2, "extra_rounds": 1})
    assert ranking.best.is_whole
    assert max(launches.values()) <= 4
    assert sum(runs > 1 for mbs, runs in launches.items() if mbs > 1) <= 2


def test_a_hopeless_layout_gets_fewer_steps_than_a_close_one():
    ranking, _ = steady({1: 0.5, 2: 0.51, 4: 0.8}, launch_s=40)
    _, close, hopeless = (len(trial.result.steps) for trial in ranking.trials[:3])
    assert close > 2 * hopeless


@pytest.mark.parametrize(("step_s", "launch_s"), [(0.05, 0), (0.5, 40), (3, 150)])
def test_a_flat_warm_up_is_not_taken_for_a_slow_layout(step_s, launch_s):
    def lines(trial):
        is_late = trial.layout.mbs == 2
        return (step_s * ((4 if n < 10 else 1) if is_late else 2) for n in count())

    ranking = study_of(template_job((1, 2)), lines, launch_s=launch_s)
    assert ranking.verdict.speedup.value == pytest.approx(2)


def test_a_late_warm_up_in_one_launch_is_waited_for_in_the_next():
    def lines(trial):
        warm_s, step_s = {1: (0.2, 0.1), 2: (9, 0.05)}[trial.layout.mbs]
        return (warm_s if n < 9 else step_s for n in count())

    assert study_of(template_job((1, 2)), lines).best.layout.mbs == 2


@pytest.mark.parametrize("seed", range(5))
def test_launches_that_read_the_same_batches_are_compared_step_for_step(seed):
    def lines(trial):
        rng = random.Random(seed)
        return ({1: 6.2, 2: 6.0}[trial.layout.mbs] * rng.gauss(1, 0.12) for _ in count())

    ranking = study_of(template_job((1, 2)), lines, launch_s=60)
    assert ranking.verdict.speedup.value == pytest.approx(6.2 / 6, abs=0.001)


def test_an_interval_from_one_step_says_so():
    assert any("rests on one step" in note for note in notes(steady({1: 200, 2: 100})[0]))


def test_the_bias_of_short_steps_is_learned_and_leaves_measured_speeds_alone():
    def result(trial):
        if trial.phase == "search":
            return ran(0.8 * {1: 1.5, 2: 1}[trial.layout.mbs], 32, source="extrapolated")
        return ran(1, 32)

    ranking, _ = run_search(template_job((1, 2), baseline=None), result)
    assert [ranking.speed_of(each.key) for each in ranking.ranked] == pytest.approx([32, 32 / 1.5])
    assert [trial.phase for trial in ranking.trials] == ["search", "search", "confirm"]


@dataclass
class Meter:
    wall_s: float = 0

    def read(self):
        return Ledger(wall_s=self.wall_s)

    def devices(self):
        return 1


@pytest.mark.parametrize(("seconds", "tried"), [(100, 1), (170, 2), (230, 3), (2000, 6)])
def test_any_budget_buys_layouts_and_the_result_lists_the_rest(seconds, tried):
    job, meter, study = template_job(budget={"time": seconds}), Meter(), Study.in_memory()

    def script(trial, terms):
        result = timed(job, trial, terms, repeat(8.001 / trial.layout.mbs**0.5), 30)
        meter.wall_s += result.wall_s
        return result

    search = search_of(job, study, print, TimeBudget(job, meter))
    search.run(ScriptedWithTerms(script), lambda _: None)
    ranking = search.ranking_of(study.trials())
    assert [trial.phase for trial in ranking.trials] == ["search"] * tried
    assert (ranking.best.layout.mbs, ranking.ending.untried) == (2 ** (tried - 1), 6 - tried)
    said = " ".join(notes(ranking))
    assert ("Not tried, as the budget" in said, "% sure" in said) == (tried < 6, tried > 1)


@pytest.mark.parametrize(("samples", "is_tried"), [(None, True), (1e8, True), (2000, False)])
def test_compiling_comes_last_on_the_leader_and_only_if_the_run_repays_it(samples, is_tried):
    knobs = {"mbs": [1, 2, 4], "recompute": "none", "compile": [False, True]}
    job = gpu_job(
        make_spec(
            "gpt1.3b", model={"dropout": 0}, gbs=32, knobs=knobs, budget={"samples": samples}
        ),
        1,
        per_node=1,
    )

    def script(trial, terms):
        assert math.isfinite(terms.patience_s) <= bool(trial.layout[COMPILE])
        step_s = (2 + 1 / trial.layout.mbs) * (1.3 if trial.layout[COMPILE] else 1)
        return Result(Outcome.OK, Measurement((step_s,), 32 * 2048, start_s=30))

    trials = [t for t in run_search(job, script, with_terms=True)[0].trials if t.phase == "search"]
    compiled = [(n, t.layout.mbs) for n, t in enumerate(trials, 1) if t.layout[COMPILE]]
    assert compiled == [(len(trials), 4)] * is_tried


@pytest.mark.parametrize("seed", range(4))
def test_the_changes_factors_multiply_to_the_speed_up(seed):
    def script(trial):
        return ran(random.Random(f"{seed} {trial.layout}").uniform(1, 2) + 2 * (trial.number == 0))

    job = make_job(make_spec(baseline={"mp": 2, "mbs": 1, "recompute": "full"}))
    ranking, _ = run_search(job, script)
    factors = [each.speedup for each in changes_of(ranking)]
    assert math.prod(factors) == pytest.approx(ranking.verdict.speedup.value)


def test_the_terminal_the_json_the_report_and_the_script_give_the_same_figures(tmp_path, capsys):
    job, folder = template_job((1, 2), final={"rounds": 2}), StudyFolder(tmp_path)
    folder.write_job(job)

    def lines(trial):
        step_s = 1.0001 / trial.layout.mbs * (1 + trial.number / 100)
        return (step_s * (1.5 if n % 3 == 0 else 1) for n in count())

    ranking = study_of(job, lines, Study.open(folder), launch_s=30)
    changes = [asdict(each) for each in changes_of(ranking)]
    final = json.loads(to_json(ranking, folder, changes))["final"]
    speed, speedup = rate(final["finalists"][0]["tokens_per_s"]["value"]), final["speedup"]["value"]
    show_ranking(ranking, folder, as_json=False)
    for text in (capsys.readouterr().out, launch_script(ranking, ranking.best)):
        assert re.findall(r"Measured: .*, (\S+) samples/s", text) == [speed]
        assert set(re.findall(r"\d\.\d\dx", text)) == {f"{speedup:.2f}x"}
    page = report_of(folder, None)
    assert f"Throughput<b>{speed} <small>" in page
    assert f"Speed-up<b>{speedup:.2f}x" in page


@pytest.mark.parametrize(("samples", "net"), [(None, None), (32 * 3600 * 10, 9), (32 * 360, -0.9)])
def test_a_study_is_paid_back_once_the_winner_has_saved_its_cost(samples, net):
    ranking, _ = steady({1: 2, 2: 1}, budget={"samples": samples})
    payback = Payback.of(ranking, Ledger(gpu_hours=1))
    assert (payback.hours, payback.net_gpu_hours) == pytest.approx((1, net))
    assert ("longer than the run" in payback.told_in("GPU-hours")) == (net == -0.9)


def test_a_study_that_the_baseline_wins_is_never_paid_back():
    assert Payback.of(steady({1: 1, 2: 2})[0], Ledger(gpu_hours=1)) is None
