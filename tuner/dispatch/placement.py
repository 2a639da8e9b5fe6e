"""How many ranks go on each node."""

import os
from collections import Counter
from collections.abc import Sequence

from tuner.dispatch.cluster import RESOURCE, Cluster
from tuner.errors import InputError
from tuner.spec.job import Request


def ranks_per_node(request: Request, cluster: Cluster) -> int:
    """The same number on each node, on as few nodes as can be."""
    gpus, asked = request.gpus, request.gpus_per_node
    for each in [asked] if asked else range(max(cluster.devices, default=0), 0, -1):
        if gpus % each == 0 and sum(count >= each for count in cluster.devices) >= gpus // each:
            return each
    raise InputError(_shortage(request, cluster))


def gangs_that_fit(devices: Sequence[int], each: int, nodes: int) -> int:
    """Each takes `each` devices on `nodes` different nodes."""
    seats = [count // each for count in devices]
    gangs = sum(seats) // nodes
    while sum(min(count, gangs) for count in seats) < gangs * nodes:
        gangs -= 1
    return gangs


def _shortage(request: Request, cluster: Cluster) -> str:
    unit, total = RESOURCE[request.device], sum(cluster.devices)
    wanted = f"--gpus {request.gpus}"
    if request.gpus_per_node:
        wanted += f" with --gpus-per-node {request.gpus_per_node}"
    if cluster.name:
        shapes = sorted(Counter(cluster.devices).items(), reverse=True)
        nodes = ", ".join(f"{nodes} with {count}" for count, nodes in shapes)
        found = f"{cluster.name} has {total} {unit}s (nodes: {nodes})"
    elif request.device == "cpu":
        found = f"this machine takes at most {total} CPU ranks"
    else:
        found = f"this machine has {total or 'no'} GPUs"
        if request.gpu_ids:
            found += f" among those that the command chooses ({','.join(request.gpu_ids)})"
        elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            found += f" (CUDA_VISIBLE_DEVICES={visible!r})"
    fixes = ["use a Ray cluster that has enough: --address HOST:PORT"]
    if total >= request.gpus:
        fixes.insert(0, "choose numbers that put the same count of ranks on each node")
    elif total:
        fixes.insert(0, f"ask for fewer: --gpus {total}")
    if request.device == "cuda":
        fixes.append("try the search with no GPU: tune run gpt-tiny --gpus 4 --device cpu")
    return "\n".join([f"{wanted} cannot be placed: {found}. You can:", *(f"  {f}" for f in fixes)])
