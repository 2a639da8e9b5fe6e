"""The program, end to end: a private Ray and real ranks."""

import csv
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.program import (
    TUNE,
    ProcessWatch,
    listening,
    shellcheck,
    status_of,
    trainer_lines,
    tune,
    wait_until,
)

RUN = ("run", "gpt-tiny.yaml", "--gpus", 4, "--device", "cpu", "--trials", 3)
BRIEF_FINAL = (
    "final: {finalists: 1, rounds: 1, extra_rounds: 0}\n"  # each of its trials starts cold
)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    home = tmp_path_factory.mktemp("a user's folder")
    for shadow in ("tuner.py", "trials.py"):
        (home / shadow).write_text("raise SystemExit('the wrong module')")
    (home / "gpt-tiny.yaml").write_text(f"extends: gpt-tiny\n{BRIEF_FINAL}")
    watch = ProcessWatch()
    done = tune(*RUN, cwd=home)
    assert not watch.alive()
    return home, home / "runs/gpt-tiny-4gpu", done


def test_it_ends_with_a_ranking_the_best_and_the_script(first_run):
    _, study, done = first_run
    found = status_of(study)
    assert {trial["state"] for trial in found["trials"]} == {"complete"}
    searched, confirmed = found["trials"][:3], found["trials"][3:]
    assert {(trial["phase"], trial["source"]) for trial in confirmed} == {("confirm", "measured")}
    assert found["best"] in confirmed
    fastest = max(searched, key=lambda trial: trial["tokens_per_s"])
    assert fastest["layout"] in [trial["layout"] for trial in confirmed]
    interval = found["final"]["finalists"][0]["tokens_per_s"]
    assert interval["low"] < interval["value"] < interval["high"]
    assert found["best"]["mem_alloc_mib"] > 0
    assert (found["loss_check"]["checked"], found["loss_check"]["failed"]) == (True, [])
    assert "Loss:" in (study / "launch.sh").read_text()
    assert "[3/3] trial 2" in done.stderr
    assert f"(trial {found['best']['number']})" in done.stdout
    assert done.stdout.endswith("Launch script: runs/gpt-tiny-4gpu/launch.sh\n")


def test_the_exported_script_trains_with_the_best_layout(first_run):
    home, study, _ = first_run
    tune("export", study, "-o", home / "launch.sh")
    assert (home / "launch.sh").read_text() == (study / "launch.sh").read_text()
    shellcheck(home / "launch.sh")
    command = ["bash", "launch.sh", "--steps", "3"]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True, check=True)
    start, *steps, _ = trainer_lines(done.stdout)
    best = status_of(study)["best"]
    assert (
        start["layout"].items()
        <= ({"compile": False, "recompute_block": 0} | best["layout"]).items()
    )
    # The study's own launch took its first step with dropout off, and the trial's script does not.
    log, losses = Path(best["log"]), [step["loss"] for step in steps]
    command = ["bash", log.with_name("trial.sh"), "--steps", "3"]
    again = subprocess.run(command, cwd=home, capture_output=True, text=True, check=True)
    for text, within in ((again.stdout, 1e-6), (log.read_text(), 5e-3)):
        assert losses == pytest.approx([x["loss"] for x in trainer_lines(text)[1:4]], rel=within)


def test_the_same_command_again_runs_nothing(first_run):
    home, study, _ = first_run
    done = tune(*RUN, "--json", cwd=home)
    assert "Ray" not in done.stderr
    assert json.loads(done.stdout)["best"]["steps_s"] == status_of(study)["best"]["steps_s"]


def test_a_changed_batch_is_refused_and_nothing_is_lost(first_run):
    home, study, _ = first_run
    before = status_of(study)
    assert "gbs: was 16, now 32" in tune(*RUN, "--gbs", 32, cwd=home, status=2).stderr
    assert status_of(study) == before


def test_status_as_csv(first_run):
    _, study, _ = first_run
    rows = list(csv.DictReader(tune("status", study, "--csv").stdout.splitlines()))
    steps_s = [trial["step_s"] for trial in status_of(study)["trials"]]
    assert [(row["status"], float(row["step_s"])) for row in rows] == [("ok", s) for s in steps_s]


