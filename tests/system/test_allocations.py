"""Studies in a real Slurm, whose nodes are network namespaces that can die or be cut off."""

import json
import subprocess
import sys
import time

import pytest

from tests.support.hosts import hosts, needs
from tests.support.program import TUNE, is_alive, running_tune, status_of, tune, wait_until
from tests.support.sleeping import seen_by, write_sleeping_spec
from tests.support.slurm import slurm

pytestmark = pytest.mark.system
ONE_A_NODE = ["--gpus", "2", "--device", "cpu", "--gpus-per-node", "1"]
REAL = """
extends: gpt-tiny
budget: {trials: 3}
final: {finalists: 1, rounds: 1, extra_rounds: 0}
trial: {steps: 12}
"""


def output_of(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ours(nodes):
    return [each for node in nodes for each in node.processes() if "slurm" not in each.name()]


def wait_for_the_job(inside, timeout_s=240):
    wait_until(lambda: time.sleep(0.5) or not output_of(*inside, "squeue", "--noheader"), timeout_s)


def test_a_submitted_study_is_cancelled_mid_trial_and_finishes_when_submitted_again(tmp_path):
    (tmp_path / "real.yaml").write_text(REAL)
    study = tmp_path / "s"
    submit = [*TUNE, "submit", "real.yaml", *ONE_A_NODE, "--study", "s", "--json"]
    with slurm(tmp_path, 2) as (inside, nodes):
        job = json.loads(output_of(*inside, *submit, "--walltime", "10m", cwd=tmp_path))
        log = study / "trials/0001/rank0.log"
        wait_until(lambda: log.exists() and '"step": 1' in log.read_text())
        output_of(*inside, "scancel", job["job"])
        wait_for_the_job(inside, 30)
        wait_until(lambda: not ours(nodes), 10)
        before = status_of(study)["trials"]
        assert [trial["outcome"] for trial in before] == ["ok", "interrupted"]
        assert "the allocation ends in 0:" in (tmp_path / job["log"]).read_text()

        output_of(*inside, *submit, cwd=tmp_path)
        wait_for_the_job(inside)
        wait_until(lambda: not ours(nodes), 10)
    after = status_of(study)
    assert after["trials"][:2] == before
    assert {trial["outcome"] for trial in after["trials"][2:]} == {"ok"}
    assert [trial["phase"] for trial in after["trials"][2:5]] == ["search", "search", "confirm"]
    assert (after["best"]["phase"], sorted(after["best"]["hosts"])) == ("confirm", ["n0", "n1"])


JOIN = "import ray, sys; ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info(timeout=3)"


@pytest.mark.parametrize(("fault", "count"), [("cut", 3), ("killed", 2)])
def test_a_lost_node_is_noticed_and_the_study_goes_on_or_stops_resumably(fault, count, tmp_path):
    arguments = [*write_sleeping_spec(tmp_path), *ONE_A_NODE, "--parallel", "1"]
    study, hold = tmp_path / "s", tmp_path / "hold"
    hold.touch()
    with slurm(tmp_path, count) as (inside, nodes):
        output_of(*inside, *TUNE, "submit", *arguments, "--nodes", str(count), cwd=tmp_path)
        wait_until(lambda: seen_by(study, 0, 0) and seen_by(study, 0, 1))
        ranks = [seen_by(study, 0, rank) for rank in range(2)]
        name = max(rank["node"] for rank in ranks)  # never n0, which has the driver
        victim = nodes[int(name[1])]
        victim.kill() if fault == "killed" else victim.ip("link set dev wire down")
        log = next(study.glob("jobs/*.log"))
        wait_until(lambda: f"node {name} was lost" in log.read_text(), 30)
        wait_until(lambda: not any(is_alive(rank["pid"]) for rank in ranks), 10)
        hold.unlink()
        wait_until(lambda: "Launch script" in log.read_text() or "\ntune: " in log.read_text())
        wait_until(lambda: not ours([victim]), 40)
    lost, *rest = status_of(study)["trials"]
    assert lost["outcome"] == "infra"
    if count == 2:
        assert "too few are left" in log.read_text()
        assert "Continue with: tune resume s" in log.read_text()
    else:
        assert [trial["outcome"] for trial in rest] == ["ok"] * 3
        assert rest[0]["layout"] == lost["layout"]
        assert all(name not in trial["hosts"] for trial in rest)


def test_mpirun_starts_ray_in_a_pbs_job_which_needs_its_token_and_ends_with_kill_9(tmp_path):
    needs("mpirun")
    arguments = [*write_sleeping_spec(tmp_path), *ONE_A_NODE]
    (tmp_path / "hold").touch()
    with hosts(2) as (first, second):
        # PBS would start Open MPI's daemon on the other node. Here this does.
        (tmp_path / "reach").write_text(f'#!/bin/sh\nshift\n{" ".join(second.inside)} sh -c "$*"\n')
        (tmp_path / "reach").chmod(0o755)
        (tmp_path / "nodes").write_text(f"{first.address}\n{second.address}\n")
        env = {"PBS_NODEFILE": "nodes", "OMPI_MCA_plm_rsh_agent": str(tmp_path / "reach")}
        env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        with running_tune("run", *arguments, cwd=tmp_path, env=env, inside=first.inside) as driver:
            wait_until(lambda: seen_by(tmp_path / "s", 0, 1) or driver.poll())
            assert driver.poll() is None, driver.log.read_text()
            words = (word for each in second.processes() for word in each.cmdline())
            head = next(word for word in words if word.startswith("--address=")).partition("=")[2]
            for stranger in (["RAY_AUTH_MODE=disabled"], ["RAY_AUTH_TOKEN=guess"]):
                join = [*second.inside, "env", *stranger, sys.executable, "-c", JOIN, head]
                assert (
                    "Authentication" in subprocess.run(join, capture_output=True, text=True).stderr
                )
        wait_until(lambda: not ours([first, second]), 10)


def test_a_full_disk_costs_no_finished_trial(tmp_path):
    needs("mount")
    arguments = [*write_sleeping_spec(tmp_path), "--gpus", "1", "--device", "cpu"]
    study, hold = tmp_path / "s", tmp_path / "hold"
    study.mkdir()
    hold.touch()
    output_of("mount", "-t", "tmpfs", "-o", "size=1m", "tune-test", study)
    try:
        with running_tune("run", *arguments, cwd=tmp_path) as driver:
            wait_until(lambda: seen_by(study, 0))
            with (study / "journal.log").open("a") as journal:  # leave no room in its last page
                record = {"op_code": 2, "worker_id": "", "study_id": 0, "user_attr": {}}
                line = json.dumps(record | {"user_attr": {"filler": ""}})
                journal.write(line + " " * (-(journal.tell() + len(line) + 1) % 4096) + "\n")
            subprocess.run(["dd", "if=/dev/zero", f"of={study}/filler"], capture_output=True)
            hold.unlink()
            assert driver.wait(60) == 2
        assert "No space left on device" in driver.log.read_text()
        assert status_of(study)["trials"][0]["outcome"] == "ok"
        (study / "filler").unlink()
        trials = json.loads(tune("resume", study, "--json").stdout)["trials"]
        assert [t["layout"]["mbs"] for t in trials if t["outcome"] == "ok"] == [1, 2, 3, 1]
    finally:
        output_of("umount", study)
