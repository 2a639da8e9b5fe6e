"""The caches that a held job really writes, as they make its next launch fast."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
# Each cache's variable, and its default folder.
_ALWAYS = {
    "HF_HUB_CACHE": "{hf}/hub",
    "HF_DATASETS_CACHE": "{hf}/datasets",
    "HF_MODULES_CACHE": "{hf}/modules",
    "HF_XET_CACHE": "{hf}/xet",
    "TORCH_EXTENSIONS_DIR": "{xdg}/torch_extensions",
    INDUCTOR: "{inductor}",
    "TRITON_CACHE_DIR": "{triton}/.triton",
    "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
    "": "{torch}/hub",
}
_IF_IN_USE = {
    "HUGGINGFACE_HUB_CACHE": "",
    "TRANSFORMERS_CACHE": "",
    "HF_METRICS_CACHE": "{hf}/metrics",
    "PYTORCH_KERNEL_CACHE_PATH": "{xdg}/torch/kernels",
    "MODELSCOPE_CACHE": "{xdg}/modelscope",
    "UV_CACHE_DIR": "{xdg}/uv",
}


def usual_caches(env: Mapping[str, str]) -> Iterator[str]:
    """The caches of compilers, of datasets and of the hubs, under these variables."""
    xdg = env.get("XDG_CACHE_HOME") or "~/.cache"
    homes = {
        "xdg": xdg,
        "hf": env.get("HF_HOME") or f"{xdg}/huggingface",
        "torch": env.get("TORCH_HOME") or f"{xdg}/torch",
        "triton": env.get("TRITON_HOME") or "~",
        "inductor": inductors(),
    }
    for variable, default in {**_ALWAYS, **_IF_IN_USE}.items():
        folder = os.path.expandvars(env.get(variable) or default.format(**homes))
        if folder and (variable in _ALWAYS or os.access(os.path.expanduser(folder), os.F_OK)):  # noqa: PTH111
            yield folder


def inductors() -> str:
    """Where torch.compile keeps its cache unless it is told otherwise."""
    import getpass

    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return str(Path(tempfile.gettempdir(), f"torchinductor_{user}"))
