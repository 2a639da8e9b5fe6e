import json
import os
import subprocess
import sys

import pytest

from tests.support.program import shellcheck, tune

NASTY = "a b 'c' $(touch pwned) \nnext"


@pytest.mark.parametrize(
    ("scheduler", "lines"),
    [
        ("slurm", ["#SBATCH --nodes=8", "#SBATCH --gres=gpu:8", "#SBATCH --time=2:05:00"]),
        ("pbs", ["#PBS -l select=8:ncpus=32:ngpus=8:mpiprocs=1", "#PBS -l walltime=2:05:00"]),
        ("sge", ["#$ -l rt_F=8", "#$ -l h_rt=2:05:00"]),
    ],
)
def test_a_job_asks_for_what_the_study_needs(scheduler, lines, tmp_path):
    study = ("gpt13b", "--gpus", 32, "--parallel", 2, "--time", "2h")
    tune("submit", *study, "--scheduler", scheduler, "-o", "job", cwd=tmp_path)
    assert set(lines) <= set((tmp_path / "job").read_text().splitlines())
    shellcheck(tmp_path / "job")
    assert [path.name for path in tmp_path.iterdir()] == ["job"]


def test_a_job_passes_text_on_as_it_is_and_holds_no_secret(tmp_path):
    command = ("MY_TOKEN=very-secret", sys.executable, "t.py", "{mbs}", NASTY)
    script = tune("submit", "--print", "--gpus", 1, "--gbs", 1, "--", *command, cwd=tmp_path).stdout
    assert "very-secret" not in script
    dry = script.replace("tuner run", "tuner run --dry-run --json")
    env = os.environ | {"MY_TOKEN": "very-secret"}
    line = subprocess.run(["bash", "-c", dry], env=env, capture_output=True, check=True).stdout
    assert json.loads(line)["command"][-1] == NASTY


def test_doctor_gives_each_finding_its_fix(tmp_path):
    (tmp_path / "tune").write_text("#!/bin/sh\nfrom ray.tune.cli.scripts import cli\n")
    (tmp_path / "tune").chmod(0o755)
    (tmp_path / "study.json").write_text("[")
    env = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = tune("doctor", "--study", tmp_path, "--json", env=env, status=1)
    troubles = [each for each in json.loads(done.stdout)["findings"] if each["level"] != "ok"]
    assert {"command", "devices", "study"} <= {each["check"] for each in troubles}
    assert all(each["fix"] for each in troubles)
    assert "`tune` is Ray's" in done.stdout
