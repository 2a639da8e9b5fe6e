"""Rehearsals of trainers that are not ours, through `tune plan`, on CPU."""

import json
import random
import shutil
import sys
from importlib.util import find_spec

import pytest

from docs.examples.fine_tuning.prepare import write_model_and_data
from tests.support.fine_tuning import contents
from tests.support.program import tune
from tests.support.ranks import ROOT
from tests.system.test_real_trainers import TITAN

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


@pytest.mark.skipif(not find_spec("torchtitan"), reason="needs the `system` extra")
def test_torchtitan_shards_its_state_and_no_pipeline_is_rehearsed(tmp_path):
    write_model_and_data(tmp_path)
    shutil.copytree(tmp_path / "model", tmp_path / "words")
    (tmp_path / "corpus").mkdir()
    texts = (" ".join(f"w{random.Random(n).randrange(200)}" for _ in range(99)) for n in range(400))
    (tmp_path / "corpus/train.json").write_text("\n".join(json.dumps({"text": t}) for t in texts))
    (tmp_path / "titan.toml").write_text(TITAN)
    knobs = "{mp: 1, pp: [1, 2], mbs: [1, 4], zero: [0, 3], recompute: none, interleave: 1}"
    (tmp_path / "spec.yaml").write_text(f"knobs: {knobs}\n")
    command = (sys.executable, TRAINERS / "titan_on_cpu.py", "--job.config_file", "titan.toml")
    command += ("--training.global_batch_size", 64)
    rows, said = rehearsed(tmp_path, 4, "spec.yaml", "--", *command)
    assert "cannot be rehearsed: torchtitan's stages" in said
    peaks = {(row["layout"]["zero"], row["layout"]["mbs"]): row["mem_alloc_mib"] for row in rows}
    assert peaks[3, 1] < peaks[3, 4] < peaks[0, 4]
