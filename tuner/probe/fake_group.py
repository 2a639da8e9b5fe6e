"""The probe in a rehearsal: every process group is torch's fake one, which sends nothing."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import sys
from typing import Any

from . import after_import

# Before torch 2.13, a fake group leaves the outputs of these unwritten.
_UNFILLED = (
    *("_reduce_scatter_base_", "reduce_scatter_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_base_", "alltoall_", "allgather_coalesced_", "gather_", "scatter_"),
)
# It fills these in autograd's sight, which fails if the input needs a gradient.
_GATHERS = ("_allgather_base_", "allgather_", "allgather_into_tensor_coalesced_")
_libraries: list[Any] = []  # a kernel lasts as long as its library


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
        if sys.modules["torch"].__version__ < "2.13" and not _libraries:
            _fill_outputs(sys.modules["torch"])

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


def _fill_outputs(torch: Any) -> None:
    """Has each collective copy its input, or ZeRO and FSDP would compute on stale memory.

    This is done in the dispatcher, since DTensor's and compiled collectives skip the Python API.
    """
    select, leaves = torch._C.DispatchKey.BackendSelect, torch.utils._pytree.tree_leaves

    def kernel(name: str, keys: Any, outputs: Any, inputs: Any, *rest: Any) -> Any:
        if name in _UNFILLED:
            for output, source in zip(leaves(outputs), itertools.cycle(leaves(inputs))):
                _repeat_into(output.data, source.data)
        collective = getattr(torch.ops.c10d, name).default
        with torch.no_grad():
            return collective.redispatch(keys.remove(select), outputs, inputs, *rest)

    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in (*_UNFILLED, *_GATHERS):
        library.impl(name, functools.partial(kernel, name), select.name, with_keyset=True)


def _repeat_into(output: Any, source: Any) -> None:
    """Fills `output` with the start of `source`, as often as it takes."""
    if output.shape == source.shape:
        output.copy_(source)
    elif source.numel():
        for part in output.view(-1).split(source.numel()):
            part.copy_(source.reshape(-1)[: part.numel()])
    else:
        output.zero_()
