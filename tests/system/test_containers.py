"""A job under `srun --container-image`, on a real Slurm with a stand-in for Pyxis."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.program import TUNE, is_alive, shellcheck, status_of, tune, wait_until
from tests.support.ranks import ROOT
from tests.support.sleeping import SLEEPER, seen_by
from tests.support.slurm import slurm

pytestmark = pytest.mark.system
SPEC = {"gbs": 4, "budget": {"min_gain": 0}, "trial": {"steps": 1, "max_steps": 1}}
SPEC |= {"final": {"finalists": 1, "rounds": 1, "extra_rounds": 0}}
SAYS = """names = ("IMAGE", "NCCL_DEBUG", "RANK", "WORLD_SIZE")
print(" ".join(["inside", os.getcwd(), *map(os.getenv, names)]))"""
PYTHON = os.path.realpath(sys.executable)
COMMAND = [
    *("NCCL_DEBUG=mine", "srun", "--container-image", "a#b:1", "--container-workdir=/mnt/code"),
    *(PYTHON, "train.py", "{mbs}", "4", "0.01"),
]


def test_trials_and_the_export_run_in_the_container_and_a_cancelled_one_leaves_nothing(tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "train.py").write_text(SLEEPER.read_text().replace("for _ in", f"{SAYS}\nfor _ in"))
    (tmp_path / "spec.yaml").write_text(json.dumps(SPEC))
    words = ["spec.yaml", "--gpus", "2", "--device", "cpu", "--gpus-per-node", "1", "--study", "s"]
    words += ["--", *COMMAND[:2], f"--container-mounts={code}:/mnt/code", *COMMAND[2:]]
    assert "only in a Slurm job" in tune("run", *words, cwd=tmp_path, status=2).stderr
    study, path = tmp_path / "s", f"PATH={ROOT}/tests/support/pyxis:{os.environ['PATH']}"
    with slurm(tmp_path, 2) as (inside, _):

        def call(*command):
            done = subprocess.run([*inside, path, *command], cwd=tmp_path, capture_output=True)
            assert done.returncode == 0, done.stderr
            return done.stdout

        def run_job(*command):
            call(*command)
            wait_until(lambda: not call("squeue", "--noheader"), 240)

        (code / "hold").touch()
        job = json.loads(call(*TUNE, "submit", "--json", *words))
        wait_until(lambda: seen_by(study, 0, 0) and seen_by(study, 0, 1))
        run_job("scancel", "--batch", "--signal=TERM", job["job"])
        assert not any(is_alive(seen_by(study, 0, rank)["pid"]) for rank in range(2))
        (code / "hold").unlink()
        run_job(*TUNE, "submit", *words)
        assert [t["outcome"] for t in status_of(study)["trials"]][:3] == ["interrupted", "ok", "ok"]
        shellcheck(study / "launch.sh")
        run_job("sbatch", "-o", "export.log", study / "launch.sh")
    exported = (tmp_path / "export.log").read_text()
    for rank in range(2):
        for log in (exported, (study / f"trials/0001/rank{rank}.log").read_text()):
            assert f"inside /mnt/code a#b:1 mine {rank} 2" in log
    assert sorted(status_of(study)["best"]["hosts"]) == ["n0", "n1"]
