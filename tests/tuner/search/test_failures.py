"""What failures rule out, through the real loop with scripted results."""

import random
from dataclasses import replace
from itertools import count

import pytest

from tests.support.jobs import make_job, make_spec, ran
from tests.support.searches import Scripted
from tuner.knobs.layout import Layout
from tuner.records import Outcome, Result, Trial
from tuner.search.candidates import CandidatePool
from tuner.search.sampling.samplers import SAMPLERS
from tuner.space.dominance import Dominance
from tuner.store.study import Study
from tuner.study.job_search import search_of

PINNED = {"mp": 1, "pp": 1, "interleave": 1, "zero": 0, "recompute": "none"}
WIDE = {"mp": 1, "interleave": 1, "zero": [0, 1], "recompute": ["none", "full"]}
SIZES = (1, 2, 4, 8, 16, 32, 64)
BY_SIZE = tuple(Layout(gbs=64, mbs=n) for n in SIZES)
CRASH = Result(Outcome.UNKNOWN, cause="ValueError: ragged")
RAN = replace(ran(1), hosts=("good",))


def search(fails, sampler="guided", knobs=PINNED, outcome=Outcome.UNKNOWN):
    """Larger micro-batches are faster. Each failure has its own rank, host and numbers."""
    spec = make_spec(
        gbs=256,
        knobs={"mbs": list(SIZES)} | knobs,
        baseline={"dp": 4, "mbs": 1},
        budget={"trials": 200, "min_gain": 0},
    )

    def script(trial):
        if not (why := fails(trial.layout)):
            return ran(trial.layout.pp + 1 / trial.layout.mbs)
        n, host = trial.number, "abc"[trial.number % 3] + "-node"
        cause = f"rank {n} on {host}: ValueError: {why}: {host} got {n / 2:g} at {n + 9:#x}"
        return Result(outcome, cause=cause, hosts=(host,))

    study = Study.in_memory()
    made = search_of(make_job(spec, sampler=sampler), study, lambda event: None)
    ending = replace(made, ranking_of=None).run(Scripted(script), lambda event: None)
    trials = study.trials()
    good = [t.layout for t in trials if t.measurement]
    return good, [t.layout for t in trials if not t.measurement], ending.candidates


def left_after(*ended, space=BY_SIZE, first=(), is_live=True):
    """The candidates after these pairs of a layout, or its mbs, and a result."""
    trials = [
        Trial(n, Layout(gbs=64, mbs=x) if isinstance(x, int) else x, replace(r, invocation="a"))
        for n, (x, r) in enumerate(ended)
    ]
    return CandidatePool(space, Dominance(4), first, is_live=is_live).candidates(trials)


def sizes(layouts):
    return [layout.mbs for layout in layouts]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("largest", SIZES[:-1])
def test_the_largest_size_that_runs_is_found_in_few_failures(sampler, largest):
    good, failed, _ = search(lambda x: x.mbs > largest, sampler)
    assert max(sizes(good)) == largest
    assert len(failed) <= 4


@pytest.mark.parametrize(
    "outcome", [Outcome.INVALID_CONFIG, Outcome.HANG_TIMEOUT, Outcome.NUMERIC, Outcome.OOM_HOST]
)
def test_every_failure_of_a_layout_counts(outcome):
    _, _, left = search(lambda x: x.mbs > 1, "grid", outcome=outcome)
    assert sizes(left.rejected)[-4:] == [8, 16, 32, 64]


@pytest.mark.parametrize(
    "fails",
    [lambda x: x.pp > 1, lambda x: x.recompute == "full", lambda x: x.zero > 0],
    ids=["pp", "recompute", "zero"],
)
def test_any_knob_may_be_the_cause(fails):
    _, failed, left = search(fails, knobs=WIDE)
    assert all(map(fails, left.rejected))
    assert len(left.rejected) > 2 * len(failed)


def test_beyond_may_be_below():
    left = left_after((64, RAN), (16, CRASH), (16, CRASH))
    assert (sizes(left.rejected), sizes(left.untried)) == ([1, 2, 4, 8], [32])


def test_a_number_of_the_users_has_an_order_and_a_word_has_none():
    for values, rejected in [((0, 2, 4), 1), (("a", "b", "c"), 0)]:
        a, b, c = space = [Layout(own=(("mine", value),)) for value in values]
        left = left_after((a, RAN), (b, CRASH), (b, CRASH), space=space)
        assert left.rejected == (c,) * rejected


