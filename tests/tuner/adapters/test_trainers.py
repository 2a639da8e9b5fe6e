"""The built-in trainer, as the tuner starts and reads it."""

from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import make_job, make_spec, trainers_knobs, trainers_shape
from trials import arguments, config, deepspeed_config
from tuner.adapters.builtin.trainer import BuiltinTrainer
from tuner.adapters.registry import problem_of_job
from tuner.command.launch import File
from tuner.knobs.layout import Layout
from tuner.logs.readings import DeviceReport, Peak, Started, Step
from tuner.space.enumeration import enumerate_layouts

trainer = BuiltinTrainer()


def readings(ranks, launch, kind):
    reader, lines = trainer.reader(make_spec()), ranks.run(2, launch).text.splitlines()
    return [each for line in lines for each in reader.read(line) if isinstance(each, kind)]


def test_each_rank_describes_and_times_its_device(ranks):
    first, _ = readings(ranks, trainer.survey(make_job(gpus=2)), DeviceReport)
    assert first.rates.keys() >= {"matmul_tflops", "memory_gb_s", "link_gb_s"}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_survey_and_the_trials_can_share_a_rank_server(device):
    job = make_job(make_spec(env={"A": "b"}), device=device)
    survey, trial = trainer.survey(job), trainer.launch(job, Layout(dp=4), "search")
    assert (survey.env, survey.defaults, survey.preload) == (
        trial.env,
        trial.defaults,
        trial.preload,
    )


def test_short_steps_reach_the_whole_steps_peak(ranks):
    job, layout = make_job(make_spec(trial={"steps": 1, "max_steps": 1})), Layout(pp=2, gbs=16)
    warm = replace(trainer.launch(job, layout, "confirm"), preload="trials.preload")
    short, whole = (
        readings(ranks, launch, Started | Step | Peak)
        for launch in (trainer.launch(job, layout, "search"), warm)
    )
    assert short[0] == Started()
    assert [step.micro_batches for step in short[2::2] + whole[2::2]] == [2, 6, 2, 6, 16, 16, 16]
    assert short[-2].alloc_mib == pytest.approx(whole[-2].alloc_mib, rel=0.01)


def test_an_export_differs_from_a_confirm_trial_in_one_word():
    trial, export = (trainer.launch(make_job(), Layout(dp=4), p) for p in ("confirm", "export"))
    assert (trial.env, trial.files, trial.preload) == (export.env, export.files, None)
    assert sum(a != b for a, b in zip(trial.command, export.command, strict=True)) == 1


JOB = make_job(make_spec("gpt13b", knobs={"recompute_layers": [1, 2]}, precision="fp16"), 32, 8)


@given(st.sampled_from(enumerate_layouts(problem_of_job(JOB))))
def test_the_builtin_trainer_gets_the_layout_and_its_own_deepspeed_defaults(
    tmp_path_factory, layout
):
    launch, folder = BuiltinTrainer().launch(JOB, layout, "search"), tmp_path_factory.getbasetemp()
    for name, content in launch.files.items():
        (folder / name).write_text(content)
    argv = [str(folder / w.name) if isinstance(w, File) else w for w in launch.command[3:]]
    parsed = arguments.parse(argv, world_size=32)
    assert asdict(parsed.layout) == trainers_knobs(layout)
    with_json = deepspeed_config.resolve(parsed, "fp16")
    assert with_json == deepspeed_config.resolve(arguments.parse(argv[:-4], 32), "fp16")


def test_only_an_export_trains_for_real_and_only_trials_force_the_routing():
    training = {"data": ["/a b", "/c"], "checkpoints": "/saves", "lr_decay": "cosine"}
    job = make_job(make_spec("moe-tiny", training=training))
    search, confirm, export = (
        arguments.parse(trainer.launch(job, Layout(dp=4, gbs=16), purpose).command[3:-4], 4)
        for purpose in ("search", "confirm", "export")
    )
    for trial in (search, confirm):
        assert (trial.data, trial.saving.folder, trial.shape.balanced_routing) == ((), None, True)
    assert [each.saving.rehearses for each in (search, confirm, export)] == [False, True, False]
    assert [*map(str, (*export.data, export.saving.folder))] == ["/a b", "/c", "/saves"]
    assert (export.adamw.lr_decay, export.shape.balanced_routing) == ("cosine", False)


@pytest.mark.parametrize("preset", ["moe-tiny", "vit-tiny"])
def test_the_trainer_accepts_every_layout_of_the_space(preset):
    job = make_job(make_spec(preset, knobs={"mbs": [1], "sequence_parallel": None, "cp": None}), 8)
    shape = trainers_shape(job.spec)
    for layout in enumerate_layouts(problem_of_job(job)):
        config.check_layout(shape, config.Layout(**trainers_knobs(layout)), 8)
