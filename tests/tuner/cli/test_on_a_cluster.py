"""The program against a running cluster of four Ray nodes."""

import json
import os
import subprocess
import sys
import venv

import pytest

from tests.support.program import shellcheck, status_of, trainer_lines, tune
from tests.support.ranks import free_port
from tests.support.ray_cluster import STAND_IN, VISIBLE, places, ranks_of


@pytest.fixture(scope="module")
def study(ray_cluster, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("main"), {"RAY_ADDRESS": ray_cluster.address}
    tune("run", "gpt13b", "--gpus", 32, cwd=folder, env=ray_cluster.env | env)
    return folder / "runs/gpt13b-32gpu"


def test_gpt13b_on_32_gpus_from_placement_to_export(ray_cluster, study):
    found = status_of(study)
    assert {trial["state"] for trial in found["trials"]} <= {"complete", "pruned"}
    assert (found["best"]["phase"], found["best"]["source"]) == ("confirm", "measured")
    assert "extrapolated" in {trial["source"] for trial in found["trials"]}

    seen = ranks_of(study / f"trials/{found['best']['number']:04}")
    expected = [(f"n{n}", [gpu]) for n, listed in enumerate(VISIBLE) for gpu in listed.split(",")]
    assert [(rank["node"], rank["gpu"]) for rank in seen] == expected
    assert [rank["local_rank"] for rank in seen] == list(range(8)) * 4
    assert seen[0]["deepspeed"]["fp16"]["enabled"], "precision follows the device"

    shellcheck(study / "launch.sh")
    script = (study / "launch.sh").read_text()
    assert "${NNODES:-4}" in script
    assert f"--pp {found['best']['layout']['pp']}\n" in script
    assert json.dumps(seen[0]["deepspeed"], indent=2) in script
    token = ray_cluster.env["RAY_AUTH_TOKEN"].encode()
    assert not any(token in path.read_bytes() for path in study.rglob("*") if path.is_file())


def test_the_study_opened_with_a_rehearsed_rank_on_every_gpu(study):
    seen, found = [], json.loads((study / "rehearsals.json").read_text())["rehearsals"]
    for number, each in enumerate(found):
        if len(seen) < 32:
            seen += (ranks := ranks_of(study / f"rehearsals/{number:04}"))
            assert ranks[-1]["rank"] >= 32 - 32 // each["layout"].get("pp", 1), "the last stage"
    assert len({(rank["node"], *rank["gpu"]) for rank in seen}) == 32
    assert "failed" not in {each["outcome"] for each in found}
    assert sum(trial["state"] == "pruned" for trial in status_of(study)["trials"]) <= 1


@pytest.mark.slow
def test_every_rank_has_the_gpu_that_the_exported_script_gives_it(study, tmp_path):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = []
    for n, listed in enumerate(VISIBLE):
        own = {"NODE_RANK": str(n), "SLURMD_NODENAME": f"n{n}", "CUDA_VISIBLE_DEVICES": listed}
        with (tmp_path / f"rank{n}.log").open("a") as log:
            env = os.environ | meeting | own | {"PYTHONPATH": str(STAND_IN)}
            command = ["bash", study / "launch.sh", "--only-say"]
            nodes.append(subprocess.Popen(command, env=env, stdout=log))
    assert [node.wait(300) for node in nodes] == [0] * 4
    in_trial = ranks_of(study / f"trials/{status_of(study)['best']['number']:04}")
    assert places(ranks_of(tmp_path)) == places(in_trial)


REAL = """
extends: gpt-tiny
knobs: {dp: 1, mp: 2, mbs: 4, interleave: 1, recompute: none, scatter_gather: true}
final: {rounds: 1, extra_rounds: 0}
env: {PYTHONPATH: ""}  # the real trainer, not the nodes' stand-in
"""


@pytest.mark.slow
def test_a_real_trial_spans_two_nodes(ray_cluster, tmp_path):
    (tmp_path / "real.yaml").write_text(REAL)
    arguments = ("--gpus", 4, "--device", "cpu", "--address", ray_cluster.address, "--json")
    done = tune("run", "real.yaml", *arguments, cwd=tmp_path, env=ray_cluster.env)
    best = json.loads(done.stdout)["best"]
    assert len(best["hosts"]) == 2
    start, first, *_ = trainer_lines((tmp_path / best["log"]).read_text())
    assert start["layout"]["pp"] == 2
    assert best["loss"] < first["loss"] == pytest.approx(6.2, abs=0.2)  # about log(512)


SEVERAL = """
extends: gpt-tiny
name: =SUM(1) [red]
gbs: [16, 32]
budget: {min_gain: 0}
final: {finalists: 1, rounds: 1, extra_rounds: 0}
knobs: {dp: 1, mbs: %s, recompute: none}
env: {FAULTS: '{"2": "crash"}'}
"""


@pytest.mark.slow
def test_a_failure_is_shown_and_the_space_may_widen_and_narrow(ray_cluster, tmp_path):
    def run(mbs, status):
        (tmp_path / "s.yaml").write_text(SEVERAL % mbs)
        arguments = ("--gpus", 1, "--parallel", 1, "--study", "s", "--address", ray_cluster.address)
        return tune("run", "s.yaml", *arguments, cwd=tmp_path, env=ray_cluster.env, status=status)

    failed = run("2", status=1)
    assert "ValueError: the real cause\n    log: s/trials/0000/rank0.log" in failed.stdout
    assert "=SUM(1) [red]" in failed.stderr
    run("[1, 2, 4]", status=0)
    wide = status_of(tmp_path / "s")
    sizes = [trial["layout"]["mbs"] for trial in wide["trials"] if trial["phase"] == "search"]
    assert sorted(sizes) == [2, 2, 2, 4, 4], "one had another try, and mbs 1 lies beyond them"
    assert wide["best"]["layout"]["mbs"] == 4
    assert "outside the present space" in run("1", status=0).stdout
    assert status_of(tmp_path / "s")["best"]["layout"]["mbs"] == 1
    assert "\n'=SUM(1)" in tune("status", tmp_path / "s", "--csv").stdout


CHOOSER = """
import json, os
own = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
open(f"gpu-of-{os.environ['RANK']}", "w").write(own)
for _ in range(40):
    print('[tune] {"step_s": 1}')
"""


@pytest.mark.slow
def test_the_commands_choice_of_gpus_holds_in_trials_and_in_each_export(tmp_path):
    def taken():
        files = [tmp_path / f"gpu-of-{rank}" for rank in range(2)]
        return [(file.read_text(), file.unlink())[0] for file in files]

    (tmp_path / "t.py").write_text(CHOOSER)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Stand-in V100, 16384\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PYTHONPATH": str(STAND_IN), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    (tmp_path / "bare").mkdir()
    venv.create(tmp_path / "bare")  # with no torch, which would look for a real GPU
    command = ("CUDA_VISIBLE_DEVICES=6,3", "bare/bin/python", "t.py", "{mbs}")
    options = ("--gpus", 2, "--gbs", 2, "--study", "s", "--no-sandbox")
    tune("run", *options, "--", *command, cwd=tmp_path, env=env)
    assert taken() == ["6", "3"]
    for launcher in ("torchrun", "deepspeed"):
        tune("export", "s", "--launcher", launcher, "-o", f"{launcher}.sh", cwd=tmp_path)
        own = {"PYTHON": sys.executable, "DS_ACCELERATOR": "cpu", "MASTER_PORT": str(free_port())}
        subprocess.run(["bash", f"{launcher}.sh"], cwd=tmp_path, env=os.environ | own, check=True)
        assert taken() == ["6", "3"], launcher
