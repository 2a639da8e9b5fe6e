"""Real data, the schedule and checkpoints."""

import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ranks import ROOT, flags
from tests.trials.test_command_line import SMALL, fail, train
from trials import arguments
from trials.config import ConfigError
from trials.data.batches import Batches
from trials.data.tokens import open_tokens, shuffled

TOKENS = np.random.default_rng(0).integers(0, 32, 500)


@given(st.integers(1, 300), st.integers(0, 9))
def test_an_epoch_has_each_window_once(size, seed):
    assert sorted(shuffled(place, size, seed) for place in range(size)) == list(range(size))


def test_each_kind_of_file_gives_its_tokens(tmp_path):
    TOKENS.astype("<u2").tofile(tmp_path / "flat.bin")
    TOKENS.astype("<i4").tofile(tmp_path / "text_document.bin")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, 2, 3)
    (tmp_path / "text_document.idx").write_bytes(
        header + struct.pack("<2i5q", 200, 300, 0, 800, 0, 1, 2)
    )
    np.save(tmp_path / "array.npy", TOKENS)
    (tmp_path / "bytes.txt").write_bytes(bytes(TOKENS.tolist()))
    files = {"flat.bin": "uint16", "text_document": None, "array.npy": None, "bytes.txt": None}
    for name, data_type in files.items():
        assert open_tokens(tmp_path / name, data_type).tolist() == TOKENS.tolist()
    with pytest.raises(ConfigError, match="give --data-type"):
        open_tokens(tmp_path / "flat.bin", None)
    TOKENS[:-1].astype("<i4").tofile(tmp_path / "text_document.bin")
    with pytest.raises(ConfigError, match="lists 500 tokens"):
        open_tokens(tmp_path / "text_document.idx", None)


def test_the_samples_and_their_order_are_the_same_under_every_layout(tmp_path):
    np.save(tmp_path / "t.npy", TOKENS)

    def step(dp, cp, mbs):
        settings = flags(**SMALL, data=tmp_path / "t.npy", gbs=24, dp=dp, cp=cp, mbs=mbs)
        config, cpu = arguments.parse(settings, dp * cp), torch.device("cpu")

        def share(dp_index, cp_index):  # step 2 passes the end of the first epoch
            batches = Batches(config, dp_index, cp_index, cpu).of_step(2)
            return torch.cat([torch.stack([each.inputs(), each.labels], 2) for each in batches])

        return torch.cat([torch.cat([share(d, c) for c in range(cp)], 1) for d in range(dp)])

    whole = step(1, 1, 1)
    assert torch.equal(whole, step(3, 2, 4))
    assert torch.equal(whole[:, 1:, 0], whole[:, :-1, 1])


def test_the_rate_warms_up_and_decays():
    settings = flags(**SMALL, lr=1, min_lr=0.2, lr_warmup=4, lr_decay="cosine", steps=14)
    rates = map(arguments.parse(settings, 1).adamw.lr_at, (1, 4, 9, 14, 99))
    assert list(rates) == pytest.approx([0.25, 1, 0.6, 0.2, 0.2])


def steps_of(lines):
    return {
        line["step"]: (line["loss"], line["grad_norm"]) for line in lines if line["event"] == "step"
    }


TEXT = {"vocab": 256, "data": ROOT / "README.md", "gbs": 4, "dropout": 0.1, "lr": 0.01}
TEXT |= {"lr_warmup": 2, "lr_decay": "cosine", "lr_decay_steps": 6}
MOE = {"arch": "llama", "experts": 4, "dp": 2, "ep": 2}


@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 2},
        {"mp": 2, "precision": "bf16"},
        {"dp": 2, "zero": 2},
        {"dp": 2, "zero": 3, "precision": "bf16"},
        MOE | {"zero": 1, "precision": "bf16"},
    ],
    ids=str,
)
def test_a_resumed_run_goes_on_bit_for_bit(layout, ranks, tmp_path):
    saving = {"save": tmp_path, "save_every": 1, "keep": 2}
    unbroken = steps_of(train(ranks, 2, steps=5, **TEXT | layout | saving))
    assert [path.name for path in sorted(tmp_path.iterdir())] == ["step-00000004", "step-00000005"]
    (tmp_path / "step-00000005").rename(tmp_path / ".draft")  # as a kill during the save leaves it
    longer = steps_of(train(ranks, 2, steps=6, **TEXT | layout))
    assert unbroken.items() < longer.items()
    assert steps_of(train(ranks, 2, steps=6, **TEXT | layout | saving)) == {
        n: longer[n] for n in (5, 6)
    }


def test_a_checkpoint_of_another_run_and_a_token_past_the_vocabulary_are_named(ranks, tmp_path):
    train(ranks, steps=1, save=tmp_path)
    assert "saved with hidden 16, and this run has 32" in fail(ranks, hidden=32, save=tmp_path)[1]
    assert "Raise --vocab" in fail(ranks, data=ROOT / "README.md")[1]
