"""GPUs for a CUDA build of torch on a machine that has none: the libraries in this folder."""

import os
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

_HERE = Path(__file__).parent
_PACKAGES = Path(find_spec("torch").origin).parents[1]
# The structures must be those of torch's own CUDA. Only Triton's wheel has the crt/ headers.
_HEADERS = ("nvidia/cuda_runtime/include", "nvidia/cu13/include", "triton/backends/nvidia/include")


def has_cuda_build():
    return (_PACKAGES / "torch/lib/libtorch_cuda.so").exists()


def build(folder):
    def compile_to(name, source, *flags):
        command = ["cc", "-shared", "-fPIC", "-O1", "-Wall", f"-Wl,-soname,{name}"]
        subprocess.run([*command, "-o", folder / name, _HERE / source, *flags], check=True)

    compile_to("libcuda.so.1", "driver.c")
    compile_to("libnvidia-ml.so.1", "nvml.c", folder / "libcuda.so.1")
    if has_cuda_build():
        headers = [f"-I{_PACKAGES / each}" for each in _HEADERS]
        compile_to("runtime.so", "runtime.c", *headers, folder / "libcuda.so.1")
    return folder


@dataclass(frozen=True)
class Gpus:
    libraries: Path
    state: Path  # an empty folder
    count: int = 8
    name: str = "NVIDIA H100 80GB HBM3"
    capability: int = 90
    memory_mib: int = 81_000
    driver: str = "580.95.05"
    driver_cuda: int = 13_000
    has_runtime: bool = True  # else torch's own CUDA runtime meets the stub driver
    fault: str = ""  # see has_fault in the sources, and site/sitecustomize.py

    @property
    def env(self):
        has_runtime = self.has_runtime and has_cuda_build()
        settings = {
            "STUB_STATE": self.state,
            "STUB_GPUS": self.count,
            "STUB_NAME": self.name,
            "STUB_CAPABILITY": self.capability,
            "STUB_MIB": self.memory_mib,
            "STUB_DRIVER": self.driver,
            "STUB_DRIVER_CUDA": self.driver_cuda,
            "STUB_FAULT": self.fault,
            "LD_LIBRARY_PATH": self.libraries,
            "LD_PRELOAD": self.libraries / "runtime.so" if has_runtime else "",
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self.count))),
            "TRITON_HOME": self.state,
            "TRITON_CACHE_DIR": self.state / "triton",
        }
        return {name: str(value) for name, value in settings.items()}

    @property
    def env_with_values(self):
        """For `tune` itself, whose own ranks then get the values of values.py."""
        return self.env | {"PYTHONPATH": f"{_HERE / 'site'}:{_HERE.parents[2]}"}

    def occupy(self, gpu, mib):
        """This process then seems to hold that much there."""
        (self.state / f"{gpu}-{os.getpid()}").write_text(str(mib * 2**20))
