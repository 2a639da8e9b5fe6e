"""The ways to install, each in an environment of its own, run from another directory."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution, distributions
from importlib.util import find_spec

import pytest
from packaging.requirements import Requirement

from docs.examples.fine_tuning.prepare import write_model_and_data
from tests.support.fine_tuning import own_environment
from tests.support.ranks import ROOT

pytestmark = pytest.mark.system
RUN = ["--device", "cpu", "--trials", "1", "--json"]
BRIEF = "final: {finalists: 1, rounds: 1, extra_rounds: 0}"
TRAINERS = ROOT / "tests/support/trainers"
TRAINERS_FLAGS = "--model_name_or_path model --output_dir out --per_device_train_batch_size 2"


def call(*command, cwd=None, env=None, status=0):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def install(python, requirement):
    call(python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", requirement)


def lend_dependencies(venv, *extras):
    """Links in this environment's copies of what the project declares, which spares minutes.

    pip then finds them installed. A package that is imported but not declared stays missing.
    """
    (site,) = venv.parent.glob("lib/*/site-packages")
    wanted, seen = [Requirement(f"parallelism-tuner[{','.join(extras)}]")], set()
    for package in wanted:
        found = distribution(package.name)
        for needed in map(Requirement, found.requires or ()):
            environments = ({"extra": extra} for extra in ("", *package.extras))
            applies = not needed.marker or any(map(needed.marker.evaluate, environments))
            if applies and str(needed) not in seen:
                seen.add(str(needed))
                wanted.append(needed)
        tops = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
        is_there = package is wanted[0] or any(distributions(name=found.name, path=[str(site)]))
        for top in () if is_there else tops:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))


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


def test_doctor_works_without_the_train_extra(clone, venv, ray_cluster, tmp_path):
    """First, while the environment has no torch."""
    lend_dependencies(venv)
    install(venv / "python", clone)
    doctor, env = (venv / "ptune", "doctor", "--device", "cpu"), os.environ | ray_cluster.env
    said = call(*doctor, "--address", ray_cluster.address, cwd=tmp_path, env=env)
    assert "without torch and deepspeed, only a trainer of your own" in said
    assert "4 nodes all have 1 x cpu, but no torch" in said
    assert "--deep needs torch and deepspeed" in call(*doctor, "--deep", cwd=tmp_path, status=1)


@pytest.fixture(scope="module")
def program(clone, venv, tmp_path_factory):
    """The command of an installation from a wheel."""
    wheels = tmp_path_factory.mktemp("wheels")
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", wheels, cwd=clone)
    url = next(wheels.glob("*.whl")).as_uri()
    call(venv / "python", "-m", "pip", "uninstall", "--yes", "parallelism-tuner")
    lend_dependencies(venv, "train")
    install(venv / "python", f"parallelism-tuner[train] @ {url}")
    return venv / "tune"


def test_an_install_runs_the_main_job(program, venv, tmp_path):
    (tmp_path / "gpt-tiny.yaml").write_text(f"extends: gpt-tiny\n{BRIEF}")
    study = json.loads(call(program, "run", "gpt-tiny.yaml", "--gpus", "2", *RUN, cwd=tmp_path))
    assert {trial["state"] for trial in study["trials"]} == {"complete"}
    assert study["trials"][-1]["phase"] == "confirm"
    assert str(venv / "python") in (tmp_path / "runs/gpt-tiny-2gpu/launch.sh").read_text()


@pytest.mark.skipif(not find_spec("transformers"), reason="needs the `system` extra")
def test_an_install_probes_a_trainer_in_another_environment(program, tmp_path):
    write_model_and_data(tmp_path)
    (tmp_path / "job.yaml").write_text(f"trial: {{max_steps: 3}}\n{BRIEF}")
    python, script = own_environment(tmp_path / "theirs") / "python", TRAINERS / "hf_causal.py"
    command = (python, script, *TRAINERS_FLAGS.split())
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    own = ("run", "job.yaml", "--gpus", "1", *RUN)
    best = json.loads(call(program, *own, "--", *command, cwd=tmp_path, env=env))["best"]
    assert best["real_tokens_per_s"] > 0, "only the probe counts them"


@pytest.mark.parametrize("version", ["2.6.0a0+ecf3bae40a.nv25.01", "2.11.0+cu130", "2.5.1"])
def test_pip_leaves_the_torch_that_is_there_alone(version, clone, tmp_path):
    """pip knows an installed package by its metadata, which here has a container's version."""
    (about := tmp_path / f"torch-{version}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
    (tmp_path / "pins").write_text(f"torch=={version}\n")  # as NGC's containers have
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=clone)
    wanted = f"{next(tmp_path.glob('*.whl'))}[train]"
    command = (sys.executable, "-m", "pip", "install", "--dry-run", wanted)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    if version == "2.5.1":  # below the floor, so the check can fail
        assert "conflict" in call(*command, "-c", tmp_path / "pins", env=env, status=1)
        return
    said = call(*command, env=env)
    assert re.search(rf"already satisfied: torch\S+ in {tmp_path}", said)
    assert not re.search(r"Would install.* torch-", said)