def test_the_model_gives_the_peaks_of_the_studys_own_table(first_run, tmp_path):
    (tmp_path / "t.csv").write_text(tune("status", first_run[1], "--csv").stdout)
    lines = tune("predict", tmp_path / "t.csv", "--json").stdout.splitlines()
    peaks = [trial["mem_alloc_mib"] for trial in status_of(first_run[1])["trials"]]
    assert [json.loads(line)["mem_alloc_mib"] for line in lines] == pytest.approx(peaks, rel=0.1)


@pytest.mark.parametrize("command", ["--help", "status", "export"])
def test_reading_commands_load_neither_torch_nor_ray(first_run, command):
    imports = tune(command, first_run[1], env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "ray", "deepspeed"}


HEAVY = """
extends: gpt-tiny
model: {layers: 4, hidden: 256, seq: 256, dropout: 0}
knobs: {dp: 1, mp: 1, mbs: [8], recompute: [none, full]}
gbs: 8
trial: {steps: 1, max_steps: 1}
final: {rounds: 1, extra_rounds: 0}
"""


@pytest.mark.slow
def test_a_real_allocation_failure_is_pruned_and_the_search_goes_on(tmp_path):
    (tmp_path / "heavy.yaml").write_text(HEAVY)
    arguments = ("--gpus", 1, "--device", "cpu", "--sampler", "grid", "--json")
    done = tune("run", "heavy.yaml", *arguments, "--memory", "150MiB", cwd=tmp_path)
    too_big, fits, *_ = json.loads(done.stdout)["trials"]
    assert (too_big["state"], too_big["outcome"]) == ("pruned", "oom_device")
    assert "can't allocate memory" in too_big["cause"]
    assert (fits["state"], fits["layout"]["recompute"]) == ("complete", "full")
    assert fits["mem_alloc_mib"] < 150


@pytest.mark.slow
def test_when_nothing_fits_it_says_what_would_help(tmp_path):
    (tmp_path / "heavy.yaml").write_text(
        HEAVY.replace("dp: 1", "dp: 2, zero: 0").replace("8]", "4]")
    )
    arguments = ("--gpus", 2, "--device", "cpu", "--memory", "20MiB")
    done = tune("run", "heavy.yaml", *arguments, cwd=tmp_path, status=1)
    assert "nothing fits. What would help" in done.stderr
    assert "mbs: 1" in done.stderr
    assert "raise --memory" in done.stderr
    assert not (tmp_path / "runs/heavy-2gpu/launch.sh").exists()


@pytest.mark.slow
def test_kill_9_and_ctrl_c_leave_no_process_and_lose_no_trial(tmp_path):
    (tmp_path / "slow.yaml").write_text(f"extends: gpt-tiny\ntrial: {{steps: 10}}\n{BRIEF_FINAL}")
    study, watch = tmp_path / "study", ProcessWatch()

    def stop_during(trial, how, *arguments):
        command = [*TUNE, *map(str, arguments)]
        driver = subprocess.Popen(command, cwd=tmp_path, start_new_session=True)
        log = study / f"trials/{trial:04}/rank0.log"
        try:
            wait_until(lambda: log.exists() and '"step": 1' in log.read_text())
            assert len(watch.alive()) > 8
            assert listening(watch.alive()) == {"127.0.0.1"}
        finally:
            os.killpg(driver.pid, how)  # as a terminal does
        exit_status = driver.wait(timeout=60)
        wait_until(lambda: not watch.alive(), timeout_s=10)
        return exit_status, status_of(study)["trials"]

    run = ("run", "slow.yaml", "--gpus", 2, "--device", "cpu", "--trials", 3, "--study", study)
    _, after_kill = stop_during(1, signal.SIGKILL, *run)
    exit_status, after_ctrl_c = stop_during(3, signal.SIGINT, "resume", study)
    assert exit_status == 130
    trials = json.loads(tune("resume", study, "--json").stdout)["trials"]
    assert [t["outcome"] for t in trials] == ["ok", "interrupted"] * 2 + ["ok"] * 2
    assert (trials[:2], trials[:4]) == (after_kill, after_ctrl_c)
    assert [trials[n]["layout"] for n in (1, 3)] == [trials[n]["layout"] for n in (2, 4)]


def test_with_no_gpu_it_says_what_it_found_and_what_to_do(tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    done = tune("run", "gpt13b", "--gpus", 32, cwd=tmp_path, env=env, status=2)
    assert "this machine has no GPUs" in done.stderr
    assert "--device cpu" in done.stderr
    assert not list(tmp_path.iterdir())
