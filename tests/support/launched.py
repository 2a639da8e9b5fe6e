"""A trial's launch on two CPU ranks, with no Ray, and the steps in its log."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support.commands import Reading, write
from tuner.adapters.registry import trainer_of
from tuner.logs.lines import Lines
from tuner.logs.readings import Step
from tuner.spec.job import Request
from tuner.study.judging import assumed_job


def job_of(command):
    write({"spec.yaml": "trial: {steps: 3, max_steps: 3}"})
    spec = Reading.of(command, gpus=2, source="spec.yaml").spec
    return Reading(assumed_job(Request(spec=spec, gpus=2, device="cpu")))


def ranks_logs(launch):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        launch.write_files(folder, os.environ)
        with socket.create_server(("127.0.0.1", 0)) as free:
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        env = {**os.environ, **launch.chosen_env, **launch.hook_env(folder, os.environ), **env}
        ranks = []
        for rank in "01":
            log = stack.enter_context((folder / f"{rank}.log").open("w"))
            words = launch.spelled(folder, sys.executable, rank)
            own = env | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(subprocess.Popen(words, env=own, stdout=log, stderr=log))
            stack.callback(ranks[-1].kill)
        statuses = [rank.wait(300) for rank in ranks]
        texts = [(folder / f"{rank}.log").read_bytes() for rank in "01"]
        assert statuses == [0, 0], b"".join(texts).decode()
        return [list(Lines().feed(text)) for text in texts]


def steps_in(job, lines):
    reader = trainer_of(job.spec).reader(job.spec)
    return [each for line in lines for each in reader.read(line) if isinstance(each, Step)]
