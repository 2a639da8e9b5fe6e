"""Rehearsals of trainers that are not ours, through `tune plan`, on CPU."""

import json
import sys
from importlib.util import find_spec

import pytest

from docs.examples.fine_tuning.prepare import write_model_and_data
from tests.support.fine_tuning import contents
from tests.support.program import tune
from tests.support.ranks import ROOT

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not find_spec("transformers"), reason="needs the `system` extra"),
]
TRAINERS = ROOT / "tests/support/trainers"


def rehearsed(folder, count, *words):
    """The plan's rehearsed rows and its notices. The user's folder must stay as it was."""
    before, env = contents(folder), {"HF_HUB_OFFLINE": "1", "HF_HOME": f"{folder}-cache"}
    own = ("plan", "--gpus", 16, "--hardware", "cpu", "--no-ask", "--json", "--rehearse", count)
    done = tune(*own, *words, cwd=folder, env=env)
    assert contents(folder) == before
    rows = [row for row in json.loads(done.stdout)["layouts"] if row["source"] == "rehearsed"]
    assert len(rows) == count, done.stderr
    return rows, done.stderr


def test_a_trainer_under_ddp_holds_its_whole_state_and_saves_nothing(tmp_path):
    write_model_and_data(tmp_path, hidden=256, longest=8)
    weights_mib = (tmp_path / "model/model.safetensors").stat().st_size / 2**20
    (row,), _ = rehearsed(
        *(tmp_path, 1, "--", sys.executable, TRAINERS / "hf_causal.py"),
        *("--model_name_or_path", "model", "--max_length", 8, "--output_dir", "mine"),
        *("--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 2),
    )
    # Weights, gradients, DDP's buckets and Adam's two moments.
    assert 5 * weights_mib < row["mem_alloc_mib"] < 6.5 * weights_mib
