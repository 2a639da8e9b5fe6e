"""The guided sampler on made-up clusters, each of which differs from what the models expect."""

import random
from dataclasses import replace

import pytest

from tests.support.jobs import gpu_job, make_spec, ran
from tests.support.searches import run_search
from tuner.adapters.registry import problem_of_job
from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, setting_of_job
from tuner.cost.forecast import Forecast
from tuner.knobs.layout import Layout
from tuner.records import Outcome, Result
from tuner.search.sampling.memory_posterior import MemoryPosterior
from tuner.search.sampling.observations import Observations
from tuner.search.sampling.step_time_posterior import StepTimePosterior
from tuner.space.enumeration import enumerate_layouts
from tuner.store.folder import StudyFolder
from tuner.store.study import Study
from tuner.study.job_search import search_of

SPEC = make_spec("gpt13b", gbs=256, headroom=0, knobs={"interleave": [1, 2], "mbs": [1, 2, 4]})
JOB = gpu_job(SPEC, 64)


class Cluster:
    """It obeys the formulas, with other rates and another need of memory."""

    def __init__(self, job=JOB, memory=1.0, **rates):
        setting = setting_of_job(job)
        setting = replace(setting, profile=setting.profile.model_copy(update=rates))
        self.space = enumerate_layouts(problem_of_job(job))
        self.expected = Forecast.of([Case(setting_of_job(job), x) for x in self.space], fitted())
        true = Forecast.of([Case(setting, x) for x in self.space], fitted())
        self.results = {
            layout: ran(float(true.step_s[n]), int(true.tokens[n]), memory * true.tensors.total[n])
            if memory * true.needed_mib[n] <= true.limit_mib[n]
            else Result(Outcome.OOM_DEVICE)
            for n, layout in enumerate(self.space)
        }

    def __call__(self, trial):
        return self.results[trial.layout]

    def share(self, layout):
        speeds = {x: r.measurement.tokens_per_s for x, r in self.results.items() if r.measurement}
        return speeds.get(layout, 0) / max(speeds.values())

    def evidence(self, places, results=None):
        results = results or [self.results[self.space[n]] for n in places]
        return Observations.of(self.expected.take(places), results)

    def running(self, count):
        places = [n for n, x in enumerate(self.space) if self.results[x].measurement]
        return random.Random(0).sample(places, count)


def searched(ranking):
    return [trial for trial in ranking.trials if trial.phase == "search"]


@pytest.mark.parametrize(
    "differences",
    [{}, {"network_gb_s": 3}, {"link_gb_s": 40}, {"memory": 1.4}, {"memory": 0.7}],
    ids=str,
)
def test_it_finds_the_best_of_over_a_thousand_and_stops_by_itself(differences):
    cluster = Cluster(**differences)
    ranking, ending = run_search(JOB, cluster)
    assert len(cluster.space) > 1000
    assert cluster.share(ranking.best.layout) > 0.97
    assert len(searched(ranking)) <= 15
    assert "unlikely to pay" in ending.reason


def test_a_slow_network_is_learned_and_changes_untried_layouts():
    cluster = Cluster(network_gb_s=22 / 4)
    *seen, unseen = cluster.running(13)
    belief = StepTimePosterior.after(cluster.evidence(seen))
    assert belief.scales["network"] > 2.5
    assert belief.scales["matmul"] == pytest.approx(1, abs=0.1)
    true_s = cluster.results[cluster.space[unseen]].measurement.step_s
    assert 2.718 ** belief.log_step_s(cluster.expected.take([unseen])).mean == pytest.approx(
        true_s, rel=0.05
    )


