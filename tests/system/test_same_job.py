"""The same-job check in real trainers: planted faults, honest layouts, and the worst batch."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.commands import Reading, write
from tests.support.launched import study_on_ranks
from tests.support.ranks import ROOT
from tuner.results.notes import warnings
from tuner.results.sameness import on_the_job
from tuner.spec.job import Request
from tuner.study.judging import assumed_job

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not find_spec("torchtitan"), reason="needs the `system` extra"),
]


def test_every_planted_fault_is_caught_in_bf16_with_no_false_alarm():
    command = [sys.executable, ROOT / "scripts/benchmarks/same_job.py", "--only", "bf16"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("  caught ") >= 12


# Its stand-in for a device holds so many padded tokens. One sample, far into the data, is long.
SCRIPT = """
import time, torch, transformers as T
(args,) = T.HfArgumentParser(T.TrainingArguments).parse_args_into_dataclasses()
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_attention_heads=2)
model = T.LlamaForCausalLM(T.LlamaConfig(**sizes, num_hidden_layers=1))
def device(module, _, named):
    time.sleep(0.03)
    if named["input_ids"].numel() > ROOM:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
model.register_forward_pre_hook(device, with_kwargs=True)
rows = [{"input_ids": [1 + (i + j) % 63 for j in range(100 if i == 999 else 8 + i % 9)]}
        for i in range(1000)]
def pad(batch):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(b["input_ids"]) for b in batch], True)
    return {"input_ids": ids, "labels": ids.where(ids > 0, -100), "attention_mask": ids.sign()}
T.Trainer(model, args, train_dataset=rows, data_collator=pad).train()
"""


def study_of(room, flags=""):
    spec = {"knobs": {"mbs": [1, 2, 4], "recompute": "none"}, "trial": {"max_steps": 3}}
    write({"t.py": SCRIPT.replace("ROOM", room), "s.yaml": json.dumps(spec)})
    command = (
        f"{sys.executable} t.py --output_dir out --train_sampling_strategy sequential {flags}"
        " --per_device_train_batch_size 1 --gradient_accumulation_steps 4"
    )
    spec = Reading.of(command, gpus=1, source="s.yaml", switches="none").spec
    return study_on_ranks(assumed_job(Request(spec=spec, gpus=1, device="cpu", sampler="grid")))


def test_the_winner_has_memory_for_the_longest_sample_and_for_evaluation(own_folder):
    ranking = study_of("(256 if module.training else 800)", "--eval_strategy epoch")
    assert ranking.best.layout.mbs == 2
    (pruned,) = (trial.result for trial in ranking.trials if trial.state == "pruned")
    assert pruned.cause.startswith("on a micro-batch of 4 x 100 tokens")
    said = on_the_job(ranking, ranking.best)
    assert "a micro-batch of 2 x 100 tokens and an evaluation batch of 8" in said
    assert "samples' independence" in said
    # The extra passes leave the training as it is.
    own, best = (trial.result.steps for trial in (ranking.trials[0], ranking.best))
    assert [x.loss for x in best] == pytest.approx([x.loss for x in own], rel=1e-5)


def test_if_the_baseline_cannot_run_the_worst_batch_no_layout_has_to(own_folder):
    ranking = study_of("80")
    assert (ranking.best.layout.mbs, ranking.verdict.speedup.value > 1) == (4, True)
    assert "Your own layout runs out of memory on a micro-batch of 1 x 100" in warnings(ranking)[-1]
