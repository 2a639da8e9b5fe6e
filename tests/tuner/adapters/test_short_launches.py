"""Which launches the probe shortens. tests/system runs the real torchtitan."""

from types import SimpleNamespace

import pytest

from tests.support.commands import Reading, write
from tuner.logs.formats.torchtitan import TorchtitanLog
from tuner.logs.readings import Step
from tuner.logs.reports import as_line
from tuner.probe.trainers.torchtitan_short import patch_checkpoints

pytestmark = pytest.mark.usefixtures("own_folder")
RUN = "torchrun --nproc-per-node 8"
TRAINER = f"{RUN} t.py --per_device_train_batch_size 1 --gradient_accumulation_steps 64"
TITAN = f"{RUN} -m torchtitan.train --training.local_batch_size 1 --training.global_batch_size 512"
STEP = "[titan] 2026-01-01 00:00:0{0},000 - step: {0} loss: 7.0 memory: 1.00GiB"


def probed(command, has_probe=True, source=None):
    job = Reading.of(command, source=source).job
    hardware = job.hardware.model_copy(update={"has_probe": has_probe})
    return Reading(job.model_copy(update={"hardware": hardware}))


def is_short(launch):
    return "trainers.torchtitan_short" in launch.probe


def test_only_search_trials_with_the_probe_are_short():
    job = probed(TITAN)
    assert is_short(job.launch("search"))
    assert not is_short(job.launch("confirm"))
    assert job.launch("export").probe is None
    assert not is_short(probed(TITAN, has_probe=False).launch("search"))
    write({"whole.yaml": "trial: {shorten: false}"})
    assert not is_short(probed(TITAN, source="whole.yaml").launch("search"))


def test_the_trainer_runs_whole_steps_even_if_a_spec_asks_for_short_ones():
    write({"short.yaml": "trial: {shorten: true}"})
    job = probed(TRAINER, source="short.yaml")
    assert job.launch("search") == job.launch("confirm")


def test_a_torchtitan_pipeline_is_short_only_if_a_step_fills_it_once():
    job = probed(
        f"{TITAN.replace('size 1', 'size 8')} --parallelism.pipeline_parallel_degree 2",
    )
    assert not is_short(job.launch("search"))
    assert is_short(job.launch("search", pp=2, mbs=2))


def test_a_torchtitan_with_config_functions_runs_whole_steps():
    batch = "--training.num_tokens_per_train_step 4194304"
    job = probed(f"{RUN} -m torchtitan.train --module llama3 --config llama3_8b {batch}")
    assert job.baseline.micro_batches == 64
    assert not is_short(job.launch("search"))


def titan_steps(lines):
    reader = TorchtitanLog()
    return [each for line in lines for each in reader.read(line) if isinstance(each, Step)]


def test_a_torchtitan_step_has_the_count_that_the_probe_gave_for_it():
    said = '[tune] {"event": "short_step", "step": 2, "micro_batches": 4, "mbs": 1}'
    steps = titan_steps([STEP.format(1), said, STEP.format(2), STEP.format(3)])
    assert [(each.number, each.micro_batches) for each in steps] == [(2, 4), (3, None)]


class Titan:
    """What the probe sees of torchtitan's Trainer, with eight micro-batches in a step."""

    parallel_dims = SimpleNamespace(pp_enabled=False)
    step, gradient_accumulation_steps = 2, 8

    def forward_backward_step(self, *, input_dict, labels, global_valid_tokens):
        raise NotImplementedError

    def train_step(self, data):
        return [next(data) for _ in range(self.gradient_accumulation_steps)]


class CountsItsOwnTurns(Titan):
    def train_step(self, data):
        return [next(data) for _ in range(8)]


class DividesByAFixedCount(Titan):
    def forward_backward_step(self, input_dict, labels):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("kind", "count"), [(Titan, 4), (CountsItsOwnTurns, 8), (DividesByAFixedCount, 8)]
)
def test_a_torchtitan_step_is_read_with_the_count_that_it_ran(kind, count, reported):
    class CheckpointManager:
        def __init__(self, states):
            self.states = states

    patch_checkpoints((1, 4), 1, SimpleNamespace(CheckpointManager=CheckpointManager))
    CheckpointManager(states={"train_state": (trainer := kind())})
    assert len(trainer.train_step(iter(range(8)))) == count
    (step,) = titan_steps([STEP.format(1), *map(as_line, reported()), STEP.format(2)])
    assert (step.micro_batches or 8) == count
