"""Starting a node's ranks in a Pyxis container: one job step, with a task for each rank."""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from tuner import sandbox
from tuner.command.flags import Flags
from tuner.command.secrets import revealed
from tuner.dispatch.node.messages import NodeTask
from tuner.dispatch.node.rank_log import channel_of
from tuner.dispatch.node.rank_process import rank_variables, rank_words
from tuner.probe import CHANNEL
from tuner.sandbox.hold import LANDLOCK

# Slurm starts these tasks, so they are not ours to kill. Each ends itself once its script is
# gone, which the rank server or else its keeper sees to.
_TASK = """exec >>{log} 2>&1
{exports}
{command} &
rank=$!
(while [ -e {script} ]; do sleep 0.2; done; kill -9 $rank) >/dev/null 2>&1 &
wait $rank
status=$?
kill $! 2>/dev/null
exit $status
"""


def start_step(task: NodeTask, folder: Path, log: int) -> int:
    """Starts the srun of this node's ranks, and returns its pid. `log` takes srun's own output.

    `folder` holds the launch's files and the ranks' logs, and is mounted at the same path.
    """
    shutil.copytree(Path(sandbox.__file__).parent, folder / "holder/tuner/sandbox")
    (folder / "holder/tuner/__init__.py").touch()
    (folder / "holder/__main__.py").write_text("import tuner.sandbox.__main__")
    for local_rank in range(task.ranks_per_node):
        script = folder / f"task{local_rank}.sh"
        script.write_text(_task_script(task, local_rank, script), encoding="utf-8")
    gpus = os.environ.get("SLURM_GPUS_ON_NODE")
    words = [
        *("srun", "--overlap", "--nodes=1", f"--nodelist={os.environ['SLURMD_NODENAME']}"),
        *(f"--ntasks={task.ranks_per_node}", "--overcommit", "--cpu-bind=none", "--mpi=none"),
        *([f"--gres=gpu:{gpus}"] if gpus else []),
        *("--kill-on-bad-exit=1", "--export=ALL", *pyxis_options(task.launch.container, folder)),
        *("sh", "-c", '. "$0/task$SLURM_LOCALID.sh"', str(folder)),
    ]
    env = {
        k: v for k, v in os.environ.items() if not k.startswith(("SLURM_MEM_PER", "SLURM_NNODES"))
    }
    process = subprocess.Popen(
        words, env=env | dict(task.secrets), stdin=subprocess.DEVNULL, stdout=log, stderr=log
    )
    process.returncode = 0  # the rank server reaps it
    return process.pid


def pyxis_options(container: Sequence[str], folder: Path) -> list[str]:
    """Returns the user's Pyxis options, changed so that a trial's step has `folder` mounted."""
    options = Flags(tuple(container))
    name, _, mode = (options.value("container-name") or "").partition(":")
    mounts = ",".join(filter(None, [options.value("container-mounts"), f"{folder}:{folder}"]))
    ours = {"container-mounts": mounts}
    if name and mode != "exec":
        # Or Pyxis would attach to another trial's container of this name, and ignore our mounts.
        ours["container-name"] = f"{name}:no_exec"
    return [*map(str, options.without(*ours).words + Flags.of(ours).words)]


def _task_script(task: NodeTask, local_rank: int, script: Path) -> str:
    """A task's shell script. It sets the variables itself, as the image's would go over srun's."""
    launch, folder, secrets = task.launch, script.parent, {**os.environ, **task.secrets}
    env = {"CUDA_VISIBLE_DEVICES": os.environ["CUDA_VISIBLE_DEVICES"], **launch.env}
    rank = task.first_rank + local_rank
    env |= rank_variables(task, local_rank) | {CHANNEL: str(channel_of(rank, folder))}
    exports = [f"export {k}={shlex.quote(revealed(v, secrets))}" for k, v in env.items()]
    if own := launch.python_folders(folder):
        probe = shlex.quote(os.pathsep.join(own))
        exports.append(f'export PYTHONPATH={probe}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    words = rank_words(launch, folder, "python3", local_rank)
    if launch.hold:
        python = launch.python if launch.python and not launch.prefix else "python3"
        # The ranks start apart, so they could not share the namespaces of another kind.
        hold = replace(launch.hold, may_write=(*launch.hold.may_write, str(folder)))
        settings = [LANDLOCK, json.dumps(asdict(hold)), str(folder / f"held{local_rank}")]
        words = [python, "-I", "-B", str(folder / "holder"), *settings, *words]
    return _TASK.format(
        log=shlex.quote(str(folder / f"{rank}.log")),
        exports="\n".join(exports),
        command=shlex.join(revealed(word, secrets) for word in words),
        script=shlex.quote(str(script)),
    )
