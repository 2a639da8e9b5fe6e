"""Each command of the README and the tutorials, run by bash as it is written."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer

from tests.support.program import TUNE, status_of, trainer_lines
from tests.support.ranks import ROOT
from tuner.cli.app import app

PAGES = ("README.md", "docs/first-script.md", "docs/megatron.md", "docs/fine-tuning.md")
MARK = "# needs a cluster"


def commands_of(page):
    blocks = re.findall(r"^ *```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.S | re.M)
    assert {language for language, _ in blocks} <= {"sh", "text"}, "a block would go unrun"
    typed = "".join(text for language, text in blocks if language == "sh")
    return typed.replace("\\\n", "").splitlines()


def follow(page, folder, **env):
    """Runs the page's commands in one shell, in a stand-in for a clone. Returns their stdout."""
    for name in ("docs", "scripts"):
        (folder / name).symlink_to(ROOT / name)
    script = [f'tune() {{ {shlex.join(TUNE)} "$@"; }}']
    script += [line for line in commands_of(page) if MARK not in line]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "TUNE_VENV": sys.prefix} | env
    command = ["bash", "-euxc", "\n".join(script)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_for_a_cluster_have_only_options_that_exist(page):
    known = typer.main.get_command(app).commands
    marked = [shlex.split(line, comments=True) for line in commands_of(page) if MARK in line]
    ours = [words[1:] for words in marked if words[0] == "tune"]
    assert ours
    for name, *words in ours:
        params = [*known[name].params, *known["run"].params * (name == "submit")]
        own = words[: words.index("--")] if "--" in words else words
        assert {w for w in own if w[0] == "-"} <= {flag for p in params for flag in p.opts}


@pytest.mark.slow
def test_the_tutorial_on_a_plain_script(tmp_path):
    said = follow("docs/first-script.md", tmp_path)
    study = status_of(tmp_path / "my-script/study")
    best = study["best"]["layout"]
    assert (best["gbs"], best["mbs"] > 2) == (64, True)
    assert f"--batch-size {best['mbs']} --accumulate {64 // best['mbs']}" in said
    assert "gradient (all of one step's" in study["same_job"]["summary"]
    assert (tmp_path / "my-script/last.pt").exists()


@pytest.mark.slow
def test_the_readme(tmp_path):
    said = follow("README.md", tmp_path, PYTEST_ADDOPTS="tests/test_floors.py")
    (study,) = (tmp_path / "runs").iterdir()
    status = status_of(study)
    assert status["best"]["outcome"] == "ok"
    assert status["best"]["layout"] in [each["layout"] for each in status["final"]["finalists"]]
    assert len([line for line in trainer_lines(said) if "loss" in line and "step" in line]) == 3
    assert (study / "report.html").exists()
    assert " passed in " in said


@pytest.mark.slow
def test_the_megatron_tutorial(tmp_path):
    """With no Megatron to ask, as on a laptop, so tune reads the flags."""
    (tmp_path / "pretrain_gpt.py").write_text("import megatron")
    said = follow("docs/megatron.md", tmp_path)
    assert "gbs: [1024]" in (tmp_path / "13b.yaml").read_text()
    assert "#SBATCH --nodes=4" in said
    assert "--mock-data" in said
    assert "--save ckpt" not in said


@pytest.mark.system
@pytest.mark.skipif(not find_spec("trl"), reason="needs the `system` extra")
def test_the_fine_tuning_tutorial(tmp_path):
    said = follow("docs/fine-tuning.md", tmp_path, HF_HUB_OFFLINE="1", HF_HOME=f"{tmp_path}/hub")
    study = status_of(tmp_path / "my-job/study")
    assert {trial["layout"]["gbs"] for trial in study["trials"]} == {32}
    assert study["loss_check"]["checked"], json.dumps(study["notes"])
    assert f"--per_device_train_batch_size {study['best']['layout']['mbs']}" in said
    assert (tmp_path / "my-job/out/adapter_model.safetensors").exists()
