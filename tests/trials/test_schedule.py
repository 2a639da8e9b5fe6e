from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.nccl_rules import Batch, Collective, Group, ViolationError, play
from trials.parallel.links import SETTLE_TICKS
from trials.parallel.schedule import Schedule, Work
from trials.parallel.stage import chunk_layers


def calls_of(schedule, stage):
    """Each transfer is named by its consumer, so a swap of two equal sizes would show too."""
    group = Group("pp", tuple(range(schedule.stages)))
    greeting = tuple((peer, "greeting") for peer in schedule.neighbours(stage))
    ticks = [tick for tick in schedule.ticks(stage) if tick.sends or tick.receives]
    step = [Batch(group, tick.sends, tick.receives) for tick in ticks]
    return [Batch(group, greeting, greeting), *step, *step]


def step_time(schedule):
    """On NCCL's streams, with a forward of the whole stage costing 1 and a backward 2."""
    stages = range(schedule.stages)
    compute, stream = [0.0 for _ in stages], [0.0 for _ in stages]
    done_at = [{} for _ in stages]  # by consumer, and by tick
    for now, ticks in enumerate(zip(*map(schedule.ticks, stages), strict=True)):
        for s, tick in enumerate(ticks):
            compute[s] = max(compute[s], done_at[s].get(now - SETTLE_TICKS, 0))
            if tick.work:
                cost = (1 + tick.work.backward) / schedule.interleave
                compute[s] = max(compute[s], done_at[s].get(tick.work, 0)) + cost
        posted = list(map(max, compute, stream))
        for s, tick in enumerate(ticks):
            if peers := [peer for peer, _ in tick.sends + tick.receives]:
                stream[s] = done_at[s][now] = max(posted[each] for each in [s, *peers])
                done_at[s].update({consumer: stream[s] for _, consumer in tick.receives})
    return max(compute)


@st.composite
def schedules(draw):
    stages = draw(st.integers(1, 8))
    interleave = draw(st.integers(1, 4)) if stages > 1 else 1
    count = draw(st.integers(1, 12)) if interleave == 1 else stages * draw(st.integers(1, 3))
    return Schedule(stages, interleave, count)


@pytest.mark.parametrize("stages", range(2, 17))
def test_no_deadlock_or_mismatch_under_nccls_rules(stages):
    for interleave in range(1, 5):
        counts = {stages, 2 * stages, 3 * stages}
        if interleave == 1:
            counts |= {1, 2, stages - 1, stages + 1}
        for count in counts:
            schedule = Schedule(stages, interleave, count)
            greetings = sum(len(schedule.neighbours(stage)) for stage in range(stages))
            transfers = play([calls_of(schedule, stage) for stage in range(stages)])
            assert transfers == greetings + 2 * 2 * count * (schedule.chunks - 1)


@given(schedules())
def test_all_work_is_done_once_and_after_its_inputs(schedule):
    done = []
    for stage in range(schedule.stages):
        have = set()
        for tick in schedule.ticks(stage):
            if work := tick.work:
                assert work.chunk % schedule.stages == stage
                assert work in have or not schedule.needs_transfer(work)
                assert not work.backward or work._replace(backward=False) in done
                done.append(work)
            have.update(consumer for _, consumer in tick.receives)
    assert sorted(done) == [
        Work(backward, chunk, index)
        for backward in (False, True)
        for chunk in range(schedule.chunks)
        for index in range(schedule.micro_batches)
    ]


@pytest.mark.parametrize("interleave", [1, 2, 4])
def test_memory_in_flight_does_not_grow_with_the_batch(interleave):
    def most_held(count, stage):
        ticks = Schedule(4, interleave, count).ticks(stage)
        kept = (bool(t.work) * (-1 if t.work and t.work.backward else 1) for t in ticks)
        schedule = Schedule(4, interleave, count)
        buffers = (
            len(t.receives) - bool(t.work and schedule.needs_transfer(t.work)) for t in ticks
        )
        return max(accumulate(kept)), max(accumulate(buffers))

    for stage in range(4):
        assert most_held(12, stage) == most_held(64, stage)


@pytest.mark.parametrize("stages", [2, 4, 8, 16])
def test_interleaving_divides_the_bubble(stages):
    count = 2 * stages
    for interleave in range(1, 5):
        bubble = step_time(Schedule(stages, interleave, count)) - 3 * count
        assert bubble == pytest.approx(3 * (stages - 1) / interleave)


def test_interleaving_refuses_a_partial_round():
    with pytest.raises(ValueError, match="multiple of pp"):
        Schedule(4, 2, 6)


@given(st.integers(1, 16), st.integers(1, 4), st.integers(0, 40))
def test_chunks_hold_every_layer_once_and_evenly(stages, interleave, extra):
    layers = stages * interleave + extra
    chunks = chunk_layers(layers, stages, interleave)
    assert [layer for chunk in chunks for layer in chunk] == list(range(layers))
    assert min(map(len, chunks)) >= 1
    assert max(map(len, chunks)) == -(-layers // (stages * interleave))  # as the tuner assumes
    per_stage = [sum(map(len, chunks[stage::stages])) for stage in range(stages)]
    assert max(per_stage) - min(per_stage) <= 1
    assert per_stage[-1] == min(per_stage)


PAIR, TRIO = Group("pair", (0, 1)), Group("trio", (0, 1, 2))
HELLO = Batch(PAIR, (), ())


def send(peer, *what, group=PAIR):
    return Batch(group, tuple((peer, each) for each in what), ())


def receive(peer, *what, group=PAIR):
    return Batch(group, (), tuple((peer, each) for each in what))


@pytest.mark.parametrize(
    ("programs", "verdict"),
    [
        ([[send(1, "a"), receive(1, "b")], [send(0, "b"), receive(0, "a")]], "deadlock"),
        ([[send(1, "a", "b")], [receive(0, "b", "a")]], "mismatch"),
        ([[send(1, "a", group=TRIO)], [receive(0, "a", group=TRIO)], []], "deadlock"),
        ([[Collective(PAIR, 4)], [Collective(PAIR, 8)]], "mismatch"),
        ([[HELLO, Collective(PAIR, 4)], [HELLO]], "deadlock"),
    ],
    ids=["both send first", "out of order", "first call by some", "sizes", "one stays away"],
)
def test_the_referee_catches(programs, verdict):
    with pytest.raises(ViolationError, match=verdict):
        play(programs)
