"""Studies of fine-tuning jobs as people have them, on CPU ranks. Each export trains and saves."""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec

import pytest

from docs.examples.fine_tuning.prepare import write_model_and_data
from tests.support.fine_tuning import contents, own_environment
from tests.support.program import shellcheck, tune
from tests.support.ranks import ROOT

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not find_spec("trl"), reason="needs the `system` extra"),
]
BRIEF = """
name: job
trial: {steps: 4, max_steps: 4}
final: {finalists: 1, rounds: 1, extra_rounds: 0}
budget: {min_gain: 0}
"""
SCRIPT = "train.py --model_name_or_path model --output_dir mine --max_steps 2 --report_to none"
BATCH = "--per_device_train_batch_size 2 --gradient_accumulation_steps 4"


class User:
    """A user with a folder of their own, which holds a run in progress."""

    def __init__(self, root):
        self.root, self.folder, self.bin = root, root / "theirs", own_environment(root / "venv")
        (self.folder / "mine/checkpoint-100").mkdir(parents=True)
        (self.folder / "mine/checkpoint-100/state").write_text("precious")
        write_model_and_data(self.folder)
        shutil.copy(ROOT / "tests/support/trainers/hf_causal.py", self.folder / "train.py")
        self.env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root / "cache")}
        self.env["PATH"] = f"{self.bin}{os.pathsep}{os.environ['PATH']}"

    def tune(self, knobs, *words, status=0):
        (self.root / "spec.yaml").write_text(f"{BRIEF}knobs: {knobs}\n")
        own = (self.root / "spec.yaml", "--gpus", 2, "--device", "cpu", "--study", self.root / "s")
        before = contents(self.folder)
        done = tune("run", *own, "--json", *words, cwd=self.folder, env=self.env, status=status)
        assert contents(self.folder) == before
        return done

    def study(self, knobs, *words):
        done = self.tune(knobs, *words)
        study = json.loads(done.stdout)
        assert [trial["cause"] for trial in study["trials"] if trial["state"] != "complete"] == []
        assert (study["loss_check"]["checked"], study["loss_check"]["failed"]) == (True, [])
        return study["trials"], done.stderr

    def export(self, *arguments):
        shellcheck(self.root / "s/launch.sh")
        command = ["bash", self.root / "s/launch.sh", "--log_level", "info", *arguments]
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "distributed & accumulation) = 16\n" in done.stderr
        return done.stdout

    def log(self, trial):
        return (self.root / f"s/trials/{trial:04}/rank0.log").read_text()


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


FSDP2 = """
distributed_type: FSDP
mixed_precision: 'no'
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_activation_checkpointing: true
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: false
  fsdp_state_dict_type: FULL_STATE_DICT
"""


def test_the_trainer_under_fsdp2_from_accelerates_default_file(user):
    (default := user.root / "cache/accelerate/default_config.yaml").parent.mkdir(parents=True)
    default.write_text(FSDP2)
    command = f"accelerate launch {SCRIPT} {BATCH}".split()
    knobs = "{mbs: 8, zero: 2, recompute: none, padding_free: false, loader_workers: 0}"
    trials, _ = user.study(knobs, "--", *command)
    layouts = [(t["layout"]["gbs"], t["layout"]["zero"], t["layout"]["recompute"]) for t in trials]
    assert layouts[:2] == [(16, 3, "full"), (16, 2, "none")]
    assert "weights are DTensor" in user.log(1)
    assert "weights are DTensor" in user.export()
    assert (user.folder / "mine/model.safetensors").exists()


SBATCH = f"""#!/bin/bash
#SBATCH --nodes=1
#SBATCH --gres=gpu:2
set -eu
trap 'rm -r mine' EXIT
source ../venv/bin/activate
rm -r mine/checkpoint-100
export OWN_OUTPUT=$PWD/mine HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
sbatch --dependency=afterany:"$SLURM_JOB_ID" "$0"
srun bash -c "torchrun --nnodes $SLURM_NNODES --nproc-per-node $SLURM_GPUS_ON_NODE \\
  --node-rank \\$SLURM_NODEID {SCRIPT} {BATCH}" 2>&1 | tee train.log
"""


def test_an_unmodified_sbatch_script_whose_trainer_sets_its_own_output(user):
    (user.folder / "job.sbatch").write_text(SBATCH)
    (user.folder / "train.log").write_text("the last run")
    user.env.pop("PATH")
    words = (
        "{mbs: 8, recompute: none, skip_unused_search: true, "
        "padding_free: false, loader_workers: 0}",
        "--capture",
        "--",
        "bash",
        "job.sbatch",
    )
    trials, _ = user.study(*words)
    assert [(t["layout"]["gbs"], t["layout"]["mbs"]) for t in trials[:2]] == [(16, 2), (16, 8)]
    switched = next(t["number"] for t in trials if t["layout"].get("skip_unused_search"))
    flags = tune("export", user.root / "s", "--trial", switched, "--launcher", "flags").stdout
    assert "--ddp_find_unused_parameters false" in flags
    assert "find_unused_parameters=True" in user.log(0)
    assert "find_unused_parameters=True" not in user.log(switched)
    assert "The script is not run again" in user.tune(words[0], "--no-ask", *words[1:]).stderr
    user.export()
    assert (user.folder / "mine/model.safetensors").exists()


def test_without_the_probe_the_flags_suffice_with_a_notice(user):
    command = f"{user.bin}/python -E {SCRIPT} {BATCH}".split()
    done = user.tune("{mbs: 2, recompute: none}", "--no-switches", "--trials", 1, "--", *command)
    assert json.loads(done.stdout)["best"]["step_s"] > 0
    assert "probe does not load" in done.stderr
    assert "[tune]" not in user.log(0)
