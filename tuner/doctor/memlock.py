"""Checking the locked-memory limit, `ulimit -l`, which matters for InfiniBand."""

import resource
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tuner.doctor.finding import Finding

_ADAPTERS = Path("/dev/infiniband")
# NVIDIA asks for no limit. Distributions set 64 KiB to 64 MiB, and some sites many gigabytes.
_ENOUGH_KIB = 4 * 2**20
_FIX = (
    "Set `ulimit -l unlimited` there: memlock in limits.conf, LimitMEMLOCK for slurmd with "
    "`sbatch --propagate=NONE`, or `--ulimit memlock=-1` for a container."
)


@dataclass(frozen=True)
class Memlock:
    """A process's locked-memory limit, and whether its host has InfiniBand."""

    has_infiniband: bool
    limit_kib: int | None  # None is unlimited

    @classmethod
    def here(cls) -> "Memlock":
        """Reads the limit of this process."""
        soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        limit_kib = None if soft == resource.RLIM_INFINITY else soft // 1024
        return cls(any(_ADAPTERS.glob("uverbs*")), limit_kib)

    @property
    def is_too_low(self) -> bool:
        """True if the host has InfiniBand and the limit may keep NCCL from using it."""
        return self.has_infiniband and self.limit_kib is not None and self.limit_kib < _ENOUGH_KIB


def check_memlock(hosts: Mapping[str, Memlock]) -> Finding:
    """Warns of the hosts whose limit is too low for InfiniBand. `hosts` must not be empty."""
    if low := [f"{m.limit_kib:,} KiB on {host}" for host, m in hosts.items() if m.is_too_low]:
        detail = f"NCCL must lock its buffers for InfiniBand, and `ulimit -l` is {', '.join(low)}"
        return Finding("memlock", "warning", detail, _FIX)
    where = f"{len(hosts)} nodes" if len(hosts) > 1 else next(iter(hosts))
    if any(each.has_infiniband for each in hosts.values()):
        return Finding("memlock", "ok", f"`ulimit -l` is enough for InfiniBand on {where}")
    return Finding("memlock", "ok", f"no InfiniBand on {where}, so `ulimit -l` does not matter")
