"""The contract of the trainer seam, and the reading of failures."""

import json
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import make_job, make_spec
from tests.support.ranks import ROOT
from trials import arguments, deepspeed_config
from tuner.space.enumeration import enumerate_layouts
from tuner.space.layout import Layout
from tuner.space.rules import Problem
from tuner.trainers.base import DeviceReport, Started, Step
from tuner.trainers.builtin import BuiltinTrainer
from tuner.trainers.failures import Classifier
from tuner.trainers.launch import File


@pytest.mark.parametrize("trainer", [BuiltinTrainer()], ids=["builtin"])
class TestEveryTrainer:
    def test_each_rank_describes_its_device(self, trainer, ranks):
        for log in ranks.run(2, trainer.probe(make_job(gpus=2))).logs.values():
            (report,) = filter(None, map(trainer.read, log.splitlines()))
            assert type(report) is DeviceReport
            assert report.rates.keys() >= {"matmul_tflops", "memory_gb_s", "link_gb_s"}

    def test_a_trial_reports_its_start_its_timed_steps_and_its_memory(self, trainer, ranks):
        ended = ranks.run(2, trainer.launch(make_job(gpus=2), Layout(dp=2, gbs=2), "search"))
        start, *steps = filter(None, map(trainer.read, ended.text.splitlines()))
        assert type(start) is Started
        assert sum(type(step) is Step and step.is_timed for step in steps) == 6
        assert steps[-1].mem_alloc_mib > 0

    def test_short_steps_reach_the_whole_steps_peak(self, trainer, ranks):
        job, layout = make_job(make_spec(trial={"steps": 1, "max_steps": 1})), Layout(pp=2, gbs=16)
        short, whole = (
            list(filter(None, map(trainer.read, ranks.run(2, launch).text.splitlines())))[-2:]
            for launch in (
                trainer.launch(job, layout, "search"),
                replace(trainer.launch(job, layout, "confirm"), preload="trials.preload"),
            )
        )
        assert [step.micro_batches for step in short + whole] == [2, 6, 16, 16]
        assert short[-1].mem_alloc_mib == pytest.approx(whole[-1].mem_alloc_mib, rel=0.01)

    def test_an_export_differs_from_a_confirm_trial_in_one_word(self, trainer):
        trial, export = (trainer.launch(make_job(), Layout(dp=4), p) for p in ("confirm", "export"))
        assert (trial.env, trial.files, trial.preload) == (export.env, export.files, None)
        assert sum(a != b for a, b in zip(trial.command, export.command, strict=True)) == 1

    @given(st.sampled_from(["", "[trials] ", '[trials] {"event": "step", ']), st.text())
    def test_noise_is_no_reading(self, trainer, prefix, noise):
        assert trainer.read(prefix + noise) is None


JOB = make_job(make_spec("gpt13b", knobs={"recompute_layers": [1, 2]}, precision="fp16"), 32, 8)


@given(st.sampled_from(enumerate_layouts(Problem.of(JOB))))
def test_the_builtin_trainer_gets_the_layout_and_its_own_deepspeed_defaults(
    tmp_path_factory, layout
):
    launch, folder = BuiltinTrainer().launch(JOB, layout, "search"), tmp_path_factory.getbasetemp()
    for name, content in launch.files.items():
        (folder / name).write_text(content)
    argv = [str(folder / w.name) if isinstance(w, File) else w for w in launch.command[3:]]
    config = arguments.parse(argv, world_size=32)
    assert Layout(**asdict(config.layout)) == layout
    with_json = deepspeed_config.resolve(config, "fp16")
    assert with_json == deepspeed_config.resolve(arguments.parse(argv[:-4], 32), "fp16")


def classify(*lines):
    classifier = Classifier()
    for rank, line in enumerate(lines):
        classifier.feed(rank, line)
    return classifier.evidence


PEER = "[rank0]: RuntimeError: [pair.cc:534] Connection closed by peer [127.0.0.1]:4000"


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", "oom_device"),
        ("NCCL WARN Cuda failure 2 'out of memory'", "oom_device"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried", "oom_host"),
        ("MemoryError", "oom_host"),
        ("DistNetworkError: failed to listen, name: EADDRINUSE", "infra"),
        ("FloatingPointError: step 3 is not finite", "numeric"),
        ("python -m trials: error: invalid layout: zero 3 needs pp 1", "invalid_config"),
        ("ModuleNotFoundError: No module named 'deepspeed'", "user_error"),
        ("[rank1]: IndexError: list index out of range", "unknown"),
    ],
)
def test_the_root_cause_beats_the_peers_complaints(line, outcome):
    evidence = classify(PEER, line, PEER)
    assert (evidence.outcome, evidence.rank, evidence.line) == (outcome, 1, line)


def test_a_warning_about_memory_is_no_failure():
    assert classify("UserWarning: CUDA out of memory may follow", "step 3") is None


def test_published_failures_are_never_wrongly_called_out_of_device_memory():
    excerpts = ROOT.parent / "shared/logs/failures.jsonl"
    if not excerpts.exists():
        pytest.skip("the published failure excerpts are not beside this checkout")
    for case in map(json.loads, excerpts.read_text().splitlines()):
        evidence = classify(*case["text"].splitlines())
        if evidence and evidence.outcome == "oom_device":
            assert case["kind"] == "oom_device", case["id"]
