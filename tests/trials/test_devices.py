"""The CUDA device's decisions, against a described GPU; and the CPU's memory count."""

from types import SimpleNamespace

import pytest
import torch

from trials.config import ConfigError
from trials.devices.cpu import _TensorBytes
from trials.devices.cuda import Cuda


@pytest.fixture
def describe_gpus(monkeypatch):
    def describe(count, major=8):
        calls = []
        properties = SimpleNamespace(name="GPU", total_memory=16 * 2**30, major=major)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        for name in ("set_device", "set_per_process_memory_fraction"):
            monkeypatch.setattr(torch.cuda, name, lambda *args: calls.append(args))
        return calls

    return describe


@pytest.mark.parametrize(("major", "precision"), [(7, "fp16"), (8, "bf16"), (9, "bf16")])
def test_precision_follows_the_gpu(describe_gpus, major, precision):
    describe_gpus(1, major)
    assert Cuda(0).default_precision == precision


@pytest.mark.parametrize(("cap_mib", "fraction"), [(4096, 0.25), (99999, 1.0)])
def test_the_cap_is_a_share_of_this_ranks_gpu(describe_gpus, cap_mib, fraction):
    calls, own = describe_gpus(2), torch.device("cuda", 1)
    with Cuda(1).capped(cap_mib):
        assert calls == [(own,), (fraction, own)]


def test_a_missing_gpu_is_an_error_and_not_a_run_on_cpu(describe_gpus):
    describe_gpus(0)
    with pytest.raises(ConfigError, match="has no GPU"):
        Cuda(0)


def test_the_cpu_count_takes_views_once_and_forgets_what_is_freed():
    with _TensorBytes() as count:
        first = torch.zeros(1000)
        view = first[:10]
        del first, view
        kept = [torch.zeros(300), torch.zeros(800)]
    assert count.peak == sum(tensor.nbytes for tensor in kept)
