from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch

from trials.config import Precision

MIB = 2**20
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Peak:
    allocated_mib: float
    reserved_mib: float


class Device(Protocol):
    torch_device: torch.device
    backend: str
    name: str
    memory_mib: float | None
    default_precision: Precision

    def synchronize(self) -> None: ...

    def capped(self, memory_mib: float) -> AbstractContextManager[None]:
        """Inside, allocations past the cap really fail."""

    def watching_memory(self) -> AbstractContextManager[object]:
        """Inside, `peak` is sure to be kept up to date. This may be slow: time nothing in it."""

    def peak(self) -> Peak: ...

    def context_mib(self) -> float:
        """What is taken on the device outside torch's allocator."""
