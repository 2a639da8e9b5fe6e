from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from trials.config import ConfigError, Precision
from trials.devices.base import MIB, Peak


class Cuda:
    backend = "nccl"

    def __init__(self, local_rank: int) -> None:
        found = torch.cuda.device_count()
        if local_rank >= found:
            build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
            raise ConfigError(
                f"local rank {local_rank} has no GPU: torch {torch.__version__}, built {build}, "
                f"sees {found}. Use --device cpu to run without one."
            )
        self.torch_device = torch.device("cuda", local_rank)
        torch.cuda.set_device(self.torch_device)  # NCCL's batched transfers hang without it
        properties = torch.cuda.get_device_properties(self.torch_device)
        self.name: str = properties.name
        self._total_mib: float = properties.total_memory / MIB
        self.memory_mib: float | None = self._total_mib
        # torch.cuda.is_bf16_supported() also says yes on a V100, which only emulates it.
        self.default_precision: Precision = "bf16" if properties.major >= 8 else "fp16"

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    @contextmanager
    def capped(self, memory_mib: float) -> Iterator[None]:
        fraction = min(1.0, memory_mib / self._total_mib)
        torch.cuda.set_per_process_memory_fraction(fraction, self.torch_device)
        yield

    def watching_memory(self) -> AbstractContextManager[object]:
        return nullcontext()  # the caching allocator always counts

    def peak(self) -> Peak:
        return Peak(
            allocated_mib=torch.cuda.max_memory_allocated(self.torch_device) / MIB,
            reserved_mib=torch.cuda.max_memory_reserved(self.torch_device) / MIB,
        )

    def context_mib(self) -> float:
        free, total = torch.cuda.mem_get_info(self.torch_device)
        # Where the driver spills into host memory, as under WSL, torch holds more than is in use.
        return max(0, total - free - torch.cuda.memory_reserved(self.torch_device)) / MIB
