"""`python -m trials.survey DEVICE STORE`: describe and time this rank's device and its links."""

import hashlib
import sys
from dataclasses import asdict
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

import torch.distributed as dist

from trials.devices import open_device
from trials.rates import measure_rates
from trials.rendezvous import Place, join
from trials.report import emit, run_to_exit


def main() -> None:
    kind, local_store = sys.argv[1:]
    place = Place.from_environment()
    device = open_device("cpu" if kind == "cpu" else "cuda", place.local_rank)
    join(place, device.backend, timedelta(minutes=30), Path(local_store))
    rates = measure_rates(device, place)
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    emit(
        "survey",
        device=device.name,
        memory_mib=device.memory_mib,
        precision=device.default_precision,
        software={
            "torch": version("torch"),
            "deepspeed": version("deepspeed"),
            "trials": hashlib.sha256(source).hexdigest()[:12],
        },
        context_mib=device.context_mib(),
        rates=asdict(rates),
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    run_to_exit(main)
