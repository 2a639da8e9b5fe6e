"""The hook in a rehearsal: every process group is torch's fake one, which sends nothing."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any

from . import after_import, leave


def install() -> None:
    """Registers the patches. `torch.distributed` takes its functions from the patched module."""
    after_import("torch.distributed.distributed_c10d", _patch_groups)
    after_import("torch.nn.parallel.distributed", _patch_ddp)


def _patch_groups(c10d: Any) -> None:
    init, new_group = c10d.init_process_group, c10d.new_group

    @functools.wraps(init)
    def init_alone(*_: Any, **__: Any) -> None:
        # Importing this registers the backend.
        fake = __import__("torch.testing._internal.distributed.fake_pg", fromlist=["FakeStore"])
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        init("fake", store=fake.FakeStore(), rank=rank, world_size=size)
        _check_outputs(c10d, size)

    @functools.wraps(new_group)
    def new_fake_group(*positional: Any, **named: Any) -> Any:
        given = inspect.signature(new_group).bind(*positional, **named).arguments
        return new_group(given.get("ranks"))  # one that names NCCL or gloo would wait for peers

    c10d.init_process_group, c10d.new_group = init_alone, new_fake_group


def _patch_ddp(module: Any) -> None:
    """DDP reads each bucket back from its all-reduce's future, which a fake group leaves empty."""
    wrapper = module.DistributedDataParallel
    original, register = wrapper.__init__, wrapper.register_comm_hook

    def unreduced(state, bucket):  # type: ignore[no-untyped-def]  # DDP refuses textual types
        future = sys.modules["torch"].futures.Future()
        future.set_result(bucket.buffer())
        return future

    @functools.wraps(original)
    def init(model: Any, *positional: Any, **named: Any) -> None:
        original(model, *positional, **named)
        register(model, None, unreduced)

    wrapper.__init__, wrapper.register_comm_hook = init, lambda *_, **__: None


def _check_outputs(c10d: Any, size: int) -> None:
    """Unless collectives copy their input, ZeRO and FSDP compute on uninitialised memory."""
    torch = sys.modules["torch"]
    marks = torch.full((size,), 1.25, device="cpu")
    whole, share = torch.zeros_like(marks), torch.zeros_like(marks[:1])
    # torch 2.13 renamed these two, and warns of the old names.
    getattr(c10d, "all_gather_single", c10d.all_gather_into_tensor)(whole, marks[:1])
    getattr(c10d, "reduce_scatter_single", c10d.reduce_scatter_tensor)(share, marks)
    if not (whole.all() and share.all()):
        sys.stderr.write(
            f"RuntimeError: the fake process group of torch {torch.__version__} leaves its outputs "
            "unwritten, so it cannot rehearse. Upgrade torch; 2.13 can\n"
        )
        leave(1)
