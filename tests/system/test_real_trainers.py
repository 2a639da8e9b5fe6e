"""Studies over trainers that are not ours, on CPU ranks. Each exported script then trains."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.fine_tuning import write_titan_data
from tests.support.program import shellcheck, tune
from tests.support.ranks import ROOT
from tuner.importers.logged_run import read_run
from tuner.logs.lines import Lines

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not find_spec("torchtitan"), reason="needs the `system` extra"),
]
TRAINERS = ROOT / "tests/support/trainers"
BRIEF = """
trial: {steps: 8, max_steps: 8}
final: {finalists: 1, rounds: 1, extra_rounds: 0}
budget: {min_gain: 0}
"""
OFFLINE = ("HF_HUB_OFFLINE=1", "HF_DATASETS_OFFLINE=1")


def study_of(folder, ranks, knobs, *command):
    (folder / "spec.yaml").write_text(f"{BRIEF}knobs: {knobs}\n")
    own = ("spec.yaml", "--gpus", ranks, "--device", "cpu", "--study", "s", "--json")
    env = (*OFFLINE, f"HF_HOME={folder / 'cache'}")
    study = json.loads(tune("run", *own, "--", *env, *command, cwd=folder).stdout)
    assert [trial["cause"] for trial in study["trials"] if trial["state"] != "complete"] == []
    assert study["loss_check"]["checked"]
    assert study["trials"][0]["source"] == "measured", "the baseline runs whole steps"
    assert not (folder / "mine").exists(), "no trial wrote where the user's run does"
    return study


def trained_by_the_export(folder, *arguments):
    shellcheck(folder / "s/launch.sh")
    command = ["bash", folder / "s/launch.sh", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return read_run(Lines().feed(done.stdout.encode()))


def test_a_hugging_face_script_with_deepspeed(tmp_path):
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    zero = {"stage": 1, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    knobs = "{mbs: 8, zero: [2, 3], recompute: none, overlap_grad_reduce: false, loader_workers: 0}"
    study = study_of(
        *(tmp_path, 2, knobs),
        *(Path(sys.executable).with_name("deepspeed"), "--num_gpus", 2, TRAINERS / "hf_train.py"),
        *("--config_name", ".", "--block_size", 64, "--deepspeed", "ds.json", "--max_steps", 3),
        *("--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 8),
        *("--gradient_checkpointing", "--output_dir", "mine", "--logging_steps", 1),
    )
    first, *others = (t["layout"] for t in study["trials"] if t["phase"] == "search")
    assert (first["mbs"], first["zero"], first["recompute"], first["gbs"]) == (1, 1, "full", 16)
    assert sorted(layout["zero"] for layout in others) == [2, 3]
    assert study["final"]["speedup"]["value"] > 0
    assert study["loss_check"]["failed"] == []
    assert trained_by_the_export(tmp_path, "--log_level", "info").facts["gbs"] == 16
    assert (tmp_path / "mine/model.safetensors").exists()


TITAN = """
[job]
dump_folder = "mine"
[model]
hf_assets_path = "words"
[training]
dataset_path = "corpus"
seq_len = 32
local_batch_size = 1
global_batch_size = 16
steps = 3
mixed_precision_param = "float32"
[activation_checkpoint]
mode = "none"
[metrics]
log_freq = 1
enable_tensorboard = true
[checkpoint]
enable = true
"""


def test_torchtitan_over_dp_mp_and_pp(tmp_path):
    write_titan_data(tmp_path)
    (tmp_path / "titan.toml").write_text(TITAN)
    study = study_of(
        *(tmp_path, 2, "{dp: 1, mbs: 8, zero: 3, recompute: none, interleave: 1}"),
        *(sys.executable, TRAINERS / "titan_on_cpu.py", "--job.config_file", "titan.toml"),
    )
    sizes = {tuple(t["layout"][knob] for knob in ("dp", "mp", "pp")) for t in study["trials"]}
    assert sizes == {(2, 1, 1), (1, 2, 1), (1, 1, 2)}
    # This release's pipelines do not divide the gradient by the step's 512 tokens.
    (failed,) = study["loss_check"]["failed"]
    assert failed["layout"]["pp"] == 2
    assert re.search(r"gradient norm is (4[89]|5[0-4])\d times", failed["why"])
    run = trained_by_the_export(tmp_path)
    assert (len(run.steps_s), run.facts["gbs"]) == (3, 16)
    assert run.facts["mp"] == study["best"]["layout"]["mp"]
    assert (tmp_path / "mine/checkpoint").exists()
