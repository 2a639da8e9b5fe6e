from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import built_model, make_spec
from tests.support.ranks import flags
from trials import arguments
from trials.models.experts import Mixture
from trials.models.transformer import Block
from trials.models.weights import Split, initialise
from trials.parallel.grid import Axis
from trials.parallel.tensor import split_block
from tuner.spec.load import presets

SIZES = {"layers": 2, "hidden": 16, "heads": 4, "vocab": 50, "seq": 8}
SHAPE = arguments.parse(flags(**SIZES, dropout=0.5), 1).shape


@given(st.integers(1, 150), st.integers(1, 9), st.integers(0, 1), st.integers(1, 4))
def test_shards_made_apart_join_into_the_whole(rows, columns, dim, parts):
    shards = [torch.empty(rows, columns) for _ in range(parts)]
    for index, shard in enumerate(shards):
        initialise(shard, "w", Split(dim, index, parts), layers=1, seed=3)
    whole = torch.empty_like(torch.cat(shards, dim))
    initialise(whole, "w", Split(), layers=1, seed=3)
    assert torch.equal(torch.cat(shards, dim), whole)


def test_attention_is_causal():
    block, x = Block(SHAPE, 0).eval(), torch.randn(1, 8, 16)
    changed = torch.cat([x[:, :5], torch.randn(1, 3, 16)], dim=1)
    torch.testing.assert_close(block(x, 0)[:, :5], block(changed, 0)[:, :5])


def test_mp_ranks_drop_different_scores_and_the_same_activations():
    left, right = Block(SHAPE, 0), Block(SHAPE, 0)
    for index, block in enumerate((left, right)):
        split_block(block, SHAPE, Axis((0, 1), index, group=None))
    q = torch.randn(1, 2, 8, 4)
    assert not torch.equal(left.attention.core(q, q, q, 7), right.attention.core(q, q, q, 7))
    assert torch.equal(left.mlp_dropout(q, 7), right.mlp_dropout(q, 7))
    assert not torch.equal(left.mlp_dropout(q, 7), left.mlp_dropout(q, 8))


@pytest.mark.parametrize("preset", presets())
def test_the_tuner_counts_the_parameters_that_the_model_has(preset):
    spec = make_spec(preset)
    with torch.device("meta"):
        built = built_model(spec)
    assert sum(parameter.numel() for parameter in built.parameters()) == spec.model.parameters


def load_of(mixture, x):
    mixture.load_E.zero_()
    mixture(x)
    return mixture.load_E.tolist()


def test_routing_is_even_when_forced_and_evens_itself_out_when_not():
    torch.manual_seed(0)
    shape = arguments.parse(flags(**SIZES, arch="llama", experts=4), 1).shape
    x, mixture = torch.randn(8, 8, 16) + 1, Mixture(shape)
    assert max(load_of(mixture, x)) > 48
    assert load_of(Mixture(replace(shape, balanced_routing=True)), x) == [32] * 4
    for _ in range(400):
        mixture.even_out(torch.tensor(load_of(mixture, x)))
    assert max(load_of(mixture, x)) <= 35
