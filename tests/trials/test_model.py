import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import make_spec
from trials.models.gpt import GPT, Block, GPTShape
from trials.models.weights import Split, initialise
from trials.parallel.grid import Axis
from trials.parallel.tensor import split_block
from tuner.trainers import builtin

SHAPE = GPTShape(layers=2, hidden=16, heads=4, ffn=64, vocab=50, seq=8, dropout=0.5)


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


def test_the_tuner_counts_the_parameters_that_the_model_has():
    model = make_spec("gpt13b").model
    with torch.device("meta"):
        built = GPT(GPTShape(**model.model_dump(include=builtin.SHAPE) | {"ffn": model.ffn_size}))
    assert sum(parameter.numel() for parameter in built.parameters()) == model.parameters
