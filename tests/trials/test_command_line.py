import statistics
from contextlib import closing

import pytest

from tests.support.program import trainer_lines
from tests.support.ranks import Ranks, flags
from tuner.command.launch import File, Launch, Python

SMALL = {"layers": 2, "hidden": 16, "heads": 2, "vocab": 32, "seq": 8, "device": "cpu"}


def train(ranks, count=1, module="trials", **settings):
    return trainer_lines(ranks.run_trainer(count, module, flags(**SMALL | settings)).logs[0])


def fail(ranks, config="{}", **settings):
    command = (
        Python(),
        "-m",
        "trials",
        *flags(**SMALL | settings),
        "--deepspeed-config",
        File("c"),
    )
    ended = ranks.run(1, Launch(command, files={"c": config}, preload="trials.preload"))
    return ended.statuses[0], ended.logs[0]


def test_the_result_is_the_median_of_the_steps_after_the_warm_up(ranks):
    _, *steps, result = train(ranks, 2, steps=5)
    assert [step["warmup"] for step in steps] == [True, True, False, False, False]
    assert result["step_s"] == statistics.median(step["step_s"] for step in steps[2:])
    assert result["tokens_per_s"] == pytest.approx(2 * 8 / result["step_s"])


def test_no_memory_is_reported_before_a_step_has_run_with_optimizer_state(ranks):
    result = train(ranks, steps=1)[-1]
    assert (result["step_s"], result["mem_alloc_mib"]) == (None, None)


def test_skipped_fp16_steps_count_neither_as_warm_up_nor_as_timed(ranks, tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"fp16": {"initial_scale_power": 22}}')
    _, *steps, result = train(
        ranks, 1, "tests.support.fp16_rank", precision="fp16", steps=3, deepspeed_config=config
    )
    applied = [step for step in steps if not step["skipped"]]
    assert steps[0]["skipped"]
    assert [step["warmup"] for step in applied] == [True, True, False]
    assert result["step_s"] == applied[-1]["step_s"]


def test_the_loss_falls(ranks):
    _, first, *_, last, _ = train(ranks, steps=60, mbs=16, lr=0.01)
    assert last["loss"] < 0.6 * first["loss"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mp": 2}, "dp 1 x mp 2 x pp 1 is not 1 ranks"),
        ({"gbs": 3, "mbs": 2}, "gbs 3 is not a multiple"),
        ({"interleave": 2}, "needs pp above 1"),
        ({"recompute_block": 1}, "--recompute-block needs --recompute full, not none"),
        (
            {"recompute_block": 1, "recompute": "full", "recompute_layers": 2},
            "--recompute-block needs --recompute-layers 1, not 2",
        ),
        ({"compile": True, "dropout": 0.1}, "--compile needs --dropout 0"),
        ({"compile": True, "arch": "llama", "experts": 2}, "--compile needs --experts 1"),
        ({"compile": True, "memory_mib": 100}, "--compile on CPU takes no --memory-mib"),
        ({"steps": 0}, "not a whole number above 0"),
        ({"config": "{"}, "cannot read"),
        ({"config": '{"zero_optimization": {"stage": 2}}'}, "zero_optimization.stage = 2"),
    ],
)
def test_bad_settings_are_named_without_a_traceback(ranks, settings, message):
    status, log = fail(ranks, **settings)
    assert status == 2
    assert message in log
    assert "Traceback" not in log


def test_compile_never_falls_back_to_eager():
    with closing(Ranks(TORCHDYNAMO_DISABLE="1")) as ranks:
        status, log = fail(ranks, compile=True)
    assert status == 2
    assert "would run the layers uncompiled" in log


def test_a_run_that_diverges_fails(ranks):
    status, log = fail(ranks, lr=1e30, steps=5)
    assert status == 1
    assert "FloatingPointError" in log
