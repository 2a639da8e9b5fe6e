"""The ways to install, each in an environment of its own, run from another directory."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.ranks import ROOT

pytestmark = pytest.mark.system
RUN = ["run", "gpt-tiny.yaml", "--gpus", "4", "--device", "cpu", "--trials", "2", "--json"]


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(python, requirement):
    call(python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", requirement)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("clone")
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "all"]):
        call("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", folder)
    yield folder / "bin"
    shutil.rmtree(folder)


@pytest.mark.parametrize(("source", "program"), [("wheel", "tune"), ("git", "ptune")])
def test_an_install_runs_the_main_job(source, program, clone, venv, tmp_path):
    url = f"git+file://localhost{clone}"  # older pips need the host
    if source == "wheel":
        call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=clone)
        url = next(tmp_path.glob("*.whl")).as_uri()
    call(venv / "python", "-m", "pip", "uninstall", "--yes", "parallelism-tuner")
    install(venv / "python", f"parallelism-tuner[train] @ {url}")
    (tmp_path / "gpt-tiny.yaml").write_text("extends: gpt-tiny\nfinal: {finalists: 1, rounds: 1}")
    study = json.loads(call(venv / program, *RUN, cwd=tmp_path))
    assert [trial["state"] for trial in study["trials"]] == ["complete"] * 3
    assert str(venv / "python") in (tmp_path / "runs/gpt-tiny-4gpu/launch.sh").read_text()
