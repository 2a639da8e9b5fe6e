"""Settings that are plainly slow, and can be named before any launch."""

import os
from collections.abc import Iterator

from tuner.spec.schema import UNWATCHED, Spec

_OFF = ("", "0", "false", "off")
_OF_LINKS = {
    "NCCL_IB_DISABLE": "turns InfiniBand and RoCE off, so nodes talk over TCP",
    "NCCL_P2P_DISABLE": "turns NVLink and P2P off, so GPUs talk through the host",
    "NCCL_SHM_DISABLE": "turns shared memory off, so GPUs with no P2P talk over the network",
}
_OF_DEBUGGING = {
    "CUDA_LAUNCH_BLOCKING": "has the host wait for every kernel",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "allocates every tensor anew",
}


def slow_settings(spec: Spec, gpus: int) -> Iterator[str]:
    """Yields a notice for each. tune keeps them, as a cluster or a job may need them."""
    env = {**os.environ, **spec.env}
    for name, what in {**(_OF_LINKS if gpus > 1 else {}), **_OF_DEBUGGING}.items():
        if env.get(name, "").lower() not in _OFF:
            yield f"{name} {what}, which predictions leave out. Unset it unless you need it"
    if gpus > 1 and env.get("NCCL_NET", "").lower() == "socket":
        yield "NCCL_NET=Socket has nodes talk over TCP. Unset it if they have a faster fabric"
    is_stated = spec.trainer and not spec.command.watched and UNWATCHED not in spec.command.features
    is_large = spec.model is not None and spec.model.parameters > 10**8
    if is_stated and is_large and spec.precision == "fp32":
        yield "The command trains in fp32. On an A100 or later, bf16 is several times as fast"
