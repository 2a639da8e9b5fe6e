"""A whole study as a scheduler's job."""

import hashlib
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.command.hiding import SecretHider, known_secrets, referenced_secrets
from tuner.command.secrets import references_in
from tuner.errors import InputError
from tuner.export.resources import Resources
from tuner.export.templating import render
from tuner.spec.job import USUAL_NODE, Request, node_size
from tuner.spec.units import clock, counted
from tuner.store.files import write_atomically
from tuner.store.folder import StudyFolder

_BEYOND_THE_BUDGET_S = 300  # walltime for the job to start and to end


@dataclass(frozen=True)
class SchedulerRequest:
    """What the user asks of the scheduler: nodes, walltime, partition, account and directives."""

    scheduler: str
    nodes: int | None
    walltime_s: float | None
    partition: str | None
    account: str | None
    directives: tuple[str, ...]
    is_submitted: bool = False  # False if only printed; if True, Slurm is asked about its nodes


def job_script(
    wanted: SchedulerRequest, request: Request, folder: StudyFolder, words: Sequence[str]
) -> str:
    """The batch script that runs `tune run` with the arguments `words`.

    The study resumes whenever the script is run again.
    """
    _refuse_stray_text(wanted)
    nodes, per_node = _shape(wanted, request)
    budget_s = request.spec.budget.time
    walltime_s = wanted.walltime_s or (budget_s and budget_s + _BEYOND_THE_BUDGET_S)
    path = str(folder.path.resolve()).encode(errors="surrogateescape")
    resources = Resources.for_request(request, nodes, per_node)
    if wanted.is_submitted:
        resources = resources.fitted_to_slurm(wanted.partition)
    hidden = SecretHider(known_secrets(request.spec.secrets)).words(words)
    needed = (name for name in references_in(hidden) if name in referenced_secrets(request.spec))
    return render(
        "job",
        wanted=wanted,
        name=f"tune-{hashlib.sha256(path).hexdigest()[:8]}",
        study=str(folder.path),
        nodes=nodes,
        resources=resources,
        # Slurm refuses two ways of asking for memory at once.
        has_own_memory=any(line.startswith("--mem") for line in wanted.directives),
        walltime=walltime_s and clock(walltime_s),
        walltime_s=walltime_s and round(walltime_s),
        directory=str(Path.cwd()),
        python=sys.executable,
        secrets=dict.fromkeys([*request.spec.secrets, *needed]),
        words=[
            *([] if request.gpus_per_node else ["--gpus-per-node", str(per_node)]),
            *(_without_secret(word, request.spec.secrets) for word in hidden),
        ],
    )


def submit_to_slurm(script: str, folder: StudyFolder) -> tuple[str, Path]:
    """Saves the script in the study and submits it. Returns the job's id and its log's path."""
    if not shutil.which("sbatch"):
        raise InputError(
            "there is no sbatch on the PATH. Run this on a login node, or write the job with "
            "--print; --scheduler pbs and sge write theirs."
        )
    path = folder.new_job_script()
    write_atomically(path, script, executable=True)
    logs = str(folder.jobs.resolve()).replace("%", "%%")
    command = ["sbatch", "--parsable", f"--output={logs}/slurm-%j.log", str(path.resolve())]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(
            f"sbatch refused {path}: {done.stderr.strip()}\n"
            "Change --nodes, --gpus-per-node, --partition, --account or --walltime to suit."
        )
    job = done.stdout.strip().rpartition("\n")[2].partition(";")[0]
    return job, folder.jobs / f"slurm-{job}.log"


def _shape(wanted: SchedulerRequest, request: Request) -> tuple[int, int]:
    """The job's number of nodes, and the number of devices on each."""
    gpus, asked = request.gpus, request.gpus_per_node
    if wanted.nodes and not asked:
        if gpus % wanted.nodes:
            raise InputError(
                f"--nodes {wanted.nodes} must divide --gpus {gpus}, or give --gpus-per-node."
            )
        asked = gpus // wanted.nodes
    per_node = node_size(gpus, asked, len(request.gpu_ids) or USUAL_NODE)
    nodes = wanted.nodes or gpus // per_node * (request.parallel or 1)
    if nodes * per_node < gpus:
        each = counted(per_node, "device")
        raise InputError(f"--nodes {nodes} of {each} are fewer than --gpus {gpus}.")
    return nodes, per_node


def _refuse_stray_text(wanted: SchedulerRequest) -> None:
    """Refuses text that is unsafe in a directive, since schedulers share no way to quote it."""
    for flag, name in (("--partition", wanted.partition), ("--account", wanted.account)):
        if name is not None and not re.fullmatch(r"[\w.,:@/+-]+", name):
            raise InputError(f"{flag}: {name!r} is no name. Use letters, digits and . , : @ / + -")
    for directive in wanted.directives:
        if not (directive.isprintable() and directive.startswith("-")):
            raise InputError(f"--directive: {directive!r} must be one line that starts with -.")


def _without_secret(word: str, secrets: Sequence[str]) -> str:
    """Quotes a word for the shell. A secret's `NAME=value` reads the variable NAME instead."""
    name, is_set, _ = word.partition("=")
    return f'"{name}=${name}"' if is_set and name in secrets else shlex.quote(word)