def test_twice_on_two_layouts_rules_out_from_the_nearer_and_the_far_half_waits():
    left = left_after((1, RAN), (64, CRASH), (16, CRASH))
    assert (sizes(left.rejected), sizes(left.untried)) == ([32], [2, 4])


@pytest.mark.parametrize(
    "ended",
    [
        [(1, RAN), (4, CRASH)],
        [(1, RAN), (4, CRASH), (4, replace(CRASH, cause="KeyError"))],
        [(1, RAN), (4, Result(Outcome.INFRA)), (4, Result(Outcome.INFRA))],
        [(4, CRASH), (4, CRASH)],
        [(1, RAN), (4, CRASH), (4, CRASH), (64, RAN)],
        [(1, CRASH), (1, RAN), (4, CRASH), (4, CRASH)],
        [(1, RAN), *[(4, replace(CRASH, blamed="new"))] * 2],
    ],
    ids=["once", "two causes", "infra", "none ran", "larger ran", "flaky", "unproven node"],
)
def test_these_rule_out_nothing(ended):
    assert left_after(*ended).rejected == ()


@pytest.mark.parametrize("hosts", [("good", "good"), ("new", "newer")])
def test_a_failure_on_a_proven_node_or_on_two_nodes_is_the_layouts(hosts):
    left = left_after((1, RAN), *((16, replace(CRASH, blamed=host)) for host in hosts))
    assert sizes(left.rejected) == [32, 64]


def test_one_message_may_have_two_regions():
    left = left_after((8, RAN), *[(2, CRASH), (32, CRASH)] * 2)
    assert sizes(left.rejected) == [1, 64]


def test_where_two_knobs_may_be_the_cause_only_layouts_with_both_are_ruled_out():
    space = [Layout(gbs=64, mbs=n, recompute=r) for r in ("none", "full") for n in (1, 2, 4)]
    failures = [(space[4], CRASH)] * 2
    assert left_after((1, RAN), *failures, space=space).rejected == (space[5],)
    left = left_after((1, RAN), *failures, (space[3], RAN), space=space)
    assert left.rejected == (space[1], space[2], space[5])


def test_a_size_that_does_not_divide_says_nothing_of_larger_ones():
    refused = Result(Outcome.INVALID_CONFIG, cause="32 heads are not divisible by 3")
    space = [Layout(mp=mp, mbs=mbs, gbs=2) for mbs in (1, 2) for mp in (1, 3, 4, 6)]
    left = left_after((space[0], RAN), (space[1], refused), (space[3], refused), space=space)
    assert [x.mp for x in left.rejected] == [3, 6]


def test_a_switch_that_has_never_run_takes_the_blame_until_it_has():
    compiled = [Layout(gbs=64, mbs=n, own=(("compile", True),)) for n in (1, 16)]
    space = [*compiled, Layout(gbs=64, mbs=32), Layout(gbs=64, mbs=32, own=compiled[0].own)]
    ended = [(1, RAN), (compiled[1], CRASH), (compiled[1], CRASH)]
    assert left_after(*ended, space=space).rejected == ()
    assert sizes(left_after(*ended, (compiled[0], RAN), space=space).rejected) == [32, 32]


def test_the_baseline_gets_its_retry_inside_a_region():
    left = left_after((1, RAN), (4, CRASH), (4, CRASH), (16, CRASH), first=[BY_SIZE[4]])
    assert (sizes(left.urgent), sizes(left.rejected)) == ([16], [8, 32, 64])


def test_a_tables_failures_rule_out_nothing():
    left = left_after((1, RAN), (64, CRASH), (16, CRASH), is_live=False)
    assert sizes(left.untried) == [2, 4, 8, 32]


@pytest.mark.parametrize("seed", range(8))
def test_a_limit_in_one_knob_costs_no_layout_that_runs_nor_does_a_chance_failure(seed):
    rng, launches = random.Random(seed), count()
    name, most = rng.choice([("mbs", rng.choice(SIZES[:4])), ("pp", 1), ("zero", 0)])
    unlucky = rng.randrange(6) if seed % 2 else None
    sampler = rng.choice(["random", "guided"])

    def is_beyond(layout):
        return getattr(layout, name) > most

    knobs = WIDE | {"mbs": list(SIZES[:5]), "pp": [1, 2]}
    _, failed, left = search(
        lambda x: "timed out" if next(launches) == unlucky else is_beyond(x), sampler, knobs
    )
    assert not left.untried
    assert all(map(is_beyond, left.rejected))
    assert unlucky is not None or (left.rejected and len(failed) <= 7)
