"""One rank of the real trainer, with what it computed and sent written down for a test.

Usage: python -m tests.support.observed_rank FOLDER FAULT [the trainer's flags]
"""

import hashlib
import importlib
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.nccl_rules import Batch, Collective, Group
from trials import arguments, train
from trials.rendezvous import Place


class Recorder(TorchDispatchMode):
    """Sees each call below Python, so DeepSpeed's are recorded like our own."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls = []
        self._batch = None
        real = dist.batch_isend_irecv

        def batched(ops):
            self._batch = {"send": [], "recv_": []}
            handles = real(ops)
            sends, receives = map(tuple, self._batch.values())
            self.calls.append(Batch(_group(ops[0].group), sends, receives))
            self._batch = None
            return handles

        dist.batch_isend_irecv = batched

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self._record(func, args)
        return func(*args, **(kwargs or {}))

    def _record(self, func, args):
        name = func.__name__.partition(".")[0]
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        group = _group(dist.ProcessGroup.unbox(named["process_group"]))
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_contiguous() for tensor in tensors), "NCCL takes only dense tensors"
        sizes = tuple((str(tensor.dtype), tensor.nbytes) for tensor in tensors)
        if name in ("send", "recv_"):
            assert self._batch is not None, "a transfer outside a batch uses another communicator"
            self._batch[name].append((group.ranks[args[2]], sizes[0]))
        elif name == "alltoall_base_":  # its sizes differ by rank; gloo has checked that they pair
            self.calls.append(Collective(group, (name, sizes[0][0], None, None)))
        else:
            # torch 2.6 does not show the operator, so only the newer torch compares it.
            reduction = getattr(named.get("reduce_op"), "op", lambda: None)()
            self.calls.append(Collective(group, (name, sizes, reduction, named.get("root_rank"))))


def _group(group):
    return Group(group.group_name, tuple(dist.get_process_group_ranks(group)))


class _Coalesced:
    """One handle for a whole batch, which is how NCCL answers."""

    def __init__(self, handles):
        self._handles = handles

    def wait(self):
        for handle in self._handles:
            handle.wait()


def _overflow_once(parameter):
    def poison(gradient):
        hook.remove()
        return gradient + torch.inf

    hook = parameter.register_hook(poison)


def _digests(trainer):
    if trainer.config.layout.zero == 3:
        return {}
    return {
        name: hashlib.sha256(parameter.detach().float().numpy().tobytes()).hexdigest()
        for name, parameter in trainer.engine.stage.named_parameters()
    }


def main(folder, fault, *argv):
    get_accelerator().is_fp16_supported = lambda: True  # the kernels run; only the check refuses
    place = Place.from_environment()
    config = arguments.parse(argv, place.world_size)
    if fault == "coalesce":
        real = dist.batch_isend_irecv
        dist.batch_isend_irecv = lambda ops: [_Coalesced(real(ops))]
    if config.layout.compile:  # vector instructions are slow to probe for and to compile
        cpp = importlib.import_module("torch._inductor.config").cpp
        cpp.vec_isa_ok, cpp.simdlen = True, 1
    with Recorder() as recorder:
        grid, device = train.connect(config, place)
        trainer = train.Trainer(config, grid, device)
        if fault == "overflow" and place.rank == place.world_size - 1:
            # A weight's gradient goes to no other stage, so only the shared flag can tell them.
            _overflow_once(next(trainer.engine.stage.blocks.parameters()))
        if fault == "expert-overflow" and place.rank == place.world_size - 1:
            _overflow_once(next(trainer.engine.stage.spread_experts[0].parameters()))
        steps, scales, weights = [], [trainer.engine.loss_scale], [_digests(trainer)]
        for step in trainer.steps_until(config.steps):
            steps.append(step)
            scales.append(trainer.engine.loss_scale)
            weights.append(_digests(trainer))
    seen = {
        "steps": steps,
        "loss_scales": scales,
        "weights": weights,
        "calls": recorder.calls,
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "parameters": sum(each.numel() for each in trainer.engine.stage.parameters()),
    }
    Path(folder, f"{place.rank}.pickle").write_bytes(pickle.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
