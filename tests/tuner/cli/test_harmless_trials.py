"""Whole studies, each on a Ray of its own, beside files, secrets and budgets of the user's."""

import json
import sys
import tempfile
import time

import pytest

from tests.support.program import ProcessWatch, status_of, tune, wait_until

STEPS = "for _ in range(60): print('[tune] {\"step_s\": 0.1}')\n"
RUN = ("run", "s.yaml", "--gpus", 1, "--device", "cpu", "--study", "s")


def write_spec(folder, script, arguments="", before="", trainer=None, **more):
    (folder / "t.py").write_text(script + STEPS)
    section = {"command": f"{before} {sys.executable} t.py {{mbs}} {arguments}", **(trainer or {})}
    spec = {"gbs": 1, "final": {"rounds": 1, "extra_rounds": 0}, "trainer": section, **more}
    (folder / "s.yaml").write_text(json.dumps(spec))


@pytest.mark.slow
def test_a_trial_that_changes_a_checkpoint_stops_the_study(tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "c/step").write_text("5000")
    script = "import sys\nopen(sys.argv[-1] + '/step', 'w').write('4')\n"
    write_spec(tmp_path, script, "--save-dir c", gbs=4)
    warning = "--save-dir looks like a checkpoint"
    assert warning in tune(*RUN, "--dry-run", cwd=tmp_path).stderr
    said = tune(*RUN, cwd=tmp_path, status=1).stderr
    assert said.index(warning) < said.index("trial 0")
    assert f"{tmp_path}/c/step was changed while trial 0 ran" in said
    assert len(status_of(tmp_path / "s")["trials"]) == 1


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
def test_a_budget_holds_while_ray_starts_and_a_probe_hangs(tmp_path, budget):
    (tmp_path / "stall").write_text("sleep 600")
    write_spec(tmp_path, "", before="sh stall")
    watch, began = ProcessWatch(), time.monotonic()
    said = tune(*RUN, *budget, cwd=tmp_path, status=1).stderr
    assert "time ran out while Ray started and the devices were checked: the budget of" in said
    assert time.monotonic() - began < 60
    wait_until(lambda: not watch.alive(), timeout_s=10)
