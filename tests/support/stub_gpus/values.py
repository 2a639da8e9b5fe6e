"""Values for the tensors of stub GPUs, whose kernels write none."""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
_LARGEST_COPY = 2**20  # as in runtime.c


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    # By way of the whole span, because making a tensor dense would take a kernel.
    last = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    span = value.as_strided((last + 1 if value.numel() else 0,), (1,))
    return span.cpu().as_strided(value.shape, value.stride())


def _shapes_only(func, args, kwargs):
    """For cuDNN, which has no stub. Later releases of torch choose its attention on an H100."""

    def moved(tensors, device):
        def empty(like):
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

        return tree_map_only(torch.Tensor, empty, tensors)

    return moved(func(*moved(args, "meta"), **moved(kwargs, "meta")), args[0].device)


def _is_integer(tensor):
    return tensor.dtype == torch.int64


class Values(TorchDispatchMode):
    """Each operator runs on the GPU, with all its checks. The CPU then fills in its integers, on
    which sizes depend. Other results are 0, and not what their memory last held."""

    is_computed = staticmethod(_is_integer)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_cudnn = "cudnn" in func.__name__
        result = _shapes_only(func, args, kwargs) if is_cudnn else func(*args, **kwargs)
        if func is torch.ops.c10d.alltoall_base_.default and _is_integer(args[0]):
            args[0].copy_(args[1])  # as if each peer had sent what this rank did
        if func.namespace != "aten" or func.is_view or func._schema.is_mutable:
            return result
        if func is aten._unsafe_view.default:
            return result
        inputs = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_cuda]
        if func is aten._to_copy.default and not (
            inputs[0].is_cuda and outputs
        ):  # to or from the host
            return result
        if (
            outputs
            and all(map(self.is_computed, inputs + outputs))
            and "empty" not in func.__name__
        ):
            values = func(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
            return tree_map(lambda value: value.to(outputs[0].device), values)
        for output in outputs:
            memory = output.untyped_storage()
            if memory.nbytes() <= _LARGEST_COPY:
                ctypes.memset(memory.data_ptr(), 0, memory.nbytes())
        if func is aten.topk.default:
            result[1].copy_(torch.arange(args[1]).expand_as(result[1]).contiguous())
        return result


class AllValues(Values):
    """For a few small operators that the CPU has too."""

    is_computed = staticmethod(torch.is_tensor)
