"""`python -m trials.probe DEVICE`: open this rank's device and describe it and the software."""

import hashlib
import sys
from importlib.metadata import version
from pathlib import Path

from trials.devices import open_device
from trials.rendezvous import Place
from trials.report import emit, run_to_exit


def main() -> None:
    local_rank = Place.from_environment().local_rank
    device = open_device("cpu" if sys.argv[1:] == ["cpu"] else "cuda", local_rank)
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    emit(
        "probe",
        device=device.name,
        memory_mib=device.memory_mib,
        precision=device.default_precision,
        software={
            "torch": version("torch"),
            "deepspeed": version("deepspeed"),
            "trials": hashlib.sha256(source).hexdigest()[:12],
        },
    )


if __name__ == "__main__":
    run_to_exit(main)
