"""A pretended Slurm job for a script under capture: its variables, and inert Slurm commands."""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tuner.command.flags import Flags
from tuner.command.launchers.ranks import long_options
from tuner.command.launchers.srun import SHORT, container_of, split_srun, workdir_of
from tuner.spec.job import node_size
from tuner.spec.units import gpus_in

COMMANDS = ("srun", "sbatch", "scancel", "scontrol", "salloc", "qsub", "qdel")
JOB_ID = "1000001"
# The capture's own variables: the stand-ins' folder, and what a launch below them must know.
FOLDER, JOB_OPTIONS, SRUN, WORKDIR = (f"TUNE_CAPTURE_{x}" for x in ("FOLDER", "JOB", "SRUN", "CWD"))
PER_TASK = "TUNE_CAPTURE_PER_TASK"  # the variables that a step's shell line sets task by task
SUBMITTED = "submitted.json"
# A container's folders need not exist here.
_CD = f"""() {{ [[ $1 == /* ]] && {WORKDIR}=$1 || {WORKDIR}=${WORKDIR}/$1
export {WORKDIR}; builtin cd "$@" 2>/dev/null || true
}}"""


def job_env(script: str, gpus: int, options: Sequence[str] = ()) -> dict[str, str]:
    """The variables of a job with the script's #SBATCH lines and `options`, or else of `gpus`."""
    words: list[str] = []
    for line in re.findall(r"^#SBATCH\s(.*)", script, re.MULTILINE):
        with suppress(ValueError):
            words += shlex.split(line, comments=True)
    asked = long_options([*words, *options], SHORT)

    def number(name: str) -> int:
        text = (asked.value(name) or "").rpartition(":")[2]
        return int(text) if re.fullmatch(r"\d{1,7}", text) else 0

    each = number("gpus-per-node") or gpus_in(asked.value("gres") or "") or node_size(gpus, None)
    nodes = number("nodes") or max(1, (number("gpus") or gpus) // each)
    # Where the script leaves its tasks to the user to fill in, each GPU has one.
    per_node = number("ntasks-per-node") or (each if asked.has("ntasks-per-node") else 1)
    tasks = number("ntasks") or nodes * per_node
    values = {
        **dict.fromkeys(("JOB_ID", "JOBID"), JOB_ID),
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), nodes),
        **dict.fromkeys(("NODELIST", "JOB_NODELIST"), "localhost"),
        **dict.fromkeys(("NTASKS", "NPROCS"), tasks),
        **dict.fromkeys(("GPUS_PER_NODE", "GPUS_ON_NODE"), each),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0),
        "NTASKS_PER_NODE": max(1, tasks // nodes),
        "CPUS_PER_TASK": number("cpus-per-task") or 1,
        "JOB_NAME": asked.value("job-name") or "job",
        "SUBMIT_DIR": Path.cwd(),
    }
    kept = asked.only("*container-*", "environment", "cpus-per-task", "gpus-per-task")
    env = {f"SLURM_{name}": str(value) for name, value in values.items()}
    return env | {JOB_OPTIONS: json.dumps(kept.words), "SLURMD_NODENAME": "localhost"}


def _srun(words: Sequence[str]) -> None:
    """Runs the step's command once, here, as its first task."""
    own, command = split_srun(words)
    options = Flags((*json.loads(os.environ[JOB_OPTIONS]), *own.words))
    if not options.has("ntasks"):
        nodes = options.count("nodes") or int(os.environ["SLURM_NNODES"])
        per_node = options.count("ntasks-per-node") or int(os.environ["SLURM_NTASKS_PER_NODE"])
        options = options.setting([("ntasks", nodes * per_node)])
    per_task = re.findall(r"(\w+)=\S*\$\{?SLURM_(?:PROC|LOCAL|NODE)ID", " ".join(command))
    os.environ[PER_TASK] = " ".join(per_task)
    os.environ[SRUN] = json.dumps(options.words)
    os.environ |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(options.value("ntasks")))
    if container := container_of(options):
        os.environ |= {"BASH_FUNC_cd%%": _CD, WORKDIR: workdir_of(container) or ""}
        with suppress(OSError):
            os.chdir(os.environ[WORKDIR])
    os.execvp(command[0], command)


def _sbatch(words: Sequence[str]) -> None:
    """Submits nothing. It keeps the first job, in case the script launches nothing itself."""
    options, command = split_srun([word for word in words if word not in ("--parsable", "--wait")])
    kept = Path(os.environ[FOLDER], SUBMITTED)
    if not kept.exists():
        if not command:
            command = [str(kept.with_name("job.sh"))]
            Path(command[0]).write_text(options.value("wrap") or sys.stdin.read())
        job: Mapping[str, object] = {"command": command, "options": options.words}
        kept.write_text(json.dumps({**job, "env": dict(os.environ), "directory": str(Path.cwd())}))
    sys.stdout.write(f"{JOB_ID}\n" if "--parsable" in words else f"Submitted batch job {JOB_ID}\n")


def main() -> None:
    """Stands in for the Slurm command that the first argument names."""
    name, *words = sys.argv[1:]
    if name == "srun":
        _srun(words)
    elif name == "sbatch":
        _sbatch(words)
    elif name == "scontrol" and any(word.startswith("hostname") for word in words):
        sys.stdout.write("localhost\n" * int(os.environ["SLURM_NNODES"]))
