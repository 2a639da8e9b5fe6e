"""Prints what the trainer would, without training. FAULTS maps a micro-batch size to a fault."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def flag(name):
    return sys.argv[sys.argv.index(f"--{name}") + 1]


def emit(event, **fields):
    if rank == 0:
        print("[trials]", json.dumps({"event": event, **fields}))


rank, last = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
mp, pp, mbs, gbs = (int(flag(name)) for name in ("mp", "pp", "mbs", "gbs"))
fault = json.loads(os.environ.get("FAULTS", "{}")).get(str(mbs))
seen = {
    "pid": os.getpid(),
    "argv": sys.argv[1:],
    "env": {k: v for k, v in os.environ.items() if k.startswith(("RAY_", "TEST_", "CUDA_VIS"))},
    "port": os.environ["MASTER_PORT"],
    "local_rank": int(os.environ["LOCAL_RANK"]),
    "deepspeed": json.loads(Path(flag("deepspeed-config")).read_text()),
}
if fault == "daemon":
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    seen["daemon"] = subprocess.Popen(sleeper, start_new_session=True).pid
print("seen", json.dumps(seen))

if fault == "stuck_starting":
    time.sleep(600)
emit("start")
if fault == "no_steps":
    sys.exit(0)
if fault in ("crash", "killed", "silent", "stuck_in_step", "bad_import"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if rank == 0:
        print("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer")
    if rank == last and fault != "stuck_in_step":
        time.sleep(0.5)
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "silent":
            sys.exit(3)
        if fault == "bad_import":
            import transformer_engine  # noqa: F401
        raise ValueError("the real cause")
    time.sleep(600)

peak_mib = 200_000 / (mp * pp) + 500 * mbs
if fault == "oom" or (peak_mib > 16384 and "FAULTS" not in os.environ):
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.")
step_s = gbs / 100 * (1 + mp / 20 + pp / 50 + 0.3 / mbs)
emit("step", step=0, step_s=0.001, loss=None, warmup=False, skipped=True)
for step in range(1, int(flag("steps")) + 1):
    warmup = step <= int(flag("warmup-steps"))
    emit(
        "step",
        step=step,
        step_s=step_s * (9 if warmup else 1),
        loss=7,
        warmup=warmup,
        skipped=False,
    )
emit("result", mem_alloc_mib=peak_mib, mem_reserved_mib=peak_mib + 100)
