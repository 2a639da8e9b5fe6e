"""The nodes that a scheduler has given to the job that this process runs in."""

import os
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import InputError
from tuner.spec.units import parse_duration_s

END_VARIABLE = "TUNE_END_TIME"


@dataclass(frozen=True)
class Allocation:
    name: str
    hosts: tuple[str, ...]  # names or addresses, one for each node
    once_a_node: tuple[str, ...]  # the words that start a command on every node, with no ssh
    is_this_machine: bool


def find_allocation() -> Allocation | None:
    env = os.environ
    if (job := env.get("SLURM_JOB_ID")) and (listed := env.get("SLURM_JOB_NODELIST")):
        hosts = re.findall(r"NodeAddr=(\S+)", _ask("scontrol", "show", "node", listed))
        srun = ["srun", f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1"]
        srun += ["--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
        srun += ["--kill-on-bad-exit=0", "--no-kill", "--wait=0"]  # one node's end is not all's
        is_here = len(hosts) == 1 and "SLURMD_NODENAME" in env
        return Allocation(f"Slurm job {job}", tuple(hosts), tuple(srun), is_here)
    for variable in ("PBS_NODEFILE", "SGE_JOB_HOSTLIST", "PE_HOSTFILE"):
        if env.get(variable):
            lines = Path(env[variable]).read_text().splitlines()
            hosts = list(dict.fromkeys(line.split()[0] for line in lines if line.strip()))
            mpirun = ["mpirun", "-np", str(len(hosts)), "--host", ",".join(hosts)]
            mpirun += ["--map-by", "ppr:1:node", "--bind-to", "none"]
            passed = ("RAY_AUTH_TOKEN", "PATH", *{"LD_LIBRARY_PATH", "PYTHONPATH"} & env.keys())
            mpirun += [word for name in passed for word in ("-x", name)]
            return Allocation("this job", tuple(hosts), tuple(mpirun), len(hosts) == 1)
    return None


def allocation_end() -> float | None:
    """In seconds since the epoch, if it is known."""
    for variable in (END_VARIABLE, "SLURM_JOB_END_TIME"):
        if text := os.environ.get(variable):
            if not text.isdecimal():
                raise InputError(f"{variable} is {text!r}. Give seconds since 1970, or unset it.")
            return float(text)
    if job := os.environ.get("SLURM_JOB_ID"):
        with suppress(InputError, ValueError):  # as for UNLIMITED
            left = _ask("squeue", "--noheader", "--format=%L", f"--jobs={job}").strip()
            return time.time() + parse_duration_s(f"0:{left:0>5}" if left.count(":") == 1 else left)
    return None


def _ask(*command: str) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        said = str(getattr(error, "stderr", None) or error).strip()
        raise InputError(
            f"this is a Slurm job, but {command[0]} failed: {said}. Mend that, or give "
            "--address local to use this machine alone."
        ) from None
