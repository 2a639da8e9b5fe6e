"""The built-in trainer's CUDA path: torch's own CUDA tensors, allocator, autograd threads and NCCL
process groups, and DeepSpeed's CUDA accelerator, over a runtime whose kernels do nothing."""

import functools
import math

import pytest

from tests.support.program import trainer_lines
from tests.support.ranks import Ranks, flags
from tests.trials.test_parity import label
from tests.trials.test_parity_of_models import FULL, MODELS, SELECTIVE, SP
from tuner.command.launch import File, Launch, Python
from tuner.knobs.layout import CORE_BY_NAME

pytestmark = [pytest.mark.cuda_build, pytest.mark.slow]
RUN = {"layers": 4, "hidden": 64, "heads": 4, "vocab": 100, "seq": 16, "gbs": 4, "steps": 2}
PIPED = {"mp": 2, "pp": 2, "interleave": 2, "scatter_gather": True}
CASES = [
    ("gpt", {"dropout": 0.1, "mbs": 2, "gbs": 8}),
    ("gpt", FULL | PIPED | {"partition_activations": True, "dropout": 0.1}),
    ("gpt", {"dp": 2, "precision": "fp32"}),
    ("gpt", {"dp": 2, "pp": 2, "zero": 1, "precision": "fp16"}),
    ("gpt", SELECTIVE | {"dp": 2, "zero": 2, "dropout": 0.1}),
    ("gpt", FULL | {"dp": 2, "zero": 3, "recompute_layers": 2}),
    ("neox", {"mp": 2, "pp": 2, "precision": "fp16"}),
    ("neox", {"dp": 2, "zero": 3, "precision": "fp16"}),
    ("llama", SP | {"cp": 2, "zero": 1}),
    ("llama", SELECTIVE | {"dp": 2, "pp": 2, "zero": 2, "precision": "fp32"}),
    ("qwen", {"mp": 2, "cp": 2, "zero": 3}),
    ("moe", SP),
    ("moe", {"dp": 2, "ep": 2, "precision": "fp16"}),
    ("moe", SELECTIVE | {"dp": 4, "ep": 2, "zero": 2, "balanced_routing": True}),
    ("moe", FULL | {"cp": 2, "ep": 2, "pp": 2, "interleave": 2, "zero": 1}),
    ("moe", {"dp": 2, "zero": 3}),
    ("vit", FULL | PIPED),
    ("vit", SP | {"dp": 2, "zero": 2}),
]


@pytest.fixture(scope="module")
def train(describe_machine):
    """Returns how the ranks ended, forked from a server that has imported the trainer."""
    servers = []

    @functools.cache
    def ranks_on(capability):
        machine = describe_machine(capability=capability)
        servers.append(Ranks(**machine.env, DS_ACCELERATOR="cuda"))
        return servers[-1]

    def run(fault="none", capability=90, **settings):
        count = math.prod(settings.get(knob, 1) for knob in ("dp", "mp", "pp", "cp"))
        module = (Python(), "-m", "tests.support.stub_gpus.rank", fault)
        command = (*module, *flags(**RUN | settings), "--local-store", File("store"))
        launch = Launch(command, files={"store": ""}, preload="trials.preload")
        ended = ranks_on(capability).run(count, launch)
        assert fault != "none" or ended.statuses == dict.fromkeys(range(count), 0), ended.text
        return ended

    yield run
    for server in servers:
        server.close()


def events(ended, kind):
    return [line for line in trainer_lines(ended.logs[0]) if line["event"] == kind]


def attention_kernels(ended):
    (ran,) = events(ended, "operators")
    names = (name for name in ran["names"] if name.startswith("_scaled_dot_product_"))
    return {name.split("_")[4] for name in names}  # the math kernel shows as plain operators


def test_the_cases_cover_every_family_and_knob():
    assert {model for model, _ in CASES} == set(MODELS)
    assert {knob for _, layout in CASES for knob in layout} >= set(CORE_BY_NAME)


@pytest.mark.parametrize(
    ("model", "layout"), CASES, ids=lambda x: x if type(x) is str else label(x)
)
def test_a_layout_trains_on_cuda_tensors(model, layout, train):
    ended = train(**MODELS[model], **layout)
    assert events(ended, "start")[0]["device"] == "NVIDIA H100 80GB HBM3"
    assert [step["step"] for step in events(ended, "step")] == [1, 2]
    assert attention_kernels(ended)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cpu-tensor-in-collective", "No backend type associated with device type cpu"),
        ("cpu-tensor-in-model", "Expected all tensors to be on the same device"),
    ],
)
def test_a_planted_cpu_tensor_fails(fault, message, train):
    ended = train(fault, dp=2)
    assert any(ended.statuses.values())
    assert message in ended.text, ended.text


@pytest.mark.parametrize(
    ("capability", "precision", "kernels"),
    [
        (90, "bf16", [{"flash"}, {"cudnn"}]),
        (90, "fp32", [{"efficient"}]),
        (75, "fp16", [{"efficient"}]),
    ],
)
def test_grouped_heads_get_a_fused_kernel(capability, precision, kernels, train):
    ended = train(capability=capability, precision=precision, **MODELS["llama"])
    assert attention_kernels(ended) in kernels


def test_a_pipelines_stage_is_rehearsed_at_its_real_peak(train):
    real, alone = (train(pp=2, fake_process_group=each) for each in (False, True))
    peak_mib = events(real, "result")[0]["mem_alloc_mib"]
    assert events(alone, "result")[0]["mem_alloc_mib"] == pytest.approx(peak_mib, rel=0.01)


def test_the_context_grows_with_the_communicators(train):
    alone, split = (events(train(**layout), "step")[-1] for layout in ({}, {"mp": 2}))
    assert 500 <= alone["context_mib"] < split["context_mib"]
    assert 0 < alone["mem_alloc_mib"] <= alone["mem_reserved_mib"]


@pytest.mark.parametrize(
    "layout", [{}, {"dp": 2, "ep": 2, "zero": 1}, {"dp": 2, "zero": 3}], ids=label
)
def test_real_data_is_read_and_a_checkpoint_resumes(layout, train, tmp_path):
    (tmp_path / "corpus.txt").write_text("0123456789" * 200)
    settings = MODELS["moe"] | layout | {"data": tmp_path / "corpus.txt", "vocab": 256}
    train(**settings, save=tmp_path / "saves", rehearse_save=True)
    resumed = train(**settings, save=tmp_path / "saves", steps=3)
    assert [step["step"] for step in events(resumed, "step")] == [3]
