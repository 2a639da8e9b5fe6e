"""The user's launcher. tune starts the ranks in its place, and gives each what it would have."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tuner.command.flags import Flags
from tuner.command.launch import Launch, RankArgument
from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, read_text
from tuner.spec.job import Job
from tuner.spec.schema import Launcher

# What torchrun gives every rank. These two sets are also for a command that names no launcher.
TORCHRUN_DEFAULTS = {
    "ROLE_NAME": "default",
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "TORCHELASTIC_MAX_RESTARTS": "0",
    "TORCHELASTIC_USE_AGENT_STORE": "False",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
}
_TORCHRUN_RANK = {"ROLE_RANK": "$RANK", "ROLE_WORLD_SIZE": "$WORLD_SIZE"}
_RANK_VARIABLES: dict[str, dict[str, str]] = {
    "bare": {},
    "deepspeed": {"CROSS_RANK": "$GROUP_RANK", "CROSS_SIZE": "$GROUP_WORLD_SIZE"},
    "srun": {
        "SLURM_PROCID": "$RANK",
        "SLURM_LOCALID": "$LOCAL_RANK",
        "SLURM_NODEID": "$GROUP_RANK",
        "SLURM_NTASKS": "$WORLD_SIZE",
        "SLURM_NPROCS": "$WORLD_SIZE",
        "SLURM_NTASKS_PER_NODE": "$LOCAL_WORLD_SIZE",
        "SLURM_NNODES": "$GROUP_WORLD_SIZE",
    },
}
_NOT_CARRIED = (
    *("numa-binding", "bind-cores-to-rank", "bind-core-list", "venv-script"),
    *("enable-cpu-affinity", "cpu-bind", "mem-bind", "hint", "task-prolog", "environment"),
)
_MANY_NODES = ("hostfile", "force-multi", "num-nodes")


def launcher_of(program: str | None, options: Flags, srun: Flags | None, visible: str) -> Launcher:
    """What the command's launcher, or else its srun, would have given each rank.

    `program` is the launcher's name or module, and `visible` is the command's own GPU list.
    """
    dropped = [
        f"--{name}"
        for name in _NOT_CARRIED
        for flags in (options, srun)
        if flags and flags.value(name) not in (None, "none")
    ]
    found = Launcher(gpu_ids=_ids(visible, "CUDA_VISIBLE_DEVICES"), dropped=tuple(dropped))
    if program is None:
        changes = _of_srun(srun) if srun else {}
    elif program.startswith("deepspeed"):
        changes = _of_deepspeed(options, found)
    elif program.startswith("accelerate"):
        changes = {"name": "accelerate", "threads": options.count("num-cpu-threads-per-process")}
        if (listed := options.value("gpu-ids")) not in (None, "all", ""):
            changes["gpu_ids"] = _ids(str(listed), "--gpu_ids")
    else:
        is_legacy = program == "torch.distributed.launch" and not options.has("use-env")
        changes = {"name": "torchrun", "local_rank_flag": "--local-rank" if is_legacy else None}
        changes["one_gpu_each"] = options.has("virtual-local-rank")
    return Launcher.model_validate(dict(found) | changes)


def _of_srun(options: Flags) -> dict[str, object]:
    """The `Launcher` fields that srun's options imply."""
    binding = options.value("gpu-bind") or ""
    is_bound = options.value("gpus-per-task") and binding != "none"
    return {
        "name": "srun",
        "threads": options.count("cpus-per-task") or "share",
        "one_gpu_each": bool(is_bound or re.search("single|per_task", binding)),
    }


def _of_deepspeed(options: Flags, found: Launcher) -> dict[str, object]:
    """The `Launcher` fields that the deepspeed launcher's options imply."""
    included, excluded = (options.value(name) or "" for name in ("include", "exclude"))
    slots = {host.partition(":")[2] for host in included.split("@")}
    differ = ":" in excluded or len(slots) > 1
    names_hosts = excluded or included.partition(":")[0] not in ("", "localhost")
    hosts = f"the hosts of --{'exclude' if excluded else 'include'}"
    return {
        "name": "deepspeed",
        "local_rank_flag": None if options.has("no-local-rank") else "--local_rank",
        "threads": "share" if options.has("bind-cores-to-rank") else None,
        "gpu_ids": () if differ else _ids(slots.pop(), "--include") or found.gpu_ids,
        "gpus_differ": differ,
        "dropped": (*found.dropped, *([hosts] if names_hosts else [])),
    }


