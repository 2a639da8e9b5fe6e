"""The usual shapes of an allocation, on a real Slurm whose two nodes have two GPUs each."""

import json
import re
import shlex
import subprocess

import pytest

from tests.support.program import TUNE, status_of, tune, wait_until
from tests.support.ray_cluster import STAND_IN, places, ranks_of
from tests.support.slurm import slurm

pytestmark = pytest.mark.system
SPEC = """
extends: gpt-tiny
budget: {trials: 1}
final: {finalists: 1, rounds: 1, extra_rounds: 0}
env: {FAULTS: '{}'}
"""
SHAPES = {  # sbatch's options: the GPUs to tune for, and the nodes that they are on
    "-N2 --ntasks-per-node=2 --gpus-per-task=1 --cpus-per-task=2": (4, 2),
    "-N2 --exclusive": (4, 2),
    "-N2 --gpus=3": (2, 1),
    "-N1 --gres=gpu:2 --cpus-per-task=4 --mem=6000": (2, 1),
    "-N1 --ntasks=2 --gpus-per-task=1 --gpu-bind=single:1": (2, 1),
}
HAD = {"-N1 --gres=gpu:2 --cpus-per-task=4 --mem=6000": "cpu=4,mem=6000M"}


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    with slurm(tmp_path_factory.mktemp("slurm"), 2) as (inside, _):

        def output_of(*command, cwd, status=0):
            words = [*inside, f"PYTHONPATH={STAND_IN}", *command]
            done = subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=300)
            logs = "".join(path.read_text() for path in cwd.glob("slurm-*.out"))
            assert done.returncode == status, done.stdout + done.stderr + logs
            return done.stdout + done.stderr

        yield output_of


def run_words(gpus, *more):
    return [*TUNE, "run", "s.yaml", "--gpus", str(gpus), "--study", "s", *more]


def run_job(call, folder, *words):
    """Polls, as `sbatch --wait` backs off for up to half a minute."""
    job = call("sbatch", "--parsable", *words, cwd=folder).strip()
    wait_until(lambda: not call("squeue", "--noheader", cwd=folder), 300)
    details = call("scontrol", "show", "job", job, cwd=folder)
    assert "ExitCode=0:0" in details, [path.read_text() for path in folder.glob("slurm-*.out")]
    return details


def best_ranks(study):
    return ranks_of(study / f"trials/{status_of(study)['best']['number']:04}")


@pytest.mark.parametrize("shape", SHAPES)
def test_a_study_runs_and_its_script_gives_each_rank_the_same_gpu(shape, call, tmp_path):
    (gpus, nodes), study = SHAPES[shape], tmp_path / "s"
    (tmp_path / "s.yaml").write_text(SPEC)
    run_job(call, tmp_path, *shape.split(), "--wrap", shlex.join(run_words(gpus)))
    ranks = best_ranks(study)
    expected = [(f"n{node}", [gpu]) for node in range(nodes) for gpu in "01"]
    assert [(rank["node"], rank["gpu"]) for rank in ranks] == expected
    for rank in ranks:
        assert "SLURM_JOB_ID" in rank["slurm"]
        assert not [name for name in rank["slurm"] if re.search("STEP|TASKS|PROCID|LOCALID", name)]

    tune("export", study, "--launcher", "slurm", "-o", tmp_path / "train.sbatch")
    details = run_job(call, tmp_path, "-o", "rank.log", "train.sbatch", "--only-say")
    assert places(ranks_of(tmp_path)) == places(ranks)
    had = "cpu=8,mem=16000M" if nodes > 1 else HAD.get(shape, "")
    assert f"TRES={had}" in details


def test_a_study_runs_from_salloc_where_nodes_are_private(call, tmp_path):
    """salloc leaves the driver outside the job's nodes."""
    (tmp_path / "s.yaml").write_text(SPEC)
    denies = tmp_path / "bin/scontrol"  # as under PrivateData=nodes, which exempts root
    denies.parent.mkdir()
    denies.write_text('#!/bin/sh\n[ "$2" != node ] && exec /usr/bin/scontrol "$@"\n')
    denies.chmod(0o755)
    path = ["env", f"PATH={denies.parent}:/usr/bin:/bin"]
    call("salloc", "-N2", "--gpus-per-node=1", *path, *run_words(2), cwd=tmp_path)
    assert [rank["node"] for rank in best_ranks(tmp_path / "s")] == ["n0", "n1"]


def test_a_submitted_job_asks_for_its_gpus_share_of_a_node(call, tmp_path):
    (tmp_path / "s.yaml").write_text(SPEC)
    submit = [*TUNE, "submit", "s.yaml", "--gpus", "1", "--study", "s", "--json"]
    job = json.loads(call(*submit, cwd=tmp_path))
    wait_until(lambda: not call("squeue", "--noheader", cwd=tmp_path))
    assert "TRES=cpu=2,mem=4000M" in call("scontrol", "show", "job", job["job"], cwd=tmp_path)
    script = tune("export", tmp_path / "s", "--launcher", "slurm").stdout.splitlines()
    assert {"#SBATCH --cpus-per-task=2", "#SBATCH --mem=4000M"} <= set(script)


def test_a_choice_of_gpus_outside_the_job_is_refused(call, tmp_path):
    run = [
        *TUNE,
        "run",
        "--gpus",
        "2",
        "--gbs",
        "2",
        "--",
        "CUDA_VISIBLE_DEVICES=1",
        "t.py",
        "{mbs}",
    ]
    said = call("salloc", "-N2", "--gres=gpu:1", *run, cwd=tmp_path, status=2)
    assert "the command chooses GPUs 1, but this job was given 0" in said
