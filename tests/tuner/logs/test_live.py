"""What a running trial learns from each trainer's own lines."""

import pytest

from tuner.logs.formats.deepspeed import DeepSpeedLog
from tuner.logs.formats.huggingface import HuggingFaceLog
from tuner.logs.formats.megatron import MegatronLog
from tuner.logs.formats.swift import SwiftMegatronLog
from tuner.logs.formats.torchtitan import TorchtitanLog
from tuner.logs.readings import Fact, Peak, Started, Step


def read(reader, *lines):
    return [each for line in lines for each in reader.read(line)]


def test_trainers_steps_follow_its_training_bar_and_not_its_evaluations():
    assert read(
        HuggingFaceLog(),
        "  Total train batch size (w. parallel, distributed & accumulation) = 1,024",
        "***** Running training *****",
        "[rank0]:  1%|#  | 5/500 [01:00<20:00, 12.00s/it]",
        " 50%|#  | 1/2 [00:01<00:01,  1.50it/s]",
        "[deepspeed] OVERFLOW! Skipping step.",
        "{'loss': 2.5, 'grad_norm': 1.0}",
        "{'train_runtime': 360.0, 'train_steps_per_second': 0.08, 'train_loss': 2.0}",
    ) == [Fact("gbs", 1024), Started(), Step(5, 12, 2.5, is_applied=False, grad_norm=1)]


def test_ms_swifts_running_mean_gives_each_steps_time_once():
    line = "{{'loss': 2.5, 'iteration': '{}/9', 'memory(GiB)': 2.0, 'train_speed(s/it)': {}}}"
    found = read(SwiftMegatronLog(), line.format(1, 10), line.format(1, 10), line.format(2, 6))
    assert found == [Peak(None, 2048), Step(1, 10, 2.5), Peak(None, 2048), Step(2, 2, 2.5)]


def test_deepspeeds_pipeline_engine_gives_its_batch_and_its_skipped_steps():
    line = "steps: 10 loss: 2.5000 iter time (s): 0.500 samples/sec: 64.000"
    found = read(DeepSpeedLog(), "step=10, skipped=1, lr=[0.1]", line)
    assert found == [Fact("gbs", 32), Step(10, 0.5, 2.5, is_applied=False)]


@pytest.mark.parametrize(
    "mesh",
    [
        "Building device mesh with parallelism: pp=1, dp_replicate=2, dp_shard=2, tp=2, etp=1",
        "Building 3-D device mesh with ['dp_replicate', 'dp_shard', 'tp'], [2, 2, 2]",
    ],
)
def test_torchtitans_mesh(mesh):
    sizes = {fact.column: fact.value for fact in read(TorchtitanLog(), mesh)}
    assert sizes == {"dp": 4, "mp": 2, "pp": 1, "cp": 1, "gpus": 8}


def test_megatrons_arguments():
    listed = {"num_layers": 24, "bf16": True, "fp16": False, "sequence_parallel": False}
    listed["virtual_pipeline_model_parallel_size"] = None
    found = read(MegatronLog(), *(f"  {name} ...... {value}" for name, value in listed.items()))
    assert found == [
        Fact("layers", 24),
        Fact("precision", "bf16"),
        Fact("sequence_parallel", False),
    ]
