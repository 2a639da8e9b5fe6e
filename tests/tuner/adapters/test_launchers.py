"""What a rank keeps of the user's launcher. tests/system compares it with the real ones."""

import shlex

import pytest

from tests.support.jobs import make_job
from tuner.adapters.registry import trainer_of
from tuner.adapters.specs import cautions, load_spec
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
