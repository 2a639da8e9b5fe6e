"""Prints what the trainer would, without training. FAULTS maps a micro-batch size to a fault."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path


def flag(name):
    return sys.argv[-sys.argv[::-1].index(f"--{name}")]  # its last value


def emit(event, **fields):
    if rank == 0 or is_alone:
        print("[trials]", json.dumps({"event": event, **fields}))


def meet():
    """As in a real run, rank 0 takes no step until all have started."""
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if rank == 0:
        with socket.create_server(address) as server:
            for _ in range(last):
                server.accept()
    while rank and socket.socket().connect_ex(address):
        time.sleep(0.05)


rank, last = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
is_alone = "--fake-process-group" in sys.argv
mp, pp, mbs, gbs = (int(flag(name)) for name in ("mp", "pp", "mbs", "gbs"))
fault = json.loads(os.environ.get("FAULTS", "{}")).get(str(mbs))
seen = {
    "pid": os.getpid(),
    "argv": sys.argv[1:],
    "env": {k: v for k, v in os.environ.items() if k.startswith(("RAY_", "TEST_", "CUDA_VIS"))},
    "rank": rank,
    "node": os.environ.get("SLURMD_NODENAME") or os.environ.get("TEST_NODE"),
    "gpu": os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"]) :][:1],
    "slurm": {k: v for k, v in os.environ.items() if k.startswith("SLURM_")},
    "port": os.environ["MASTER_PORT"],
    "local_rank": int(os.environ["LOCAL_RANK"]),
    "deepspeed": json.loads(Path(flag("deepspeed-config")).read_text()),
}
if fault == "daemon":
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    seen["daemon"] = subprocess.Popen(sleeper, start_new_session=True).pid
if "--only-say" in sys.argv:  # srun splits longer lines
    seen = {name: seen[name] for name in ("rank", "node", "local_rank", "gpu")}
os.write(1, f"seen {json.dumps(seen)}\n".encode())  # in one piece, as ranks may share a stream
if "--only-say" in sys.argv:
    sys.exit(0)
if not is_alone:
    meet()

if fault == "compiling":
    build = Path(os.environ["TORCH_EXTENSIONS_DIR"], "ours")
    build.mkdir()
    (build / "build.ninja").touch()
    os.open(build / "lock", os.O_CREAT | os.O_EXCL)  # as torch's FileBaton does
if fault in ("stuck_starting", "compiling"):
    time.sleep(600)
emit("start")
if fault == "no_steps":
    sys.exit(0)
if fault in ("crash", "killed", "terminated", "silent", "stuck_in_step", "bad_import"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if rank == 0:
        print("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer")
    if rank == last and fault != "stuck_in_step":
        time.sleep(0.5)
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "terminated":
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
        if fault == "silent":
            sys.exit(3)
        if fault == "bad_import":
            import transformer_engine  # noqa: F401
        raise ValueError("the real cause")
    time.sleep(600)

zero, dp = int(flag("zero")), int(flag("dp"))
layers_held = 1 if flag("recompute") == "full" else 8
peak_mib = 52_000 / (mp * pp) * (1 + 3 / (dp if zero else 1)) + 4000 * mbs * layers_held / mp
if fault == "oom" or (peak_mib > 15_884 and "FAULTS" not in os.environ):
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.")
peak_mib = min(peak_mib, 1000) if "FAULTS" in os.environ else peak_mib
whole = gbs // (dp * mbs)
counts = (
    [int(n) for n in flag("short-steps").split(",")] if "--short-steps" in sys.argv else [whole]
)
each_s = dp * mbs / 100 * (1 + mp / 20 + pp / 50 + 0.3 / mbs)
figures = {"loss": 7, "mem_alloc_mib": peak_mib, "mem_reserved_mib": peak_mib + 100}
emit("step", step=0, step_s=0.001, micro_batches=whole, warmup=False, skipped=True, **figures)
for step in range(1, int(flag("steps")) + 1):
    warmup, count = step <= int(flag("warmup-steps")), counts[(step - 1) % len(counts)]
    step_s = (0.25 + count * each_s) * (9 if warmup else 1)
    if fault == "flood" and rank == 0:
        sys.stdout.write("".join(f"loading sample {n} {'.' * 70}\n" for n in range(100_000)))
    emit(
        "step",
        step=step,
        step_s=step_s,
        micro_batches=count,
        warmup=warmup,
        skipped=False,
        **figures,
    )
    if fault == "endless" and step == int(flag("steps")):
        time.sleep(600)
