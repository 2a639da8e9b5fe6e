"""Several trials at once, budgets and bad nodes, on four Ray nodes."""

import json
import signal
import time
from itertools import combinations

import pytest

from tests.support.program import is_alive, running_tune, status_of, tune, wait_until
from tests.support.sleeping import seen_by, write_sleeping_spec


@pytest.fixture
def run(ray_cluster, tmp_path):
    def with_arguments(*arguments, status=0, env=None):
        own = ("--address", ray_cluster.address, "--json")
        env = ray_cluster.env | (env or {})
        done = tune("run", *arguments, *own, cwd=tmp_path, env=env, status=status)
        return done.stdout and json.loads(done.stdout), done.stderr

    return with_arguments


ON_CPU = ("--gpus", 2, "--device", "cpu")  # a whole node


@pytest.mark.slow
def test_trials_run_at_once_on_their_own_nodes_and_the_final_alone(run, tmp_path):
    spec = write_sleeping_spec(tmp_path, 1, final={"finalists": 1, "rounds": 2})
    study, progress = run(*spec, *ON_CPU, "--trials", 7)
    spans = [
        (trial, start := seen_by(tmp_path / "s", trial["number"])["at"], start + 3)
        for trial in study["trials"]
    ]
    together = [(a, b) for (a, _, end), (b, start, _) in combinations(spans, 2) if start < end]
    assert together
    assert all(a["hosts"] != b["hosts"] and b["phase"] == "search" for a, b in together)
    *searched, first, second = study["trials"]
    assert len({trial["layout"]["mbs"] for trial in searched}) == 7
    assert first["hosts"] == second["hosts"]
    assert "\x1b" not in progress
    assert "    trial 6: " in progress


@pytest.mark.slow
def test_a_time_budget_leaves_room_for_the_final_and_counts_earlier_runs(run, tmp_path):
    arguments = (*write_sleeping_spec(tmp_path, 0.5), *ON_CPU, "--parallel", 1, "--trials", 99)
    study, progress = run(*arguments, "--time", "25s")
    assert "Budget: up to 99 trials, 0:00:25 of wall time" in progress
    assert "leaves no room for another trial" in progress
    assert study["final"]["finalists"][0]["layout"]["mbs"] == 1
    assert sum(trial["wall_s"] for trial in study["trials"]) < study["spent"]["wall_s"] < 25
    again, progress = run(*arguments, "--gpu-hours", study["spent"]["gpu_hours"])
    assert (again["trials"], "Ray" in progress) == (study["trials"], False)


@pytest.mark.slow
def test_a_trial_that_overruns_the_budget_is_cut(run, tmp_path):
    spec = write_sleeping_spec(tmp_path, 600)
    study, progress = run(*spec, *ON_CPU, "--gpu-hours", 2 * 25 / 3600, status=1)
    assert [trial["outcome"] for trial in study["trials"]] == ["interrupted"]
    assert "rank-hours is spent" in progress


@pytest.mark.slow
def test_no_trial_starts_that_the_allocation_would_cut(run, tmp_path):
    env = {"TUNE_END_TIME": str(int(time.time() + 10))}
    study, progress = run("gpt175b", "--gpus", 32, "--gbs", 32, env=env, status=1)
    assert (study, "the allocation ends" in progress) == ("", True)


def test_sigterm_saves_the_study_and_a_second_driver_is_refused(run, ray_cluster, tmp_path):
    arguments = (*write_sleeping_spec(tmp_path, fault="port"), *ON_CPU[2:], "--gpus", 1)
    arguments += ("--parallel", 1)
    (tmp_path / "hold").touch()
    address = ("--address", ray_cluster.address)
    with running_tune("run", *arguments, *address, cwd=tmp_path, env=ray_cluster.env) as driver:
        wait_until(lambda: seen_by(tmp_path / "s", 1))
        assert "another tune is running" in run(*arguments, status=2)[1]
        assert status_of(tmp_path / "s")["trials"][1]["state"] == "running"
        driver.send_signal(signal.SIGTERM)
        assert driver.wait(30) == 130
    (tmp_path / "hold").unlink()
    taken, cut, *rest = run(*arguments)[0]["trials"]
    assert (taken["outcome"], "already in use" in taken["cause"]) == ("infra", True)
    assert [trial["outcome"] for trial in (cut, *rest)] == ["interrupted", "ok", "ok", "ok"]
    assert taken["layout"] == cut["layout"] == rest[0]["layout"]


