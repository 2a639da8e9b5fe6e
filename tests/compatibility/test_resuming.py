"""Earlier releases' studies go on with real trials on CPU, and export.

`--address local` keeps each from the cluster that it names.
"""

import json
import re
import tarfile
from pathlib import Path

import pytest

import tuner
from tests.support.program import shellcheck, tune

GPU_STUDIES = Path(__file__).parents[3] / "shared/gpu/studies.tar.gz"
# It stands in for each stored command, and logs its steps as that one is read.
TRAINER = """import sys, time
MEGATRON = " iteration STEP/ 200 | elapsed time per iteration (ms): 20.0 | lm loss: 7 |"
lines = {
    "t.py": '[tune] {"step_s": 0.02}',
    "train.py": "took 20.0 ms",
    "pretrain_gpt.py": MEGATRON,
}
for step in range(1, 200):
    time.sleep(0.02)
    print(lines[sys.argv[0]].replace("STEP", str(step)))
"""


def resume(folder, *options, status=0):
    env = {"CUDA_VISIBLE_DEVICES": "", "HF_TOKEN": ""}
    return tune("resume", folder, "--address", "local", *options, env=env, status=status)


def assert_exports(study):
    for launcher in ("torchrun", "deepspeed", "slurm", "pbs", "sge"):
        assert f", trial {study.best.number}\n" in study.export("exported.sh", launcher=launcher)
        shellcheck("exported.sh")
    assert study.export(launcher="flags").split()
    assert json.loads(study.export(launcher="json"))["layout"] == study.best.layout


def make_room_here(name):
    """Gives the copy an untried layout, and moves its command and its ranks to this machine."""
    path = Path(name, "study.json")
    job = (stored := json.loads(path.read_text()))["job"]
    spec = job["spec"]
    if spec["layouts"]:
        spec["layouts"].append(spec["layouts"][0] | {"mbs": 1})
    elif spec["knobs"]["mbs"] == [1, 2, 4]:
        spec["knobs"]["mbs"].append(8)
    if spec["trainer"]:
        spec["trainer"]["directory"] = str(Path.cwd())
        Path(spec["trainer"]["command"][1]).write_text(TRAINER)
    if job["device"] == "cuda":
        job |= {"device": "cpu", "address": None}
        job["hardware"] |= {"name": "cpu", "gpus_per_node": job["gpus"]}
        spec["precision"] = "bf16" if spec["precision"] == "auto" else spec["precision"]
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize(
    ("name", "trials"),
    [
        ("race", 4),
        pytest.param("tie", 4, marks=pytest.mark.slow),
        pytest.param("two-finalists", 4, marks=pytest.mark.slow),
        pytest.param("builtin", 14, marks=pytest.mark.slow),
        pytest.param("template", 4, marks=pytest.mark.slow),
        pytest.param("megatron", 7, marks=pytest.mark.slow),
    ],
)
def test_a_released_study_takes_one_more_real_trial_and_exports(name, trials):
    before = tuner.load(name)
    assert_exports(before)
    make_room_here(name)
    resume(name, "--trials", trials, "--keep-going")
    after = tuner.load(name)
    old = {trial.number: (trial.layout, trial.outcome) for trial in before.trials}
    assert {t.number: (t.layout, t.outcome) for t in after.trials if t.number in old} == old
    (new,) = (t for t in after.trials if t.number not in old and t.phase == "search")
    assert new.outcome == "ok", new.cause
    assert_exports(after)


@pytest.fixture
def gpu_studies():
    if not GPU_STUDIES.exists():
        pytest.skip(f"needs the studies that ran on a GPU, in {GPU_STUDIES}")
    with tarfile.open(GPU_STUDIES) as archive:
        archive.extractall(filter="data")
    return Path("studies")


@pytest.mark.parametrize("name", ["megatron", "torchtitan", "sft"])
def test_a_gpus_study_opens_with_the_winner_that_its_script_names(gpu_studies, name):
    script = (gpu_studies / name / "launch.sh").read_text()
    study = tuner.load(gpu_studies / name)
    assert study.best.number == int(re.search(r"# Study: .*, trial (\d+)", script)[1])
    assert re.search("# Layout: .*\n", script)[0] in study.export()
    assert_exports(study)


def test_a_gpus_interrupted_study_exports_its_best_so_far(gpu_studies):
    study = tuner.load(gpu_studies / "gpt1.3b")
    assert [trial.outcome for trial in study.trials] == ["ok"] * 5 + ["interrupted"]
    assert study.best.layout["mbs"] in (8, 16)  # within 1% of each other, and it named no winner
    assert "NOT CONFIRMED" in study.export()
    assert_exports(study)


@pytest.mark.parametrize(("name", "best"), [("megatron", 3), ("torchtitan", 2)])
def test_a_gpus_finished_study_resumes_with_no_gpu(gpu_studies, name, best):
    assert json.loads(resume(gpu_studies / name, "--json").stdout)["best"]["number"] == best


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt1.3b", "sft"])
def test_a_gpus_study_with_more_to_run_says_that_it_needs_one(gpu_studies, name):
    before = tuner.load(gpu_studies / name)
    assert "this machine has no GPUs" in resume(gpu_studies / name, status=2).stderr
    after = tuner.load(gpu_studies / name)
    assert (after.best, after.trials) == (before.best, before.trials)