@pytest.mark.parametrize("factor", [8, 0.3])
def test_one_wild_time_moves_no_other_prediction(factor):
    cluster = Cluster()
    seen = cluster.running(8)
    results = [cluster.results[cluster.space[n]] for n in seen]
    results[3] = ran(results[3].measurement.step_s * factor)
    calm, wild = (
        StepTimePosterior.after(cluster.evidence(seen, each)).log_step_s(cluster.expected).mean
        for each in (None, results)
    )
    assert sorted(abs(calm - wild))[len(calm) // 2] < 0.01


@pytest.mark.parametrize("odd", [Result(Outcome.UNKNOWN), ran(1e4, 256 * 2048)], ids=str)
def test_an_odd_first_trial_does_not_lose_the_search(odd):
    cluster = Cluster()
    ranking, _ = run_search(JOB, lambda trial: cluster(trial) if trial.number else odd)
    assert cluster.share(ranking.best.layout) > 0.97


def test_the_memory_boundary_moves_with_peaks_and_with_failures_but_not_with_a_crash():
    cluster = Cluster()
    fullness = cluster.expected.needed_mib / cluster.expected.limit_mib
    small, large, larger = (int(abs(fullness - share).argmin()) for share in (0.4, 0.85, 0.9))

    def chance_after(place, result):
        belief = MemoryPosterior.after(cluster.evidence([place], [result]))
        return belief.chance_to_fit(cluster.expected)[larger]

    peak_mib = cluster.expected.tensors.total[large]
    as_expected = chance_after(large, ran(1, peak_mib=peak_mib))
    assert as_expected > 0.85
    assert chance_after(large, ran(1, peak_mib=1.15 * peak_mib)) < as_expected - 0.2
    assert chance_after(large, Result(Outcome.OOM_DEVICE)) < 0.5
    untouched = chance_after(small, Result(Outcome.OOM_HOST))
    assert chance_after(small, Result(Outcome.UNKNOWN)) == pytest.approx(untouched, abs=0.01)


def test_reserved_memory_can_only_lower_the_allowance_for_fragmentation():
    cluster = Cluster()
    expected = cluster.expected
    fullness = expected.needed_mib / expected.limit_mib
    tried, tight = (int(abs(fullness - share).argmin()) for share in (0.6, 1.04))
    peak_mib = expected.tensors.total[tried]

    def chance_after(reserved_mib):
        result = ran(1, peak_mib=peak_mib)
        measurement = replace(result.measurement, mem_reserved_mib=reserved_mib)
        evidence = cluster.evidence([tried], [replace(result, measurement=measurement)])
        return MemoryPosterior.after(evidence).chance_to_fit(expected)[tight]

    unknown = chance_after(None)
    assert 1.03 * expected.tensors.total[tight] < expected.limit_mib[tight], "so it would fit"
    assert unknown < 0.4 < 0.7 < chance_after(1.03 * peak_mib)
    assert chance_after(1.6 * peak_mib) == pytest.approx(unknown, abs=0.01), "a cache is no need"
    assert chance_after(peak_mib) == unknown


def test_with_nothing_likely_to_fit_it_gives_up_early():
    job = gpu_job(make_spec("gpt175b"), 16)
    ranking, ending = run_search(job, lambda _: Result(Outcome.OOM_DEVICE))
    assert len(ranking.trials) == 3
    assert "chance to fit" in ending.reason


def test_trials_that_run_at_once_are_not_near_copies():
    cluster, study = Cluster(), Study.in_memory()
    search = search_of(JOB, study, print)
    for _ in range(4):
        trials = study.trials()
        search.sampler.offer(search.pool.candidates(trials).untried, trials)
        study.begin(search.sampler, search.sampler.coding, "search")
    layouts = [trial.layout for trial in study.trials()]
    assert len({(x.mp, x.pp, x.mbs, x.zero) for x in layouts}) >= 3
    assert min(map(cluster.share, layouts)) > 0.5


def test_it_does_not_recompute_where_memory_is_plenty():
    job = gpu_job(make_spec("gpt1.3b", knobs={"mbs": [1, 2]}), 8)
    ranking, _ = run_search(job, Cluster(job))
    assert {trial.layout.recompute for trial in ranking.trials[1:]} == {"none"}


@pytest.mark.parametrize("sampler", ["guided", "random"])
def test_the_baseline_runs_first_even_outside_the_knobs(sampler):
    spec = make_spec("gpt13b", gbs=256, baseline={"mp": 8, "pp": 4, "mbs": 8}, knobs={"mbs": 1})
    job = gpu_job(spec, 64, sampler=sampler)
    cluster = Cluster(job)
    ranking, _ = run_search(job, cluster)
    first = ranking.trials[0].layout
    assert first == Layout(dp=2, mp=8, pp=4, mbs=8, gbs=256)
    speedup = cluster.share(ranking.best.layout) / cluster.share(first)
    assert ranking.verdict.speedup.value == pytest.approx(speedup)


def test_a_warm_start_knows_the_cluster_from_the_first_trial(tmp_path):
    rates = {"network_gb_s": 2, "memory": 1.4}
    smaller, folder = gpu_job(SPEC, 32), StudyFolder(tmp_path)
    folder.write_job(smaller)
    run_search(smaller, Cluster(smaller, **rates), Study.open(folder))
    cluster, events = Cluster(**rates), []
    cold, _ = run_search(JOB, cluster)
    warm, _ = run_search(gpu_job(SPEC, 64, warm_start=(str(tmp_path),)), cluster)
    assert cluster.share(warm.trials[0].layout) > 0.9 > cluster.share(cold.trials[0].layout)

    elsewhere = gpu_job(SPEC, 64, device="H100", warm_start=(str(tmp_path), "gone"))
    search_of(elsewhere, Study.in_memory(), events.append)
    assert events[0] == f"Not learning from {tmp_path}: it ran on another device, A100"
    assert "gone is not a study" in events[1]


def taking(seconds, script):
    return lambda trial: replace(script(trial), wall_s=seconds)


def test_after_five_minutes_a_trial_runs_only_if_it_should_save_the_run_more_than_it_takes():
    def search_for(tokens, seconds=400, **budget):
        job = JOB.model_copy(update={"spec": SPEC.overridden(tokens=tokens, **budget)})
        ranking, ending = run_search(job, taking(seconds, Cluster(network_gb_s=3)))
        return len(searched(ranking)), ending.reason

    (few, reason), (usual, _) = search_for(1e7), search_for(None)
    assert few == 1 < usual == search_for(1e13)[0]
    assert reason.startswith("no trial is worth its cost")
    assert search_for(1e7, min_gain=0, trials=4)[0] == 4
    assert search_for(1e7, seconds=160)[0] == 2


def test_a_commands_own_length_leaves_a_few_trials_as_it_may_be_a_tests():
    spec = make_spec("gpt13b", gbs=256, knobs={"mbs": [1, 2]}, training={"steps": 5})
    job = gpu_job(spec, 64)
    ranking, ending = run_search(job, taking(400, Cluster(job, network_gb_s=3)))
    assert sum(trial.measurement is not None for trial in searched(ranking)) == 3
    assert "give --tokens" in ending.reason
