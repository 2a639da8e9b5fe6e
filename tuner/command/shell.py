"""Which variables of the shell reach a rank. Trials and exported scripts follow the same lists."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from tuner.command.secrets import is_secret

# These describe the whole job. Slurm's other variables describe one task of one job step, and a
# trainer that finds them, as Lightning does, takes itself for that task.
SLURM_JOB_VARIABLES = (
    *("SLURM_JOB*", "SLURM_ARRAY_*", "SLURM_SUBMIT_*", "SLURM_CLUSTER_NAME", "SLURM_CONF*"),
    *("SLURM_NODELIST", "SLURM_NNODES", "SLURM_RESTART_COUNT", "SLURM_*_ON_NODE"),
    *("SLURM_GPUS_PER_NODE", "SLURM_CPUS_PER_TASK", "SLURM_MEM_PER_*"),
)
# srun reads these as options, and would lay out our step as the job's own tasks were laid out.
SRUN_LAYOUT_VARIABLES = (
    *("SLURM_NTASKS*", "SLURM_NPROCS", "SLURM_*_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_*_PER_GPU"),
    *("SLURM_GPUS", "SLURM_GPUS_PER_*", "SLURM_GRES", "SLURM_*_BIND*", "SLURM_MEM_PER_*"),
    *("SLURM_DISTRIBUTION", "SLURM_EXACT", "SLURM_EXCLUSIVE"),
)
MPI_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
MPI_PREFIXES = ("OMPI_", "PMIX_", "PMI_")
# mpirun passes a variable on only when told to. These stay behind, as each node has its own.
NODE_VARIABLES = (
    *("*_VISIBLE_DEVICES", "HOST*", "TMP*", "PBS_*", "SGE_*", "PE_*", "OMPI_*", "BASH*"),
    *("_", "PWD", "OLDPWD", "SHLVL"),
)
# These hold also in a Python that the probe does not reach.
NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_CHANGES_SPEED = re.compile(
    r"(OMP|MKL)_NUM_THREADS|(TORCH_)?NCCL_(?!VERSION$|HOME$)\w+|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|CUDA_(DEVICE_MAX_CONNECTIONS|DEVICE_ORDER|LAUNCH_BLOCKING)|(NVTE|FI|UCX|GLOO)_\w+"
)


def is_among(name: str, patterns: Iterable[str]) -> bool:
    """True if the name matches one of the glob patterns."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def without_job_step(env: Mapping[str, str]) -> dict[str, str]:
    """Drops what srun, mpirun or torchrun told the process that they started."""
    is_mpi_rank = any(name in env for name in MPI_RANK_VARIABLES)
    dropped = ("SLURM_", "SRUN_", "TORCHELASTIC_", *(MPI_PREFIXES if is_mpi_rank else ()))
    return {
        name: value
        for name, value in env.items()
        if not name.startswith(dropped) or is_among(name, SLURM_JOB_VARIABLES)
    }


def speed_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that change speed or memory. A study records them for its scripts."""
    return {
        name: value
        for name, value in sorted(env.items())
        if _CHANGES_SPEED.fullmatch(name) and not is_secret(name, value)
    }
