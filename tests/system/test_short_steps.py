"""Short steps of real trainers on two CPU ranks, beside whole ones of the same layout.

All samples are the same, so a step that is averaged correctly has the whole step's loss and norm.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

from docs.examples.fine_tuning.prepare import write_model_and_data
from tests.support.commands import Reading, write
from tests.support.fine_tuning import write_titan_data
from tests.support.ranks import ROOT
from tuner.importers.logged_run import read_run
from tuner.logs.lines import Lines
from tuner.logs.readings import Step
from tuner.spec.job import Request
from tuner.study.judging import assumed_job
from tuner.trainers.registry import trainer_of

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not find_spec("torchtitan"), reason="needs the `system` extra"),
]
TRAINERS = ROOT / "tests/support/trainers"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))


def job_of(command):
    write({"spec.yaml": "trial: {steps: 3, max_steps: 3}"})
    spec = Reading.of(command, gpus=2, source="spec.yaml").spec
    return Reading(assumed_job(Request(spec=spec, gpus=2, device="cpu")))


def last_ranks_log(launch):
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
        statuses, text = [rank.wait(300) for rank in ranks], (folder / "1.log").read_bytes()
        assert statuses == [0, 0], text.decode()
        return list(Lines().feed(text))


def steps_in(job, lines):
    reader = trainer_of(job.spec).reader(job.spec)
    return [each for line in lines for each in reader.read(line) if isinstance(each, Step)]


def hf_job(options="", env="", samples=80):
    """Its epoch has two steps of 16 micro-batches and one of 8."""
    write_model_and_data(Path())
    write({"data/train.jsonl": (json.dumps({"text": "w5 w6 w7 w8 w9"}) + "\n") * samples})
    script = (TRAINERS / "hf_causal.py").read_text()
    write({"train.py": f"import deepspeed\ndeepspeed.ops.__compatible_ops__ = {{}}\n{script}"})
    return job_of(
        f"{env} torchrun --nproc-per-node 2 train.py --model_name_or_path model --output_dir mine"
        " --per_device_train_batch_size 1 --gradient_accumulation_steps 16"
        f" --learning_rate 1e-3 --lr_scheduler_type constant {options}"
    )


FSDP2 = "ACCELERATE_USE_FSDP=true FSDP_VERSION=2 FSDP_AUTO_WRAP_POLICY=TRANSFORMER_BASED_WRAP"


@pytest.mark.parametrize("engine", ["ddp", "fsdp", 1, 2, 3])
def test_the_trainers_short_steps_train_as_whole_ones_across_epochs(engine):
    zero = {"stage": engine, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    write({"ds.json": json.dumps({"zero_optimization": zero})})
    job = hf_job("--deepspeed ds.json" * isinstance(engine, int), FSDP2 * (engine == "fsdp"))
    lines = last_ranks_log(job.launch("search"))
    short, whole = steps_in(job, lines), steps_in(job, last_ranks_log(job.launch("confirm")))
    assert any("weights are DTensor" in line for line in lines) == (engine == "fsdp")
    assert [step.micro_batches for step in short] == [4, 4, 4, 1, 4, 1, 4, 1]
    assert [step.micro_batches for step in whole] == [None] * 5
    assert whole[-1].rank_loss < 0.95 * whole[0].rank_loss
    for name in ("rank_loss", "grad_norm", "rank_tokens"):
        wanted = [getattr(step, name) for step in whole]
        assert [getattr(step, name) for step in short[:5]] == pytest.approx(wanted, rel=1e-3)
    assert read_run(lines).is_extrapolated


def test_a_trainer_that_counts_its_own_micro_batches_runs_whole_steps_and_says_so():
    job = hf_job(samples=640)
    own = (
        "class Rollouts(transformers.Trainer):\n"
        "    def size(self):\n"
        "        return self.args.gradient_accumulation_steps\n"
        "trainer = Rollouts("
    )
    write(
        {"train.py": Path("train.py").read_text().replace("trainer = transformers.Trainer(", own)}
    )
    lines = last_ranks_log(job.launch("search"))
    assert {step.micro_batches for step in steps_in(job, lines)} == {16}
    assert any("whole steps, as Rollouts counts its micro-batches" in line for line in lines)


TITAN = """
[model]
hf_assets_path = "words"
[training]
dataset_path = "corpus"
seq_len = 32
local_batch_size = 1
global_batch_size = 32
mixed_precision_param = "float32"
[debug]
seed = 0
[lr_scheduler]
warmup_steps = 1
decay_ratio = 0.0
[activation_checkpoint]
mode = "none"
"""


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        ({"pp": 2, "interleave": 2}, [6, 32, 6, 2, 6, 2, 6, 2]),
    ],
)
def test_torchtitans_short_steps_train_as_whole_ones(values, counts):
    write_titan_data(Path())
    # With its two marks, a text fills a sample of 32 tokens and their next one.
    text = " ".join(f"w{n}" for n in range(3, 36))
    write({"corpus/train.json": (json.dumps({"text": text}) + "\n") * 500, "t.toml": TITAN})
    shutil.copy(TRAINERS / "titan_on_cpu.py", "train.py")
    job = job_of("torchrun --nproc-per-node 2 train.py --job.config_file t.toml")
    lines, whole_lines = (
        last_ranks_log(job.launch(purpose, mbs=1, recompute="none", **values))
        for purpose in ("search", "confirm")
    )
    short, whole = steps_in(job, lines), steps_in(job, whole_lines)
    assert [step.micro_batches for step in short] == counts
    assert [step.micro_batches for step in whole] == [None] * 5
    assert whole[-1].loss < 0.9 * whole[0].loss
    assert [step.loss for step in short[:5]] == pytest.approx([s.loss for s in whole], rel=1e-3)
    # This release's pipelines sum the gradient, and do not divide it by the step's tokens.
    shares = [count / 32 if "pp" in values else 1 for count in counts]
    norms = [step.grad_norm * share for step, share in zip(whole, shares, strict=False)]
    assert [step.grad_norm for step in short[:5]] == pytest.approx(norms, rel=1e-2)
    assert read_run(lines).is_extrapolated
