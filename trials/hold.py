"""`python -m trials.hold DEVICE MIB`: local rank n fills (n + 1) x MIB of its device, says what
torch sees, and waits to be ended. `tune doctor --deep` meanwhile reads the device from outside."""

import signal
import sys

import torch

from trials.devices import open_device
from trials.devices.base import MIB
from trials.rendezvous import Place
from trials.report import emit, run_to_exit


def main() -> None:
    kind, share_mib = sys.argv[1:]
    local_rank = Place.from_environment().local_rank
    device = open_device("cpu" if kind == "cpu" else "cuda", local_rank)
    size = (local_rank + 1) * int(share_mib) * MIB
    held = torch.ones(size, dtype=torch.uint8, device=device.torch_device)
    device.synchronize()
    used_mib = device.context_mib() + device.peak().reserved_mib
    # This module does not import the preload, so only a parent can have.
    emit("hold", used_mib=used_mib, is_forked="trials.preload" in sys.modules)
    signal.pause()
    del held


if __name__ == "__main__":
    run_to_exit(main)
