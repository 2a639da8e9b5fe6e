"""What a rank keeps of the user's launcher. tests/system compares it with the real ones."""

import os
import shlex
import sys

import pytest

from tests.support.jobs import make_job
from tuner.adapters.registry import recognised, trainer_of
from tuner.adapters.specs import cautions, load_spec
from tuner.command.line import parse_command
from tuner.command.shell import speed_variables, without_job_step
from tuner.errors import InputError
from tuner.export.spec_file import to_yaml
from tuner.knobs.layout import Layout
from tuner.study.session import check_request


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def spec_of(launcher, script="t.py {mbs}"):
    return load_spec(None, shlex.split(f"{launcher} {script}"), 4, 8)


def launch_of(launcher, **hardware):
    job = make_job(spec_of(launcher), device="cuda")
    job = job.model_copy(update={"hardware": job.hardware.model_copy(update=hardware)})
    return trainer_of(job.spec).launch(job, Layout(dp=4, gbs=8), "search")


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        ("deepspeed", ["t.py", "--local_rank=3", "1"]),
        ("deepspeed --no_local_rank", ["t.py", "1"]),
        ("python -m torch.distributed.launch", ["t.py", "--local-rank=3", "1"]),
        ("python -m torch.distributed.launch --use_env", ["t.py", "1"]),
        ("torchrun", ["t.py", "1"]),
        ("torchrun --no-python python", ["t.py", "1"]),
    ],
)
def test_a_rank_gets_its_launchers_argument(launcher, words):
    assert list(launch_of(launcher).words("3"))[1:] == words


@pytest.mark.parametrize(
    ("launcher", "threads"),
    [
        ("torchrun", "1"),
        ("deepspeed", None),
        ("deepspeed --bind_cores_to_rank", "16"),
        ("srun -c12 python", "12"),
        ("srun python", "16"),
        ("accelerate launch --num_cpu_threads_per_process 5", "5"),
        ("OMP_NUM_THREADS=7 torchrun", "7"),
    ],
)
def test_a_rank_gets_its_launchers_threads(launcher, threads):
    assert launch_of(launcher, cores=64).chosen_env.get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("launcher", "gpus"),
    [
        ("CUDA_VISIBLE_DEVICES=7,6,5,4 torchrun", "7654"),
        ("deepspeed --include localhost:4,5,6,7", "4567"),
        ("deepspeed -i a:2,3@b:2,3", "23"),
        ("accelerate launch --gpu_ids 1,3,5,7", "1357"),
        ("accelerate launch --gpu_ids all", ""),
        ("srun --export=ALL,CUDA_VISIBLE_DEVICES=2 python", "2"),
    ],
)
def test_the_choice_of_gpus_is_kept_also_through_init(launcher, gpus, tmp_path):
    spec = spec_of(launcher)
    assert spec.gpu_ids == tuple(gpus)
    (tmp_path / "s.yaml").write_text(to_yaml(spec, 4))
    assert load_spec("s.yaml", [], 4).trainer.launcher == spec.trainer.launcher


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        ("deepspeed --include a:0,1@b:2,3", "same GPUs on every node"),
        ("deepspeed --exclude a:1", "same GPUs on every node"),
        ("CUDA_VISIBLE_DEVICES=0-3 torchrun", "'0-3' is no GPU"),
    ],
)
def test_a_choice_that_cannot_be_kept_is_refused(launcher, message):
    with pytest.raises(InputError, match=message):
        check_request(make_job(spec_of(launcher), device="cuda"))


def test_an_option_that_is_not_carried_over_is_named():
    assert "--cpu-bind" in " ".join(cautions(spec_of("srun --cpu-bind=cores python"), 4))


@pytest.mark.parametrize("launcher", ["srun --gpus-per-task=1 python", "srun python"])
def test_a_task_that_was_bound_to_a_gpu_sees_only_that_one(launcher):
    is_bound = "CUDA_VISIBLE_DEVICES" in launch_of(launcher).rank_env
    assert is_bound == ("per-task" in launcher)


