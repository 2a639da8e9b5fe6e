"""The Python API, beside the command line."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import typer

import tuner
from tests.support.program import ProcessWatch, status_of, tune, wait_until
from tests.support.ranks import ROOT
from tuner.api.options import PlanOptions, ResumeOptions, RunOptions
from tuner.cli.app import app

STEPS = """import json, sys, time
time.sleep(float(sys.argv[2]))
for _ in range(30): print("[tune]", json.dumps({"step_s": 1 / int(sys.argv[1])}))
"""


@pytest.fixture
def job(tmp_path, monkeypatch, ray_cluster):
    monkeypatch.chdir(tmp_path)
    for name, value in ray_cluster.env.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "t.py").write_text(STEPS)
    return {"gpus": 1, "gbs": 2, "device": "cpu", "study": "s", "address": ray_cluster.address}


@pytest.mark.parametrize(
    ("name", "options"), [("run", RunOptions), ("resume", ResumeOptions), ("plan", PlanOptions)]
)
def test_every_option_of_the_command_line_is_a_keyword(name, options):
    flags = {param.name for param in typer.main.get_command(app).commands[name].params}
    flags -= {"as_json", "dry_run", "top", *["study"] * (name == "resume")}
    assert flags == options.declared().keys() - {"command"}


def test_importing_it_loads_no_library():
    program = "import sys, tuner; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "pydantic", "optuna", "ray", "typer"} & {*loaded}
    assert all(hasattr(tuner, name) for name in tuner.__all__)


def test_help_loads_no_slow_library():
    imports = tune("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in imports}
    assert loaded & {"typer", "rich", "numpy", "pydantic", "optuna"} == {"typer"}


def test_a_keyword_is_read_as_the_command_lines_text(tmp_path):
    options = RunOptions(gpus="2", device="CPU", time=90, only=["mbs", "zero"], warm_start=tmp_path)
    assert (options.gpus, options.device, options.time) == (2, "cpu", 90)
    assert (options.only, options.warm_start, options.trials) == ("mbs,zero", (tmp_path,), None)
    assert RunOptions(gpus=1, command="t.py 'a b'").command == ("t.py", "a b")
    assert RunOptions(gpus=1, command=[tmp_path, 3]).command == (str(tmp_path), "3")


def test_a_study_runs_off_the_main_thread_in_silence_and_is_the_command_lines(job, capfd):
    before, command = dict(os.environ), ["A_TOKEN=very-secret", "t.py", "{mbs}", 0]
    with ThreadPoolExecutor() as threads:
        first = threads.submit(tuner.run, command=command, trials=1, **job).result()
    assert (len(first.trials), capfd.readouterr(), dict(os.environ)) == (1, ("", ""), before)
    said = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("A_TOKEN", "very-secret")
        study = first.resume(trials=2, progress=said.append)
    assert (study.best.layout["mbs"], study.best.step_s) == (2, 0.5)
    assert any(line.startswith("trial 1: dp1") for line in said)
    assert tuner.load("s").as_dict() == status_of("s")
    assert study.export("run.sh") == tune("export", study.folder).stdout
    assert study.export(launcher="flags") == "2 0\n"
    assert "mbs2" in study.report().read_text()


def test_a_search_with_no_winner_raises_with_its_trials(job):
    with pytest.raises(tuner.NoWinnerError, match="no layout ran") as raised:
        tuner.run(command=f"{sys.executable} gone.py {{mbs}}", **job)
    assert [trial.outcome for trial in raised.value.study.trials] == ["user_error"]


def test_an_interrupt_ends_the_trial_and_saves_the_study(job):
    def progress(line):
        if line.startswith("trial 0"):
            raise KeyboardInterrupt

    watch = ProcessWatch()
    with pytest.raises(KeyboardInterrupt):
        tuner.run(command="t.py {mbs} 99", progress=progress, **job)
    wait_until(lambda: not watch.alive(), 20)
    assert [trial.outcome for trial in tuner.load("s").trials] == ["interrupted"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"gpu_hour": 1}, "Did you mean gpu_hours"),
        ({"gpus": 0}, "gpus: input should be greater"),
        ({"device": "tpu"}, "device: input should be 'cuda' or 'cpu'"),
        ({"command": "python 'a"}, "command: "),
        ({"command": ["t.py", None]}, "command: None is no text"),
        ({"gpu_hours": float("nan")}, "--gpu-hours: input should be"),
        ({"gpus": None}, "--gpus: "),
        ({"time": "soon"}, "--time: 'soon' is not a duration"),
    ],
)
def test_bad_input_is_a_typed_error(options, said, tmp_path):
    with pytest.raises(tuner.InputError, match=said):
        tuner.run("gpt-tiny", **{"gpus": 1, "study": tmp_path / "s"} | options)
    with pytest.raises(tuner.InputError, match="is not a study"):
        tuner.load(tmp_path / "s")


@pytest.mark.parametrize(("gpus", "flag"), [(8, "8"), ([1, 8], "1,8")])
def test_a_plan_is_the_command_lines(gpus, flag, capfd):
    plan = tuner.plan("gpt13b", gpus=gpus, hardware="h100-80g")
    assert capfd.readouterr() == ("", "")
    printed = tune("plan", "gpt13b", "--gpus", flag, "--hardware", "h100-80g", "--json").stdout
    assert plan.as_dict() == json.loads(printed)
    assert plan.best == next(each for each in plan.layouts if each.fits)
    assert plan.best.gpus == 8


@pytest.mark.slow
def test_the_manuals_example(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    done = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr, len(done.stdout.splitlines())) == (0, b"", 2)
    assert "#SBATCH" in (tmp_path / "train.sh").read_text()
