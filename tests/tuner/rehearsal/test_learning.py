"""What a plan and a study make of rehearsals, on a made-up cluster that the models misjudge."""

from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.support.jobs import gpu_job, make_job, make_spec, ran
from tests.support.searches import Scripted
from tuner.adapters.registry import problem_of_job
from tuner.adapters.specs import load_spec
from tuner.api.planning import rows_of
from tuner.cli.app import app
from tuner.cost.cases import setting_of_job
from tuner.cost.plan import Plan
from tuner.errors import InputError
from tuner.records import Outcome, Result
from tuner.rehearsal import rounds
from tuner.rehearsal.launches import fullest_ranks
from tuner.rehearsal.planning import ranked_again
from tuner.search.sampling.observations import Observations
from tuner.search.sampling.rehearsed import Rehearsed, _without_peers
from tuner.search.sampling.step_time_posterior import StepTimePosterior
from tuner.store.folder import StudyFolder
from tuner.store.rehearsals import Rehearsal, drop_if_stale, read_rehearsals
from tuner.store.study import Study
from tuner.study.job_search import search_of

KNOBS = {"interleave": 1, "mbs": [1, 2, 4], "scatter_gather": False, "zero": [0, 1]}
BRIEF = {"budget": {"trials": 4}, "final": {"finalists": 1, "rounds": 1}}
MORE = 1 / 0.7  # the memory that a layout takes, over the model's


def job_of(rehearse="auto"):
    spec = make_spec("gpt13b", gbs=256, knobs=KNOBS, trial={"rehearse": rehearse}, **BRIEF)
    return gpu_job(spec, 32, memory_mib=40_000)


def plan_of(job):
    return Plan.of(problem_of_job(job), setting_of_job(job))


class Cluster(Scripted):
    def __init__(self, job, folder, monkeypatch):
        super().__init__(self._trial)
        self.job, self.folder, self.plan, self.rounds = job, StudyFolder(folder), plan_of(job), []
        monkeypatch.setattr(rounds, "rehearse", self._round)
        monkeypatch.setattr("tuner.search.loop._TICK_S", 0)

    def rehearsal(self, layout):
        own = self.plan.forecast.take(self.plan.layouts.index(layout))
        if MORE * own.needed_mib > own.limit_mib:
            return Rehearsal(layout=layout, outcome="oom")
        return Rehearsal(layout=layout, outcome="ok", mem_alloc_mib=MORE * own.tensors.total)

    def lend(self, work):
        ended = Future()
        ended.set_result(work(SimpleNamespace(trouble=lambda: None)))
        return ended

    def search(self, study=None):
        study, job = study or Study.in_memory(), self.job
        search = search_of(job, study, print)
        rounds.recall(search, read_rehearsals(self.folder))
        search.run(rounds.RehearsingDispatcher(self, search, job, self.folder, print), print)
        return [(trial.layout, trial.state) for trial in study.trials() if trial.phase == "search"]

    def _round(self, job, layouts, *_):
        self.rounds.append(layouts)
        return list(map(self.rehearsal, layouts))

    def _trial(self, trial):
        place = self.plan.layouts.index(trial.layout)
        if peak_mib := self.rehearsal(trial.layout).mem_alloc_mib:
            forecast = self.plan.forecast
            return ran(float(forecast.step_s[place]), int(forecast.tokens[place]), peak_mib)
        return Result(Outcome.OOM_DEVICE)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return lambda job: Cluster(job, tmp_path, monkeypatch)


def test_rehearsals_take_the_failures_that_trials_would(cluster):
    without = cluster(job_of(False))
    assert "pruned" in dict(without.search()).values()
    assert not without.rounds
    rehearsing = cluster(job_of())
    trials = rehearsing.search()
    assert set(dict(trials).values()) == {"complete"}
    assert sum(len(fullest_ranks(job_of(), x)) for x in rehearsing.rounds[0]) == 32
    resumed = cluster(job_of())
    assert (resumed.search(), resumed.rounds) == (trials, [])


@pytest.mark.parametrize(("rehearse", "count"), [("auto", 0), (True, 1)])
def test_with_no_limit_on_memory_they_run_only_if_asked(rehearse, count, cluster):
    unlimited = cluster(make_job(make_spec(trial={"rehearse": rehearse}, **BRIEF)))
    unlimited.search()
    assert len(unlimited.rounds) == count


def test_a_spec_says_whether_to_rehearse(tmp_path):
    def setting(word):
        (path := tmp_path / "spec.yaml").write_text(
            f"extends: gpt-tiny\ntrial: {{rehearse: {word}}}"
        )
        return load_spec(str(path)).trial.rehearse

    assert [setting(word) for word in ("true", "off", "Auto")] == [True, False, "auto"]
    with pytest.raises(InputError, match="rehearse: must be auto, true or false"):
        setting("sometimes")


