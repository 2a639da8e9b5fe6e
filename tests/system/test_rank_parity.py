"""A rank under the user's real launcher, in a trial, and under each exported script.

`ALLOWED` is every way in which they may differ.
"""

import json
import os
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from tests.support.hosts import needs
from tests.support.program import TUNE, status_of, tune
from tests.support.slurm import slurm

pytestmark = pytest.mark.system
BIN = Path(sys.executable).parent
RECORDER = """
import json, os, resource, sys
seen = {"arguments": sys.argv[1:], "folder": os.getcwd(), "python": sys.executable}
seen |= {"cores": sorted(os.sched_getaffinity(0)), "niceness": os.nice(0)}
seen |= {"oom_score": open("/proc/self/oom_score_adj").read()}
seen |= {"memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK), **os.environ}
rank = os.environ.get("RANK") or os.environ["SLURM_PROCID"]
with open(f"seen-{rank}.json", "w") as file:
    json.dump(seen, file)
for _ in range(40):
    print('[tune] {"step_s": 1}')
"""
SPEC = "gbs: 2\nfinal: {rounds: 1, extra_rounds: 0}\ntrainer: {may_write: [.]}\n"
EVERYWHERE = {
    "MASTER_ADDR MASTER_PORT": "each run meets at a place of its own",
    "PYTHONUNBUFFERED": "in place of the launchers' `python -u`",
    "CUDA_VISIBLE_DEVICES": "--device cpu hides every GPU",
    "_ SHLVL PWD OLDPWD": "a shell's own bookkeeping",
    "TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR": "a launcher's `import torch` writes the default",
    "LOCAL_SIZE GROUP_RANK GROUP_WORLD_SIZE LOCAL_WORLD_SIZE": "given under every launcher",
}
TORCHRUNS_OWN = "TORCHELASTIC_ERROR_FILE TORCHELASTIC_SIGNALS_TO_HANDLE"
DEEPSPEEDS_OWN = "PYTORCH_NVML_BASED_CUDA_CHECK"
IN_A_JOB = "SLURM_JOB* SLURM_*_ON_NODE SLURM_CPUS_PER_TASK SLURM_MEM_PER_* SLURM_SUBMIT_*"
IN_A_JOB += " SLURM_CLUSTER_NAME SLURM_NODELIST SLURM_NNODES SLURMD_* ENVIRONMENT HOSTNAME TMPDIR"
BY_MPIRUN = "HFI_NO_BACKTRACE IPATH_NO_BACKTRACE ORTE_SCHIZO_DETECTION PBS_NODEFILE PE_HOSTFILE"
ALLOWED = {
    # The user's launcher.
    "torchrun": {
        TORCHRUNS_OWN: "for talking to an agent, which only torchrun has",
        "TORCHELASTIC_USE_AGENT_STORE": "without an agent, rank 0 holds the store",
        "TORCHELASTIC_RUN_ID": "differs from run to run",
    },
    "deepspeed": {DEEPSPEEDS_OWN: "importing deepspeed sets it, in a rank too"},
    "srun": {
        "RANK LOCAL_RANK WORLD_SIZE": "given under every launcher",
        "OMP_NUM_THREADS": "a rank's share of the cores, in place of srun's binding",
        f"{IN_A_JOB} SLURM_STEP* SLURM_SRUN_* SLURM_LAUNCH_* SRUN_DEBUG": "the job and its step",
        "SLURM_GTIDS SLURM_TASK* SLURM_TOPOLOGY_* SLURM_PRIO_* SLURM_UMASK": "the same",
        "SLURM_WORKING_CLUSTER SLURM_MPI_TYPE SLURM_CPU_BIND*": "the same",
    },
    # What stands in its place.
    "trial": {
        "WANDB_MODE SWANLAB_MODE NEPTUNE_MODE COMET_START_ONLINE": "a trial reports nowhere",
        "CLEARML_OFFLINE_MODE HF_HUB_DISABLE_TELEMETRY": "the same",
        "TUNE_SANDBOX": "by it a rank knows that it must be held",
        "TUNE_PROBE": "the file to which the probe reports",
        "PYTHONPATH": "the probe's folder comes first",
    },
    "export torchrun": {f"{TORCHRUNS_OWN} TORCHELASTIC_* ROLE_*": "torchrun adds them"},
    "export deepspeed": {f"CROSS_RANK CROSS_SIZE {DEEPSPEEDS_OWN}": "deepspeed adds them"},
    "export slurm": {IN_A_JOB: "it is a job"},
    "export pbs": {BY_MPIRUN: "Open MPI and the scheduler add them"},
    "export sge": {BY_MPIRUN: "Open MPI and the scheduler add them"},
}
EXPORTS = ["torchrun", "deepspeed", "slurm", "pbs", "sge"]
COMMANDS = {
    "torchrun": [f"{BIN}/torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
    "deepspeed": [
        f"{BIN}/deepspeed",
        "-H",
        "hostfile",
        "--master_addr=127.0.0.1",
        "--no_ssh_check",
    ],
    "srun": ["srun", "-N1", "--ntasks-per-node=2", "-n", "2", sys.executable],
}
LEGACY = [sys.executable, "-m", "torch.distributed.launch", "--nproc_per_node", "2"]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


@pytest.fixture(scope="module")
def inside(tmp_path_factory):
    needs("mpirun")
    with slurm(tmp_path_factory.mktemp("slurm"), 1) as (words, _):
        yield words


def unexpected(real, other, *sides):
    allowed = " ".join(names for each in (EVERYWHERE, *map(ALLOWED.get, sides)) for names in each)
    return {
        name: (ours.get(name), theirs.get(name))
        for ours, theirs in zip(real, other, strict=True)
        for name in ours.keys() | theirs.keys()
        if ours.get(name) != theirs.get(name)
        if not any(fnmatchcase(name, pattern) for pattern in allowed.split())
    }


@pytest.mark.parametrize(
    ("name", "launcher", "shell", "exports"),
    [
        ("torchrun", COMMANDS["torchrun"], {}, EXPORTS),
        ("deepspeed", COMMANDS["deepspeed"], {}, EXPORTS),
        ("torchrun", LEGACY, {"OMP_NUM_THREADS": "3", "NCCL_IB_HCA": "mlx5"}, ["slurm"]),
        ("srun", COMMANDS["srun"], {}, ["torchrun", "slurm"]),
    ],
    ids=["torchrun", "deepspeed", "torch.distributed.launch", "srun"],
)
def test_a_rank_gets_what_the_users_launcher_gives(
    name, launcher, shell, exports, inside, tmp_path
):
    (tmp_path / "t.py").write_text(RECORDER)
    (tmp_path / "hostfile").write_text("localhost slots=2\n")
    (tmp_path / "hosts").write_text("localhost\n")
    (tmp_path / "s.yaml").write_text(SPEC)
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "PYTEST_", "RAY_"))}
    plain |= {"DS_ACCELERATOR": "cpu"}

    def ranks(*command, **env):
        run = {"cwd": tmp_path, "env": plain | env, "capture_output": True, "text": True}
        done = subprocess.run([*inside, *command], **run, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        files = [tmp_path / f"seen-{rank}.json" for rank in range(2)]
        found = [json.loads(file.read_text()) for file in files]
        for file in files:
            file.unlink()
        return found

    real = ranks("env", "MINE=a b", *launcher, "t.py", "--mbs", "1", **shell)
    run = ["run", "s.yaml", "--gpus", "2", "--device", "cpu", "--study", "s", "--", "MINE=a b"]
    trial = ranks(*TUNE, *run, *launcher, "t.py", "--mbs", "{mbs}", **shell)
    assert status_of(tmp_path / "s")["best"]
    differences = {"trial": unexpected(real, trial, name, "trial")}
    for export in exports:  # from a fresh shell: the script has what the study's shell had
        tune("export", "s", "--launcher", export, "-o", f"{export}.sh", cwd=tmp_path)
        start = ["sbatch", "--wait"] if export == "slurm" else ["bash"]
        env = {
            "pbs": AS_ROOT | {"PBS_NODEFILE": "hosts"},
            "sge": AS_ROOT | {"PE_HOSTFILE": "hosts"},
        }
        exported = ranks(*start, f"{export}.sh", **env.get(export, {}))
        differences[export] = unexpected(real, exported, name, f"export {export}")
    assert not any(differences.values()), json.dumps(differences, indent=1)
