"""The probe in a real Trainer: its answer, and its steps on two ranks beside the Trainer's log."""

import json
import sys
from contextlib import closing
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from docs.examples.fine_tuning.prepare import write_model_and_data
from tests.support.commands import Reading, write
from tests.support.launched import job_of, lines_of, on_two_ranks, steps_in
from tests.support.ranks import ROOT, Ranks
from tuner.spec.schema import CHUNKS_LOSS

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs the `system` extra"),
]
SCRIPT = ROOT / "tests/support/trainers/hf_causal.py"
FSDP2 = "ACCELERATE_USE_FSDP=true FSDP_VERSION=2 FSDP_AUTO_WRAP_POLICY=TRANSFORMER_BASED_WRAP"
NO_BUILDS = "import deepspeed\ndeepspeed.ops.__compatible_ops__ = {}\n"
# With no data to evaluate on, an evaluation would fail.
MEDDLER = """
class Meddler(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_log = control.should_save = control.should_evaluate = True

    def on_epoch_end(self, args, state, control, **_):
        control.should_save = control.should_evaluate = True

    def on_save(self, *_, **__):
        raise SystemExit("it saved")

    def on_log(self, *_, logs, **__):
        print("\\nlogged", json.dumps(logs), flush=True)

trainer.add_callback(Meddler())
try:
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    write_model_and_data(Path())


def test_the_switches_are_those_that_the_installation_has():
    write({"train.py": SCRIPT.read_text(), "liger_kernel.py": ""})
    command = f"{sys.executable} train.py --model_name_or_path model --output_dir mine"
    said = []
    knobs = Reading.of(command, asking=said.append, switches="all").spec.knobs
    assert len(said) == 1, said
    assert True in knobs.liger
    assert (2 in knobs.recompute_every) == (not version("transformers").startswith("4."))


LORA_ON_THE_HEAD = """import peft
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "lm_head"]))
model.get_base_model().accepts_loss_kwargs = False
arguments.auto_find_batch_size = True
import torch
torch.set_float32_matmul_precision("high")
"""


def test_what_the_script_does_in_code_decides_the_switches_and_the_notices():
    load = "transformers.AutoModelForCausalLM.from_pretrained(data.model_name_or_path)"
    script = SCRIPT.read_text().replace(load, "model")
    script = script.replace("trainer = ", f"model = {load}\n{LORA_ON_THE_HEAD}trainer = ")
    write({"train.py": script, "liger_kernel.py": "", "spec.yaml": "knobs: {compile: true}"})
    command = f"{sys.executable} train.py --model_name_or_path model --output_dir mine"
    job = Reading.of(command, asking=print, switches="all", source="spec.yaml")
    assert job.spec.knobs.liger == (False,)
    assert "mbs changes the objective" in job.said
    assert "auto_find_batch_size is on" in job.said
    assert not job.flags(mbs=1).has("tf32")


def test_trls_sft_takes_liger_and_is_known_to_chunk_its_loss():
    write({"site/liger_kernel.py": ""})
    command = "PYTHONPATH=site trl sft --model_name_or_path model --dataset_name data"
    job = Reading.of(f"{command} --output_dir mine", gpus=1, asking=print, switches="all")
    assert job.spec.knobs.liger == (False, True)
    assert CHUNKS_LOSS in job.spec.command.features
    assert "mbs changes the objective" not in job.said


@pytest.mark.parametrize("in_code", [False, True])
def test_compile_is_really_off_or_the_trial_ends(in_code):
    own = 'arguments.torch_compile_backend = "eager"\n' * in_code
    write({"train.py": SCRIPT.read_text().replace("tokenizer = ", f"{own}tokenizer = ")})
    job = job_of(
        "ACCELERATE_DYNAMO_BACKEND=EAGER torchrun --nproc-per-node 2 train.py --output_dir mine"
        " --model_name_or_path model --torch_compile_backend eager"
    )
    knobs = job.spec.knobs.model_copy(update={"compile": (False,)})
    launch = job.with_spec(job.spec.model_copy(update={"knobs": knobs})).launch("search", mbs=1)
    with closing(Ranks(**launch.chosen_env, GLOO_SOCKET_IFNAME="lo")) as ranks:
        ended = ranks.run(2, launch, timeout_s=300)
    assert ("it has compile on, and off was asked for" in ended.text) == in_code
    assert any(ended.statuses.values()) == in_code, ended.text


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "deepspeed"])
def test_each_step_has_the_trainers_own_loss_and_norm_and_none_saves(engine):
    # An epoch has two steps, and each micro-batch has padding.
    texts = [" ".join(f"w{30 + n}" for n in range(length)) for length in range(3, 19)]
    zero = {"stage": 2, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    script = SCRIPT.read_text().replace("try:\n", MEDDLER)
    write(
        {
            "data/train.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in texts),
            "ds.json": json.dumps({"zero_optimization": zero}),
            "train.py": NO_BUILDS * (engine == "deepspeed") + script,
        }
    )
    job = job_of(
        f"{FSDP2 * (engine == 'fsdp')} torchrun --nproc-per-node 2 train.py --output_dir mine"
        " --model_name_or_path model --per_device_train_batch_size 2"
        f" --gradient_accumulation_steps 2 {'--deepspeed ds.json' * (engine == 'deepspeed')}"
    )
    ended = on_two_ranks(job.launch("search"))
    assert ("weights are DTensor" in ended.logs[0]) == (engine == "fsdp")
    steps = list(zip(steps_in(job, ended, 0), steps_in(job, ended, 1), strict=True))
    assert [(a.number, b.number, a.is_applied) for a, b in steps] == [
        (number, number, True) for number in range(1, 6)
    ]
    logged = [json.loads(line[7:]) for line in lines_of(ended, 0) if line.startswith("logged ")]
    for (a, b), record in zip(steps[:-1], logged, strict=True):  # the last step ends the process
        assert (a.rank_loss + b.rank_loss) / 2 == pytest.approx(record["loss"], abs=1e-3)
        assert a.grad_norm == b.grad_norm == pytest.approx(record["grad_norm"])
    tokens = sum(step.rank_tokens for pair in steps[:2] for step in pair)
    assert tokens == sum(len(text.split()) for text in texts)
