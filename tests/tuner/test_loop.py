"""The loop with every sampler, over a real journal. Results are scripted, to reach each case."""

from dataclasses import replace
from itertools import count

import pytest

from tests.support.jobs import make_job, make_spec, ran
from tests.support.searches import Scripted, run_search
from tuner.records import Outcome, Result
from tuner.search.sampling.samplers import SAMPLERS
from tuner.space.dominance import Dominance
from tuner.store.folder import StudyFolder
from tuner.store.study import Study
from tuner.study.job_search import search_of

KNOBS = {"mp": 1, "interleave": 1, "zero": [0, 1], "recompute": ["none", "full"], "mbs": [1, 2]}


def by_size(layout):
    return ran(layout.pp + 1 / layout.mbs + (layout.recompute == "full"))


@pytest.fixture
def search(tmp_path):
    def run(sampler="grid", script=by_size, trials=99, study="a", seed=0, knobs=KNOBS):
        spec = make_spec(knobs=knobs, budget={"trials": trials, "min_gain": 0})
        job = make_job(spec, sampler=sampler, seed=seed)
        (tmp_path / study).mkdir(exist_ok=True)
        opened = Study.open(StudyFolder(tmp_path / study))
        made = replace(search_of(job, opened, print), ranking_of=None, first_failures=None)
        ending = made.run(Scripted(lambda trial: script(trial.layout)), lambda event: None)
        return made.pool.space, opened.trials(), ending

    return run


def layouts(trials):
    return [trial.layout for trial in trials]


@pytest.mark.parametrize("sampler", SAMPLERS)
class TestEverySampler:
    def test_proposes_each_valid_layout_once(self, search, sampler):
        space, trials, ending = search(sampler)
        assert len(trials) == len(space)
        assert set(layouts(trials)) == set(space)
        assert "every layout" in ending.reason

    def test_never_tries_what_needs_more_than_a_failure(self, search, sampler):
        space, trials, ending = search(sampler, lambda _: Result(Outcome.OOM_DEVICE))
        for index, layout in enumerate(tried := layouts(trials)):
            assert not any(
                Dominance(4).needs_at_least(layout, earlier) for earlier in tried[:index]
            )
        assert len(ending.candidates.ruled_out) == len(space) - len(trials) > 0

    def test_an_interruption_changes_nothing(self, search, sampler):
        calls = count()

        def interrupted(layout):
            if next(calls) == 5:
                raise KeyboardInterrupt
            return by_size(layout)

        with pytest.raises(KeyboardInterrupt):
            search(sampler, interrupted, trials=9)
        trials = search(sampler, trials=9)[1]
        cut = trials.pop(5)
        assert (cut.outcome, cut.layout) == (Outcome.INTERRUPTED, trials[5].layout)
        assert layouts(trials) == layouts(search(sampler, trials=9, study="b")[1])

    def test_goes_on_in_a_wider_space(self, search, sampler):
        first = search(sampler, knobs=KNOBS | {"pp": 1, "mbs": 1})[1]
        space, trials, _ = search(sampler)
        assert trials[: len(first)] == first
        assert sorted(map(str, layouts(trials))) == sorted(map(str, space))

    def test_a_space_of_one(self, search, sampler):
        knobs = {"dp": 4, "mbs": 1, "zero": 0, "recompute": "none"}
        space, trials, _ = search(sampler, knobs=knobs)
        assert layouts(trials) == space


def test_the_seed_matters(search):
    assert search("random", trials=5)[1] != search("random", trials=5, study="b", seed=1)[1]


def test_tpe_learns_from_results(search):
    def mean_pp(script, study):
        later = search("tpe", script, 16, study, knobs={})[1][4:]
        return sum(trial.layout.pp for trial in later) / len(later)

    assert mean_pp(lambda x: ran(x.pp), "shallow") < mean_pp(lambda x: ran(1 / x.pp), "deep")


@pytest.mark.parametrize("outcome", [Outcome.OOM_HOST, Outcome.UNKNOWN, Outcome.HANG_TIMEOUT])
def test_other_failures_rule_out_nothing_and_only_the_first_is_repeated(search, outcome):
    space, trials, _ = search(script=lambda _: Result(outcome))
    assert layouts(trials) == [space[0], *space]


def test_an_infrastructure_fault_gets_one_more_try(search):
    space, trials, _ = search(script=lambda _: Result(Outcome.INFRA), trials=3)
    assert layouts(trials) == [space[0], space[0], space[1]]


def test_the_users_mistake_stops_the_study_and_costs_no_budget(search):
    space, trials, ending = search(script=lambda _: Result(Outcome.USER_ERROR))
    assert len(trials) == 1
    assert "fixed" in ending.reason
    assert layouts(search(trials=2)[1][1:]) == space[:2]


def test_a_suspected_oom_is_tried_again_before_it_rules_anything_out(search):
    suspected = Result(Outcome.OOM_DEVICE, is_suspected=True)
    _, _, once = search(script=lambda _: suspected, trials=1)
    space, trials, twice = search(script=lambda _: suspected, trials=2)
    assert layouts(trials) == [space[0], space[0]]
    assert len(twice.candidates.ruled_out) > len(once.candidates.ruled_out) == 0


def test_it_gives_up_when_the_first_trials_all_fail():
    ranking, ending = run_search(make_job(), lambda _: Result(Outcome.UNKNOWN))
    assert len(ranking.trials) == 3
    assert "none has run" in ending.reason


@pytest.mark.parametrize(
    ("cause", "tries"),
    [("rank 1 on n1: ValueError: no full recomputation here", 1), ("AssertionError", 2)],
)
def test_a_rejection_rules_out_what_shares_its_cause(search, cause, tries):
    def script(layout):
        is_valid = layout.recompute == "none"
        return by_size(layout) if is_valid else Result(Outcome.INVALID_CONFIG, cause=cause)

    space, trials, ending = search(script=script)
    invalid = [x for x in space if x.recompute == "full"]
    tried = [x for x in layouts(trials) if x in invalid]
    assert set(space) - set(layouts(trials)) == set(ending.candidates.rejected) < set(invalid)
    assert len(tried) == 1 if tries == 1 else 2 <= len(tried) < len(invalid)