def _ids(listed: str, source: str) -> tuple[str, ...]:
    """The GPU indices or UUIDs in a comma-separated list. An error names it as `source`."""
    ids = tuple(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
    if ids in (("-1",), ("NoDevFiles",)):
        return ()
    for each in ids:
        if not re.fullmatch(r"\d{1,4}|(GPU|MIG)-[\w/-]+", each):
            raise InputError(f"{source}: {each!r} is no GPU. List indices or UUIDs, as in 0,1.")
    return ids


def deepspeed_env(options: Flags, directory: Path) -> dict[str, str]:
    """The variables in .deepspeed_env, which deepspeed reads only when it starts other nodes."""
    if not (options.has(*_MANY_NODES) or Path("/job/hostfile").exists()):
        return {}
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    paths = (path for folder in (Path.home(), directory) if (path := folder / name).is_file())
    lines = (line for p in paths for line in read_text(p, MAX_MIB, "variable file").splitlines())
    matches = (re.fullmatch(r"([A-Za-z_]\w*)=(['\"]?)(.*)\2", line.strip()) for line in lines)
    return {match[1]: match[3] for match in matches if match}


def long_options(words: Sequence[str], short: dict[str, str]) -> Flags:
    """The words as flags, with each option in `short` (`-c8` or `-c 8`) under its long name."""
    spelled: list[str] = []
    for word in words:
        if word[:2] in short:
            spelled += filter(None, [f"--{short[word[:2]]}", word[2:].removeprefix("=")])
        else:  # any other must not pass for a value of the option before it
            spelled.append(f"-{word}" if re.match(r"-[A-Za-z]", word) else word)
    return Flags(tuple(spelled))


def as_launched(launch: Launch, job: Job, head: int, *, offloads: bool = False) -> Launch:
    """The launch with what the user's launcher and shell would give each rank.

    `head` counts the command's words up to and including the script. `offloads` is true if the
    trainer offloads to the CPU.
    """
    launcher = job.spec.command.launcher
    launch = replace(launch, env={**launcher.env, **launch.env})
    is_like_torchrun = launcher.name not in _RANK_VARIABLES
    defaults = dict(TORCHRUN_DEFAULTS if is_like_torchrun else {})
    if threads := _threads(launcher, job, offloads):
        defaults["OMP_NUM_THREADS"] = str(threads)
    per_rank = dict(_RANK_VARIABLES.get(launcher.name, _TORCHRUN_RANK))
    if launcher.one_gpu_each and job.device == "cuda":
        per_rank |= {"CUDA_VISIBLE_DEVICES": "$own_gpu", "LOCAL_RANK": "0"}
    flag = launcher.local_rank_flag
    if flag and job.hardware.software.get("torch", "").startswith("1."):
        flag = "--local_rank"  # torch 2 changed the spelling
    return replace(
        launch,
        defaults=_unless_set({**defaults, **launch.defaults, **job.hardware.shell}, launch),
        rank_env=_unless_set(per_rank, launch),
        rank_argument=RankArgument(head, flag) if flag else None,
    )


def _threads(launcher: Launcher, job: Job, offloads: bool) -> int | None:
    """OpenMP threads for a rank where the shell sets none. None leaves it every core."""
    each = job.hardware.gpus_per_node
    # DeepSpeed's CPU optimizer is as slow as its threads are few.
    if launcher.threads == "share" or (launcher.name == "none" and offloads):
        return job.hardware.cores and max(1, job.hardware.cores // each)
    if launcher.threads:
        return launcher.threads
    if launcher.name == "accelerate":
        return 1
    return 1 if each > 1 and launcher.name != "deepspeed" else None


def _unless_set(variables: dict[str, str], launch: Launch) -> dict[str, str]:
    """The variables that the launch's own `env` does not set."""
    return {name: value for name, value in variables.items() if name not in launch.env}