@pytest.mark.parametrize("text", ["A=1\nB='x y'\n", '\ufeffA=1\r\n\r\n# why\r\nB="x y"'])
def test_deepspeeds_variable_file_is_read_where_deepspeed_would(text, tmp_path):
    (tmp_path / ".deepspeed_env").write_bytes(text.encode())
    assert spec_of("deepspeed --hostfile hosts").env == {"A": "1", "B": "x y"}
    assert spec_of("deepspeed --num_gpus 4").env == {}


def test_nothing_of_our_job_step_reaches_a_rank():
    kept = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "2", "OMPI_MCA_btl": "tcp", "HOME": "/h"}
    step = {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_STEP_ID": "0", "SRUN_DEBUG": "3"}
    assert without_job_step(kept | step) == kept
    assert "OMPI_MCA_btl" not in without_job_step(kept | {"OMPI_COMM_WORLD_RANK": "1"})


def test_the_shells_variables_that_change_speed_are_recorded():
    shell = {"NCCL_IB_HCA": "mlx5", "NCCL_VERSION": "2", "FI_SECRET_KEY": "abcdefghi", "A": "1"}
    assert speed_variables(shell) == {"NCCL_IB_HCA": "mlx5"}


@pytest.fixture
def venv(tmp_path, monkeypatch):
    """Another environment's bin folder, first on PATH."""
    folder = tmp_path / "venv/bin"
    folder.mkdir(parents=True)
    (folder / "python").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    "start", ["#!{}/python", "#!/usr/bin/env python", "#!/bin/sh\n'''exec' {}/python"]
)
def test_a_packages_command_runs_in_its_own_python(start, venv, tmp_path):
    path = written(venv / "fit", f"{start.format(venv)}\nimport fit\n")
    line = parse_command(["fit", "a.yaml", "--nproc-per-node", "8"], (), tmp_path)
    assert line.command == (f"{venv}/python", path, "a.yaml", "--nproc-per-node", "8")
    assert (line.ranks, recognised(line).kind) == (8, "script")


def test_a_shell_script_on_the_path_is_no_packages_command(venv, tmp_path):
    path = written(venv / "fit", "#!/bin/sh\nexec /usr/bin/python t.py\n")
    assert parse_command(["fit"], (), tmp_path).command == (path,)


REGISTRY = """
from types import SimpleNamespace as Entry
def get_all_recipes():
    return [Entry(name="full", file_path="f.py", configs=[Entry(name="a/b", file_path="b.yaml")])]
"""


@pytest.mark.parametrize(
    ("words", "rank", "ranks"),
    [
        ("--nproc_per_node 4 full --config a/b x=1", "{0}/f.py --config {0}/configs/b.yaml x=1", 4),
        ("full --config my.yaml", "{0}/f.py --config my.yaml", None),
        ("--nproc_per_node=2 my/own.py --config my.yaml", "-m my.own --config my.yaml", 2),
    ],
)
def test_torchtunes_command_is_its_recipe(words, rank, ranks, venv, tmp_path, monkeypatch):
    written(venv / "tune", "")
    written(tmp_path / "site/torchtune/__init__.py", "raise SystemExit('it is slow to import')")
    written(tmp_path / "site/torchtune/_recipe_registry.py", REGISTRY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    line = parse_command(["tune", "run", *words.split()], (), tmp_path)
    assert line.command == (f"{venv}/python", *rank.format(tmp_path / "site/recipes").split())
    assert line.ranks == ranks


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tune run full", "needs RECIPE --config"),
        ("tune run full --config a/b", "has no torchtune"),
        ("ray job submit -- python t.py", "Ray driver"),
        ("python -m installed.main", "installed.main is a Ray driver"),
        ("PYTHONPATH=src python -m listed", "listed is a Ray driver"),
    ],
)
def test_a_command_that_gives_no_ranks_is_refused(command, message, venv, tmp_path):
    for path in ("venv/lib/python3.11/site-packages/installed/main.py", "src/listed/__main__.py"):
        written(tmp_path / path, "import ray\nray.init()")
    with pytest.raises(InputError, match=message):
        recognised(parse_command(command.split(), (), tmp_path))
