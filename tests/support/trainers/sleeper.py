"""A trainer that sleeps: `sleeper.py MBS STEPS STEP_S [FAULT]`. It is fastest at mbs 1."""

import json
import os
import socket
import sys
import time
from pathlib import Path

mbs, steps, step_s, fault = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4:]
node = os.environ.get("SLURMD_NODENAME")
seen = {"pid": os.getpid(), "node": node, "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}
print("seen", json.dumps(seen | {"at": time.time()}))
if fault == ["port"] and not Path("taken").exists():
    Path("taken").touch()
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    both = socket.create_server(address), socket.create_server(address)
if fault == ["bad-node"]:
    if not Path("bad").exists():
        Path("bad").write_text(node)
    if Path("bad").read_text() == node:
        sys.exit("RuntimeError: CUDA error: uncorrectable ECC error encountered")
for _ in range(steps):
    time.sleep(step_s)
    while Path("hold").exists():
        time.sleep(0.05)
    print("[tune]", json.dumps({"step_s": step_s * (1.2 - 0.2 / mbs)}))
