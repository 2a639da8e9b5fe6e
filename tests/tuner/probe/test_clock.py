"""The probe's step clock, on a fake GPU that runs behind the host."""

import sys
from types import SimpleNamespace

import pytest

from tuner.logs.readings import Peak, Reader, Step
from tuner.logs.reports import ProbedLog
from tuner.probe.clock import StepClock


class Gpu:
    """Stands for `torch.cuda`. Work is queued up to `queued_ms`, and is done up to `done_ms`."""

    def __init__(self):
        self.queued_ms = self.done_ms = self.waits = 0
        self.Event = lambda enable_timing: Event(self)
        self.max_memory_allocated = lambda: 3 * 2**20
        self.max_memory_reserved = lambda: 4 * 2**20


class Event:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self):
        self.at_ms = self.gpu.queued_ms

    def query(self):
        return self.at_ms <= self.gpu.done_ms

    def synchronize(self):
        self.gpu.done_ms, self.gpu.waits = self.at_ms, self.gpu.waits + 1

    def elapsed_time(self, end):
        assert self.query()
        assert end.query()
        return end.at_ms - self.at_ms


class Tensor:
    """A number on the GPU. It can be read only from a copy, once that has arrived."""

    def __init__(self, gpu, value):
        self.gpu, self.value = gpu, value

    def detach(self):
        return self

    def to(self, device, non_blocking, copy):
        assert (device, non_blocking) == ("cpu", True)
        arrival = Event(self.gpu)
        arrival.record()
        return SimpleNamespace(item=lambda: self.value if arrival.query() else -1)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=(gpu := Gpu())))
    return gpu


def readings(reported, kind):
    reader = ProbedLog(Reader())
    return [each for one in reported() for each in reader.take(one) if isinstance(each, kind)]


def test_a_step_has_the_gpus_time_and_is_reported_once_the_gpu_has_finished_it(gpu, reported):
    clock = StepClock(on_gpu=True)
    for number, took_ms in enumerate((500, 250, 125), 1):
        gpu.queued_ms += took_ms
        clock.end_step(step=number, rank_loss=Tensor(gpu, 8.0 - number))
    assert readings(reported, Step) == []
    gpu.done_ms = 800
    clock.report()
    steps = [(step.number, step.step_s, step.rank_loss) for step in readings(reported, Step)]
    assert (steps, gpu.waits) == ([(1, 0.5, 7), (2, 0.25, 6)], 0)
    clock.finish()
    assert [(step.number, step.step_s) for step in readings(reported, Step)] == [(3, 0.125)]


def test_a_step_on_a_gpu_has_the_allocators_peaks(gpu, reported):
    clock = StepClock(on_gpu=True)
    gpu.queued_ms = gpu.done_ms = 1
    clock.end_step()
    assert readings(reported, Peak) == [Peak(3, 4)]


@pytest.mark.parametrize(("is_replicated", "norm"), [(True, 2.0), (False, None)])
def test_a_dtensor_is_reported_only_if_this_rank_has_its_value(gpu, reported, is_replicated, norm):
    placement = SimpleNamespace(is_replicate=lambda: is_replicated)
    dtensor = SimpleNamespace(placements=[placement], to_local=lambda: Tensor(gpu, 2.0))
    StepClock(on_gpu=False).end_step(grad_norm=dtensor)
    assert [step.grad_norm for step in readings(reported, Step)] == [norm]
