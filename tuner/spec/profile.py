"""Hardware profiles: what a device and its links can do."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval
from pydantic import BeforeValidator

import search_spaces
from tuner.errors import InputError, suggest
from tuner.spec.document import read_document
from tuner.spec.fields import Count, Frozen, Mebibytes, Precision, Version, lower
from tuner.spec.validation import validated

DeviceKind = Literal["cuda", "cpu"]
FALLBACK_PROFILE = "a100-80g"  # for what is not known of a device
_USUAL_MIB = 81_000  # for a device that comes in several sizes, where none is given
Rate = Annotated[float, Interval(ge=1e-6, le=1e9)]


class Profile(Frozen):
    """A device and its links. Rates are what a large operation reaches, not the data sheet's."""

    version: Version = 1
    name: str
    device: str = ""  # a part of the name that the driver reports
    kind: Annotated[DeviceKind, BeforeValidator(lower)] = "cuda"
    memory: Mebibytes | None = None
    precision: Annotated[Precision, BeforeValidator(lower)] = "bf16"
    gpus_per_node: Count = 8
    link_domain: Count | None = None  # the GPUs that the fast links join, if more than a node's
    peak_tflops: Rate | None = None  # the data sheet's, for MFU
    matmul_tflops: Rate  # in half precision
    fp32_tflops: Rate | None = None
    fp8_gain: Rate = 2  # over half precision; 1 where it has no fp8
    memory_gb_s: Rate
    link_gb_s: Rate  # an all-reduce's bus bandwidth inside a node
    link_latency_us: Rate = 5  # for one hop
    network_gb_s: Rate  # for each GPU, when all of a node's send at once
    network_latency_us: Rate = 15

    def flops(self, precision: str) -> float:
        """The FLOPs a second that a large matmul reaches in this precision."""
        if precision == "fp32":
            return 1e12 * (self.fp32_tflops or self.matmul_tflops / 8)
        return 1e12 * self.matmul_tflops


@cache
def profiles() -> dict[str, Profile]:
    """The hardware profiles that ship with tune, by name."""
    folder = Path(search_spaces.__file__).with_name("hardware")
    return {path.stem: _read(path) for path in sorted(folder.glob("*.yaml"))}


def load_profile(source: str) -> Profile:
    """Loads the profile that `--hardware` gives: by its name, a device's (`H100`) or a file."""
    known = profiles()
    if source.lower() in known:
        return known[source.lower()]
    if Path(source).is_file():
        return _read(Path(source))
    alike = [name for name in known if name.partition("-")[0] == source.lower()]
    if len(alike) == 1 or source.lower() == "h100":  # that of 96 GB is rare
        return known[alike[0]]
    hint = f"Choose from: {', '.join(alike)}." if alike else suggest(source.lower(), known)
    raise InputError(f"--hardware: {source!r} is neither a profile nor a file. {hint}")


@cache
def profile_of(device: str, memory_mib: float | None) -> Profile | None:
    """The profile for a device as a driver or a table names it: of several, the nearest in size."""

    def is_named(profile: Profile) -> bool:
        words = r"[\s_-]*".join(map(re.escape, profile.device.split()))
        return re.search(rf"(?<![\dg]){words}(?![\dgs])", device, re.IGNORECASE) is not None

    if device.lower() in profiles():
        return profiles()[device.lower()]
    named = [profile for profile in profiles().values() if is_named(profile)]
    wanted_mib = memory_mib or _USUAL_MIB
    return min(named, key=lambda each: abs((each.memory or 0) - wanted_mib), default=None)


def _read(path: Path) -> Profile:
    document = read_document(path, example="matmul_tflops: 260")
    content = document.content
    if (parent := content.pop("extends", None)) is not None:
        if not isinstance(parent, str) or parent.lower() not in profiles():
            hint = suggest(str(parent).lower(), profiles())
            raise document.error(document.lines["extends",], f"extends: no such profile. {hint}")
        content = profiles()[parent.lower()].model_dump(exclude={"name"}) | content
    return validated(Profile, {"name": path.stem} | content, [document])