def test_rehearsals_that_fail_oddly_change_nothing_and_end(cluster, monkeypatch):
    def broken(job, layouts, *_):
        calls.append(layouts)
        return [Rehearsal(layout=x, outcome="failed", cause="odd") for x in layouts]

    expected, calls, failing = cluster(job_of(False)).search(), [], cluster(job_of(True))
    monkeypatch.setattr(rounds, "rehearse", broken)
    assert (failing.search(), len(calls)) == (expected, 1)


def test_rehearsals_of_another_job_are_forgotten(cluster):
    first = cluster(job_of())
    first.folder.write_job(first.job)
    first.search()
    drop_if_stale(first.folder, job_of(True))
    assert read_rehearsals(first.folder)
    drop_if_stale(first.folder, first.job.model_copy(update={"memory_mib": 9000}))
    assert not read_rehearsals(first.folder)


def test_a_study_tries_one_layout_even_if_rehearsals_rule_out_all():
    search = search_of(make_job(), Study.in_memory(), print)
    search.pool.too_large = search.pool.space[:1]
    assert search.pool.space[0] in search.pool.candidates([]).ruled_out
    search.pool.too_large = search.pool.space
    assert search.pool.candidates([]).untried


def test_a_plan_is_ranked_again_and_corrects_the_layouts_not_rehearsed(cluster):
    truth = cluster(job_of())
    plan = truth.plan
    shown = [truth.rehearsal(x) for x in plan.layouts[:12]]
    assert shown[0].outcome == "oom"
    again = ranked_again(plan, shown)
    assert truth.rehearsal(again.layouts[0]).outcome == "ok"
    rows = dict(zip(again.layouts, rows_of(again), strict=True))
    for each in shown:
        found = [rows[each.layout][key] for key in ("source", "mem_alloc_mib", "fits")]
        assert found == ["rehearsed", each.mem_alloc_mib, each.outcome == "ok"]

    def wrong(ranked):
        fits = [truth.rehearsal(x).outcome == "ok" for x in ranked.layouts]
        return (ranked.forecast.fits != fits).sum()

    assert wrong(again) < wrong(plan) / 2
    untrusted = ranked_again(plan, [x.model_copy(update={"is_trusted": False}) for x in shown])
    assert (untrusted.layouts, untrusted.fitting) == (plan.layouts, plan.fitting)


def test_a_peak_that_leaves_no_room_for_nccl_is_too_large():
    plan = plan_of(job_of())
    forecast, limit_mib = plan.forecast.take(slice(1)), plan.forecast.limit_mib[0]
    assert limit_mib < 40_000 - 700, "it is less than a lone process has"
    for reserved_mib, expected in ((limit_mib + 10, plan.layouts[:1]), (limit_mib - 10, [])):
        peaks = {"mem_alloc_mib": limit_mib - 20, "mem_reserved_mib": reserved_mib}
        found = Rehearsal(layout=plan.layouts[0], outcome="ok", **peaks)
        assert Rehearsed((found,), forecast).too_large == expected


def test_rehearsed_times_count_as_far_as_trials_bear_them_out():
    plan = plan_of(job_of())
    places = np.arange(0, len(plan.layouts), len(plan.layouts) // 24)
    forecast = plan.forecast.take(places)
    slowing = np.where(forecast.knobs.full, 1.5, 1)
    # They all take half the modelled time, which must not count.
    times = zip(places, 0.5 * slowing * _without_peers(forecast).step_s, strict=True)
    shown = (Rehearsal(layout=plan.layouts[n], outcome="ok", compute_s=s) for n, s in times)
    hint = Rehearsed(tuple(shown), forecast).time_hint()

    def believed(true_slowing, trials):
        """How much slower than modelled it takes full recomputation to be."""
        tried = np.r_[np.flatnonzero(slowing > 1)[:trials], np.flatnonzero(slowing == 1)[:trials]]
        results = [ran(s) for s in (true_slowing * forecast.step_s)[tried]]
        posterior = StepTimePosterior.after(Observations.of(forecast.take(tried), results), hint)
        shift = posterior.log_step_s(forecast).mean - np.log(forecast.step_s)
        return shift[slowing > 1].mean() - shift[slowing == 1].mean()

    assert abs(believed(1, 3)) < 0.04 < believed(1, 0) < believed(slowing, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan gpt-tiny --gpus 4,8 --hardware cpu --rehearse 1", "one count"),
        ("plan gpt13b --gpus 32 --hardware a100-80g --rehearse 1", "give --hardware cpu"),
        ("plan gpt175b --gpus 2 --hardware cpu --rehearse 1", "free here"),
        ("plan gpt13b --gpus 8 --hardware cpu --trainer torchtitan --rehearse 1", "no command"),
        ("run --gpus 2 --gbs 8 --rehearse -- python train.py {mbs}", "without --rehearse"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused(line, message, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, line.split(), catch_exceptions=False)
