"""Whole studies, each on a Ray of its own, beside files, secrets and budgets of the user's."""

import json
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.kernels import allowing
from tests.support.program import ProcessWatch, running_tune, status_of, tune, wait_until

STEPS = "for _ in range(60): print('[tune] {\"step_s\": 0.1}')\n"
RUN = ("run", "s.yaml", "--gpus", 1, "--device", "cpu", "--study", "s")


def write_spec(folder, script, arguments="", before="", trainer=None, **more):
    (folder / "t.py").write_text(script + STEPS)
    section = {"command": f"{before} {sys.executable} t.py {{mbs}} {arguments}", **(trainer or {})}
    spec = {"gbs": 1, "final": {"rounds": 1, "extra_rounds": 0}, "trainer": section, **more}
    (folder / "s.yaml").write_text(json.dumps(spec))


SAVES = """import glob, os, sys
for old in glob.glob(sys.argv[-1] + "/step-*"): os.remove(old)
open(sys.argv[-1] + "/step-4", "w")
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["overlay", "landlock"])
def test_trials_that_replace_a_checkpoint_run_and_the_users_stays(tmp_path, kind):
    (tmp_path / "c").mkdir()
    (tmp_path / "c/step-5000").touch()
    write_spec(tmp_path, SAVES, "--save-dir c")
    tune(*RUN, cwd=tmp_path, inside=allowing(kind))
    assert [path.name for path in (tmp_path / "c").iterdir()] == ["step-5000"]
    assert status_of(tmp_path / "s")["best"]["step_s"] == 0.1


@pytest.mark.slow
def test_a_refused_write_is_named_with_its_fix(tmp_path):
    write_spec(tmp_path, "import torch; torch.save(1, 'last.pt')\n")
    done = tune(*RUN, cwd=tmp_path, inside=allowing("landlock"), status=1)
    said = " ".join(done.stderr.split())
    assert "Permission denied: 'last.pt'" in said
    assert "list it in trainer.may_write" in said


@pytest.mark.slow
def test_with_no_sandbox_nothing_runs_until_the_user_says_so(tmp_path):
    write_spec(tmp_path, "open('ran', 'w')\n", trainer={"sandbox": False})
    assert "--no-sandbox" in tune(*RUN, cwd=tmp_path, inside=allowing(None), status=2).stderr
    assert not (tmp_path / "ran").exists()
    said = tune(*RUN, "--no-sandbox", cwd=tmp_path, inside=allowing(None)).stderr
    assert ((tmp_path / "ran").exists(), "The sandbox is off" in said) == (True, True)


@pytest.mark.slow
def test_a_killed_driver_leaves_no_trials_checkpoint_behind(tmp_path):
    script = (
        "import os, time\nopen('saved', 'w')\nprint(os.environ['TUNE_SANDBOX'])\ntime.sleep(99)\n"
    )
    write_spec(tmp_path, script)
    watch, log = ProcessWatch(), tmp_path / "s/trials/0000/rank0.log"
    with running_tune(*RUN, cwd=tmp_path):
        wait_until(lambda: log.exists() and log.read_text())
    wait_until(lambda: not watch.alive(), timeout_s=30)
    assert not Path(log.read_text()).parents[1].exists()
    assert not (tmp_path / "saved").exists()


HANDS_OVER = """import os, sys, time
path, first = sys.argv[-1], os.environ["RANK"] == "0"
if first: os.makedirs(os.path.dirname(path), exist_ok=True); open(path, "w")
while not os.path.exists("signs/built"):
    if first: open("signs/built", "w")
    time.sleep(0.05)
open(path)
time.sleep(2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["cache", "other"])
def test_a_cache_reaches_another_node_and_any_other_file_must_be_listed(
    ray_cluster, tmp_path, folder
):
    trainer, before = {"may_write": ["signs"]}, "HF_DATASETS_CACHE=cache"
    write_spec(tmp_path, HANDS_OVER, f"{folder}/index.npy", before, trainer, gbs=2)
    words = ("run", "s.yaml", "--gpus", 2, "--gpus-per-node", 1, "--device", "cpu", "--study", "s")
    words += ("--address", ray_cluster.address)
    done = tune(*words, cwd=tmp_path, env=ray_cluster.env, status=0 if folder == "cache" else 1)
    advice = f"wrote {tmp_path}/other/index.npy sees it. List its folder in trainer.may_write"
    assert (advice in " ".join(done.stderr.split())) == (folder == "other")
    assert (tmp_path / folder / "index.npy").exists() == (folder == "cache")


SEES = """
import json, os, sys
seen = [*sys.argv[3:], os.environ["A_TOKEN"], json.load(open(sys.argv[2]))["store"]["api_key"]]
open("seen", "w").write(json.dumps(seen))
print(json.dumps(seen))
"""


@pytest.mark.slow
def test_secrets_reach_trials_and_no_file_and_a_resume_asks_for_them(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"store": {"api_key": 'SESAME"json'}}))
    trainer = {"trial_args": "--hf-token SESAME-trial", "deepspeed_config": "ds.json"}
    trainer["may_write"] = ["."]
    arguments, before = "{deepspeed_config} SESAME-listed", "nice env A_TOKEN=SESAME-prefix"
    write_spec(tmp_path, SEES, arguments, before, trainer, secrets=["DB"], gbs=2, knobs={"zero": 0})
    values = {"DB": "SESAME-listed", "TUNE_SECRET_HF_TOKEN": "SESAME-trial"}
    values |= {"A_TOKEN": "SESAME-prefix", "TUNE_SECRET_API_KEY": 'SESAME"json'}
    tune(*RUN, "--trials", 1, cwd=tmp_path, env={"DB": values["DB"]})
    seen = json.loads((tmp_path / "seen").read_text())
    assert [word for word in seen if word != "--hf-token"] == list(values.values())
    refused = tune("resume", "s", "--trials", 2, cwd=tmp_path, status=2).stderr
    assert all(name in refused.splitlines()[-1] for name in values)
    (tmp_path / "seen").unlink()
    tune("resume", "s", "--trials", 2, cwd=tmp_path, env=values)
    assert json.loads((tmp_path / "seen").read_text()) == seen
    tune("report", "s", cwd=tmp_path)
    files = [path for path in (tmp_path / "s").rglob("*") if path.is_file()]
    assert not [path for path in files if b"SESAME" in path.read_bytes()]


@pytest.mark.slow
def test_accents_and_spaces_in_folders_stop_nothing(tmp_path):
    (folder := tmp_path / "mod\xe8le \u65e5").mkdir()
    write_spec(folder, "")
    with tempfile.TemporaryDirectory(prefix="\xe9 ", dir="/tmp") as short:
        tune(*RUN, cwd=folder, env={"TMPDIR": short, "HOME": str(folder)})
    assert status_of(folder / "s")["best"]["step_s"] == 0.1


@pytest.mark.slow
@pytest.mark.parametrize("budget", [("--time", "3s"), ("--time", "20s"), ("--gpu-hours", "0.001")])
def test_a_budget_holds_while_ray_starts_and_a_survey_hangs(tmp_path, budget):
    (tmp_path / "stall").write_text("sleep 600")
    write_spec(tmp_path, "", before="sh stall")
    watch, began = ProcessWatch(), time.monotonic()
    said = tune(*RUN, *budget, cwd=tmp_path, status=1).stderr
    assert "time ran out while Ray started and the devices were checked: the budget of" in said
    assert time.monotonic() - began < 60
    wait_until(lambda: not watch.alive(), timeout_s=10)
