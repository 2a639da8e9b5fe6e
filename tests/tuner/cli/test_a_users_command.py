"""A script that is not ours, on a running cluster."""

import json
import sys

import pytest

from tests.support.program import tune
from tuner.spec.profile import profiles
from tuner.store.folder import StudyFolder

SCRIPT = """
import json, os, sys, time
mbs, gbs = map(int, sys.argv[1:3])
print("token", os.environ["MY_TOKEN"])
time.sleep(0.5)
for _ in range(9):
    print("[tune]", json.dumps({"step_s": 1 + 1 / mbs, "gbs": gbs // (1 + (mbs == 4))}))
"""


@pytest.fixture
def run(ray_cluster, tmp_path):
    (tmp_path / "t.py").write_text(SCRIPT)

    def with_arguments(*arguments, status=0):
        own = (
            "--gpus",
            2,
            "--gbs",
            8,
            "--device",
            "cpu",
            "--address",
            ray_cluster.address,
            "--json",
        )
        command = ("--", "MY_TOKEN=very-secret", sys.executable, *arguments)
        done = tune("run", *own, *command, cwd=tmp_path, env=ray_cluster.env, status=status)
        return json.loads(done.stdout)

    return with_arguments


def test_a_template_is_tuned_and_a_run_with_another_batch_does_not_count(run, tmp_path):
    study = run("t.py", "{mbs}", "{gbs}")
    assert (study["best"]["layout"]["mbs"], study["best"]["step_s"]) == (2, 1.5)
    assert study["best"]["mem_reserved_mib"] > 1, "sampled, as the script prints none"
    (wrong,) = (trial for trial in study["trials"] if trial["layout"]["mbs"] == 4)
    assert wrong["cause"] == "it ran with gbs 4, and 8 was asked for"
    assert "token ***" in (tmp_path / wrong["log"]).read_text()
    stored = [path.read_text() for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    assert "very-secret" not in "".join(stored)
    assert tune("export", "runs/t-2gpu", "--launcher", "flags", cwd=tmp_path).stdout == "2 8\n"
    assert len(tune("status", "runs/t-2gpu", "--csv", cwd=tmp_path).stdout.splitlines()) == 4
    assert "torch" in study["best"]["software"]
    timed = StudyFolder(tmp_path / "runs/t-2gpu").read_job().profile
    assert timed.link_gb_s not in [known.link_gb_s for known in profiles().values()]


def test_a_mistake_in_the_command_stops_the_study_at_once(run):
    (trial,) = run("gone.py", "{mbs}", status=1)["trials"]
    assert trial["outcome"] == "user_error"
    assert "can't open file" in trial["cause"]


def test_a_dry_run_prints_each_command_and_writes_nothing(tmp_path):
    arguments = ("--gpus", 2, "--gbs", 8, "--dry-run", "--", sys.executable, "t.py", "-b={mbs}")
    lines = tune("run", *arguments, cwd=tmp_path).stdout.splitlines()
    assert lines[1].endswith("t.py -b=1")
    assert [line for line in lines if line.startswith("  +")] == ["  + -b=2", "  + -b=4"]
    assert not list(tmp_path.iterdir())


OWN = """
gbs: 1
trainer:
  command: %s t.py {workers} {pin?--pin now}
own_knobs: {workers: [1, 4], pin: [false, true]}
baseline: {own: {workers: 1}}
final: {finalists: 1, rounds: 1, extra_rounds: 0}
"""
LOADER = """
import json, os, sys
wait_s = 1 / int(sys.argv[1]) / len(sys.argv) * float(os.environ.get("DISK", 1))
for _ in range(9):
    print("[tune]", json.dumps({"step_s": 0.25 + wait_s, "data_wait_s": wait_s}))
"""


@pytest.mark.slow
def test_a_specs_own_knobs_are_searched_and_run_again_in_another_environment(ray_cluster, tmp_path):
    (tmp_path / "t.py").write_text(LOADER)
    (tmp_path / "own.yaml").write_text(OWN % sys.executable)
    there = {"cwd": tmp_path, "env": ray_cluster.env | {"RAY_ADDRESS": ray_cluster.address}}
    one = ("--gpus", 1, "--device", "cpu", "--parallel", 1, "--study", "a", "--json")
    study = json.loads(tune("run", "own.yaml", *one, **there).stdout)
    best = study["best"]
    assert (best["layout"]["workers"], best["layout"]["pin"], best["data_wait_s"]) == (
        4,
        True,
        1 / 16,
    )
    assert "waits for data for 20%" in study["notes"][0]
    assert tune("export", "a", "--launcher", "flags", **there).stdout == "4 --pin now\n"
    tune("rerun", "a", "--study", "b", "--top", 2, "--env", "DISK=6", **there)
    compared = json.loads(tune("compare", "b", "a", "--json", **there).stdout)
    assert sorted(each["ratio"] for each in compared["ratios"]) == pytest.approx([0.375, 0.5])
    assert (len(compared["ratios"]), len(compared["only_in"]["a"])) == (2, 2)


NO_SCHEDULES = """
import argparse
parser = argparse.ArgumentParser()
for name in "num-layers hidden-size num-attention-heads seq-length train-iters".split():
    parser.add_argument(f"--{name}")
parser.add_argument("--global-batch-size", required=True)
gbs = parser.parse_known_args()[0].global_batch_size
for n in range(1, 30):
    print(f" iteration {n}/ 99 | elapsed time per iteration (ms): 900.0 | global batch size: {gbs}")
"""


@pytest.mark.slow
def test_a_megatron_that_fails_on_short_steps_is_tuned_with_whole_ones(ray_cluster, tmp_path):
    (tmp_path / "pretrain_gpt.py").write_text(NO_SCHEDULES)
    own = f"--gpus 1 --device cpu --address {ray_cluster.address} --trials 2 --study s"
    own += " --only recompute --no-ask"
    shape = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64"
    batch = "--micro-batch-size 1 --global-batch-size 64 --train-iters 9999"
    command = [sys.executable, "pretrain_gpt.py", *shape.split(), *batch.split()]
    done = tune("run", *own.split(), "--json", "--", *command, cwd=tmp_path, env=ray_cluster.env)
    baseline, refused, *later = json.loads(done.stdout)["trials"]
    others = baseline, *later
    assert "trials now run whole ones" in refused["cause"]
    assert {(trial["source"], trial["step_s"]) for trial in others} == {("measured", 0.9)}
    scripts = [path.read_text() for path in sorted(tmp_path.glob("s/trials/*/trial.sh"))]
    assert ["batch-size-schedule" in script for script in scripts] == [False, True] + [False] * len(
        later
    )
    assert "The study should take about" in done.stderr