@pytest.mark.slow
def test_a_pause_of_the_driver_is_nobodys_fault(ray_cluster, tmp_path):
    arguments = (*write_sleeping_spec(tmp_path), *ON_CPU, "--parallel", 1, "--trials", 1)
    (tmp_path / "hold").touch()
    address = ("--address", ray_cluster.address)
    with running_tune("run", *arguments, *address, cwd=tmp_path, env=ray_cluster.env) as driver:
        wait_until(lambda: seen_by(tmp_path / "s", 0))
        driver.send_signal(signal.SIGSTOP)
        wait_until(lambda: not is_alive(seen_by(tmp_path / "s", 0)["pid"]))
        (tmp_path / "hold").unlink()
        driver.send_signal(signal.SIGCONT)
        assert driver.wait(120) == 0, driver.log.read_text()
    cut, *rest = status_of(tmp_path / "s")["trials"]
    assert (cut["outcome"], "tune was paused" in cut["cause"]) == ("interrupted", True)
    assert [(each["outcome"], each["layout"]) for each in rest] == [("ok", cut["layout"])] * 2


@pytest.mark.slow
def test_a_layout_that_a_bad_node_failed_is_tried_elsewhere(run, tmp_path):
    spec = write_sleeping_spec(tmp_path, fault="bad-node")
    failed, *rest = run(*spec, *ON_CPU, "--parallel", 1)[0]["trials"]
    assert (failed["outcome"], failed["layout"]) == ("infra", rest[0]["layout"])
    assert all(trial["hosts"] != failed["hosts"] and trial["outcome"] == "ok" for trial in rest)


SMALL = "extends: gpt-tiny\nbudget: {trials: 1}\nfinal: {rounds: 1, extra_rounds: 0}\n"
SMALL += "env: {SLOW_NODES: '%s', FAULTS: '{}'}\n"


@pytest.mark.slow
def test_gpus_in_use_are_never_tried(run, ray_cluster, tmp_path):
    (tmp_path / "s.yaml").write_text(SMALL % "")
    (ray_cluster.busy / "2").touch()
    try:
        progress = run("s.yaml", "--gpus", 16, "--gpus-per-node", 4, status=2)[1]
    finally:
        (ray_cluster.busy / "2").unlink()
    assert "node n2 is not free" in progress
    assert "9,000 MiB in use by process 4242" in progress
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_slow_node_is_named_and_left(run, tmp_path):
    (tmp_path / "s.yaml").write_text(SMALL % "1")
    study, progress = run("s.yaml", "--gpus", 4, "--gpus-per-node", 1, "--study", "all")
    assert "Node n1 computes at 33% of the others' speed" in progress
    assert "n1" in study["best"]["hosts"], "there was no other"
    study, _ = run("s.yaml", "--gpus", 3, "--gpus-per-node", 1, "--gbs", 12)
    assert sorted(study["best"]["hosts"]) == ["n0", "n2", "n3"]


def test_doctor_checks_every_node(ray_cluster, tmp_path):
    arguments = ("doctor", "--address", ray_cluster.address, "--json")
    findings = json.loads(tune(*arguments, cwd=tmp_path, env=ray_cluster.env).stdout)["findings"]
    (cluster,) = (found for found in findings if found["check"] == "cluster")
    assert "on 4 nodes, all with 8 x Stand-in V100 and torch 2.0" in cluster["detail"]
    (sandbox,) = (found for found in findings if found["check"] == "sandbox")
    assert "n0, n1, n2, n3" in sandbox["detail"]
    (memlock,) = (found for found in findings if found["check"] == "memlock")
    assert "4 nodes" in memlock["detail"] or memlock["level"] == "warning"
    assert not list(tmp_path.iterdir())
