"""What to ask a scheduler for. A study's job and its exported script ask for the same."""

import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from tuner.spec.job import USUAL_NODE, Job, Request
from tuner.spec.units import gpus_in

# A GPU's share of a small node, for where the cluster cannot be asked.
_CORES_A_GPU, _MIB_A_GPU = 4, 32 * 1024


@dataclass(frozen=True)
class Resources:
    """A job's nodes, and what it needs on each. Whole nodes come with all cores and memory."""

    nodes: int
    ranks: int
    gpus: int
    cores: int
    memory_mib: int | None  # None is the scheduler's default, and 0 is all
    is_whole: bool

    @classmethod
    def for_request(cls, request: Request, nodes: int, ranks: int) -> Self:
        """The default resources for `nodes` nodes with `ranks` ranks on each."""
        is_whole = nodes > 1 or ranks >= USUAL_NODE
        if request.device == "cpu":
            return cls(nodes, ranks, 0, ranks, None, is_whole)
        # A command that chooses GPU 5 needs six of them.
        gpus = max([ranks, *(int(name) + 1 for name in request.gpu_ids if name.isdecimal())])
        cores, memory_mib = ranks * _CORES_A_GPU, ranks * _MIB_A_GPU
        return cls(nodes, ranks, gpus, cores, memory_mib, is_whole or gpus >= USUAL_NODE)

    @classmethod
    def as_measured(cls, job: Job) -> Self:
        """The cores and memory that Slurm gave the trials, or else the default resources."""
        hardware = job.hardware
        usual = cls.for_request(job, job.nodes, hardware.gpus_per_node)
        if hardware.slurm_memory_mib is None or hardware.cores is None:
            return usual
        return replace(usual, cores=hardware.cores, memory_mib=hardware.slurm_memory_mib)

    def fitted_to_slurm(self, partition: str | None) -> Self:
        """A copy with its GPUs' share of a node's cores and memory, if `sinfo` reports them."""
        if self.is_whole or not self.gpus:
            return self
        command = ["sinfo", "--noheader", "--exact", "--format=%P %c %m %G"]
        command += [f"--partition={partition}"] * bool(partition)
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            output = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
            shares = [
                (int(cores) * self.gpus // gpus, int(mib) * self.gpus // gpus)
                for name, cores, mib, gres in map(str.split, output.splitlines())
                if (partition or name.endswith("*")) and (gpus := gpus_in(gres)) >= self.gpus
            ]
            cores, memory_mib = (max(1, min(column)) for column in zip(*shares, strict=True))
            return replace(self, cores=cores, memory_mib=memory_mib)
        return self
