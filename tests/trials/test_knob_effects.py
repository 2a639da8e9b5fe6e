"""Each knob does its work, as the trainer's own report shows."""

import functools
from dataclasses import replace
from itertools import permutations

import pytest

from tests.support.jobs import trainers_knobs
from tests.support.nccl_rules import Batch
from tests.support.program import trainer_lines
from tests.support.ranks import flags
from tuner.knobs.layout import Layout
from tuner.knobs.switches import RECOMPUTE_BLOCK
from tuner.space.dominance import Dominance

LAYERS = 6
ACTIVATION_HEAVY = {"layers": LAYERS, "hidden": 32, "heads": 2, "vocab": 64, "seq": 256}
WEIGHT_HEAVY = {"layers": LAYERS, "hidden": 128, "heads": 2, "vocab": 64, "seq": 8}
SPLIT = Layout(mp=2, mbs=2, gbs=4)
FULL = replace(SPLIT, recompute="full")


@pytest.fixture(scope="module")
def peak(ranks):
    @functools.cache
    def measure(layout, **shape):
        words = flags(**shape, **trainers_knobs(layout), device="cpu", steps=2)
        ended = ranks.run_trainer(layout.dp * layout.mp * layout.pp, "trials", words)
        return trainer_lines(ended.logs[0])[-1]["mem_alloc_mib"]

    return measure


def test_scatter_gather_divides_the_bytes_sent_by_mp(observe):
    def sent(**layout):
        batches = [call for call in observe(**layout)[0].calls if type(call) is Batch]
        return sum(
            size for batch in batches[1:] for _, (_, size) in batch.sends
        )  # past the greeting

    assert sent(mp=2, pp=2, scatter_gather=True) == sent(mp=2, pp=2) / 2 > 0


def test_recompute_and_partitioning_lower_the_peak(peak):
    none, selective, by_two, full, partitioned = (
        peak(layout, **ACTIVATION_HEAVY)
        for layout in (
            SPLIT,
            replace(SPLIT, recompute="selective"),
            replace(FULL, recompute_layers=2),
            FULL,
            replace(FULL, partition_activations=True),
        )
    )
    assert none > 1.1 * selective > 1.1 * by_two > 1.1 * full
    input_mib = 2 * 256 * 32 * 4 / 2**20
    assert full - partitioned >= (LAYERS - 3) * input_mib / 2


def test_the_peak_with_a_block_lies_between_none_and_full(peak):
    blocks = (FULL.with_value(RECOMPUTE_BLOCK, count) for count in (2, 4))
    none, two, four, full = (peak(x, **ACTIVATION_HEAVY) for x in (SPLIT, *blocks, FULL))
    assert none > 1.1 * two > 1.1**2 * four > 1.1**3 * full


def test_zero_lowers_the_peak(peak):
    peaks = [peak(Layout(dp=4, gbs=8, zero=zero), **WEIGHT_HEAVY) for zero in range(4)]
    assert peaks[0] > 1.2 * peaks[1]
    assert peaks[1] > peaks[2] > peaks[3]


def test_the_peak_includes_the_optimizers_state(peak):
    weights_mib = LAYERS * 12 * 128 * 128 * 4 / 2**20
    assert peak(Layout(gbs=2), **WEIGHT_HEAVY) == pytest.approx(4 * weights_mib, rel=0.1)


def test_the_peak_is_the_worst_ranks(peak):
    # Only the last stage holds the logits, and it is the first that reports.
    logits_mib = 256 * 8192 * 4 / 2**20
    assert peak(Layout(pp=2), **ACTIVATION_HEAVY | {"vocab": 8192}) > 2 * logits_mib + 4


@pytest.mark.parametrize("shape", [ACTIVATION_HEAVY, WEIGHT_HEAVY], ids=["activations", "weights"])
@pytest.mark.slow
def test_what_the_tuner_rules_out_does_need_more(shape, peak):
    base = Layout(dp=2, pp=2, gbs=16)
    layouts = [base, replace(base, mbs=2), replace(base, mbs=8), replace(base, zero=1)]
    layouts += [replace(base, recompute=mode) for mode in ("selective", "full")]
    pairs = [pair for pair in permutations(layouts, 2) if Dominance(LAYERS).needs_at_least(*pair)]
    assert len(pairs) >= 8
    for larger, smaller in pairs:
        assert peak(larger, **shape) >= 0.99 * peak(smaller, **shape), (larger, smaller)
