"""How a script's settings are read from what the probe saw, and how they are written."""

import argparse
import random
import sys
from pathlib import Path

import pytest

from tests.support.commands import write
from tests.support.program import tune
from tests.support.watching import LENGTH, LOADER, parser_of, watched
from tuner.adapters.registry import problem_of_job
from tuner.errors import InputError
from tuner.space.switching import Switches

pytestmark = pytest.mark.usefixtures("own_folder")


def words_of(reading, layout):
    command = reading.command(layout)
    return command[[Path(word).name for word in command].index("train.py") + 1 :]


def said(reading):
    return "\n".join(reading.spec.command.notices)


# For each convention: its settings for a micro-batch m, an accumulation a and r ranks; and the m
# and a that a script derives from them.
CONVENTIONS = {
    "for each rank": (
        lambda m, a, r: {"batch_size": m, "accum_steps": a},
        lambda x, r: (x.batch_size, x.accum_steps),
    ),
    "batch over ranks": (
        lambda m, a, r: {"batch_size": m * r, "accum_steps": a},
        lambda x, r: (x.batch_size / r, x.accum_steps),
    ),
    "accumulation over ranks": (
        lambda m, a, r: {"batch_size": m, "accum_steps": a * r},
        lambda x, r: (x.batch_size, x.accum_steps / r),
    ),
    "micro-batch in tokens": (
        lambda m, a, r: {"batch_tokens": m * LENGTH, "accum_steps": a},
        lambda x, r: (x.batch_tokens / LENGTH, x.accum_steps),
    ),
    "stated": (
        lambda m, a, r: {"batch_size": m * a * r, "micro_batch_size": m},
        lambda x, r: (x.micro_batch_size, x.batch_size / r / x.micro_batch_size),
    ),
    "stated in a section": (
        lambda m, a, r: {"train.batch_size": m * a * r, "train.micro_batch_size": m},
        lambda x, r: (
            m := vars(x)["train.micro_batch_size"],
            vars(x)["train.batch_size"] / r / m,
        ),
    ),
    "stated by name": (
        lambda m, a, r: {"global_batch_size": m * a * r, "batch_size": m},
        lambda x, r: (x.batch_size, x.global_batch_size / r / x.batch_size),
    ),
    "stated in tokens": (
        lambda m, a, r: {"total_batch": m * a * r * LENGTH, "device_batch": m},
        lambda x, r: (x.device_batch, x.total_batch / LENGTH / r / x.device_batch),
    ),
    "both in tokens": (
        lambda m, a, r: {"global_batch": m * a * r * LENGTH, "rank_batch": m * LENGTH},
        lambda x, r: (x.rank_batch / LENGTH, x.global_batch / r / x.rank_batch),
    ),
}


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_every_layout_keeps_the_global_batch_in_each_convention(convention):
    state, derive = CONVENTIONS[convention]
    draw = random.Random(convention)
    for _ in range(20):
        mbs, passes, ranks = (draw.choice(x) for x in ([2, 3, 4, 12], [1, 1, 2, 5], [1, 2, 4, 8]))
        settings = state(mbs, passes, ranks)
        typed = [name for name in settings if draw.random() < 0.7]  # the others are defaults
        words = " ".join(f"--{name}{draw.choice(' =')}{settings[name]}" for name in typed)
        decoys = dict.fromkeys(["eval_batch_size", "log_batches", "augment_batch_divisor"], mbs)
        parser = parser_of(**decoys, **settings | dict.fromkeys(typed, 7))
        reading, case = watched(parser, words, ranks, mbs, passes), (settings, ranks, words)
        assert (reading.baseline.mbs, reading.baseline.gbs) == (mbs, mbs * passes * ranks), case
        assert words_of(reading, reading.baseline) == words.split(), case
        assert {1, mbs * passes} <= {layout.mbs for layout in reading.layouts()}, case
        for layout in reading.layouts():
            parsed = parser.parse_args(words_of(reading, layout))
            assert derive(parsed, ranks) == (layout.mbs, mbs * passes / layout.mbs), case
            assert all(getattr(parsed, name) == mbs for name in decoys), case


def test_a_script_that_cannot_accumulate_keeps_its_batch_though_another_value_agrees():
    reading = watched(parser_of(batch_size=4, shuffle_batch_window=4))
    assert {layout.mbs for layout in reading.layouts()} == {4}
    assert "mbs is held at 4: the script cannot accumulate" in said(reading)


def test_a_loader_whose_batch_is_split_among_the_ranks_is_a_total():
    loader = {**LOADER, "batch_size": 8}
    reading = watched(parser_of(batch_size=8, accum=3), ranks=2, passes=3, loader=loader)
    assert (reading.baseline.mbs, reading.baseline.gbs) == (4, 24)
    assert words_of(reading, reading.layouts(mbs=2)[0]) == ["--batch_size", "4", "--accum", "6"]


@pytest.mark.parametrize("workers", [0, 7])
def test_the_plainest_name_for_the_workers_is_taken(workers):
    parser = parser_of(audio_workers=workers, workers=workers)
    reading = watched(parser, loader={**LOADER, "num_workers": workers})
    assert dict(reading.baseline.own).get("loader_workers", 0) == workers
    more = Switches(problem_of_job(reading.job)).with_bundle(
        reading.baseline, {"loader_workers": 16}
    )
    assert words_of(reading, more) == ["--workers", "16"]


@pytest.mark.parametrize("typed", ["--grad_ckpt", "--grad_ckpt true", "--grad_ckpt=true"])
def test_a_switch_with_an_optional_value_leaves_the_next_flag(typed):
    switch = {"nargs": "?", "const": True, "default": False, "type": lambda x: x == "true"}
    parser = parser_of(grad_ckpt=switch, seed=0)
    reading = watched(parser, f"{typed} --seed 3", recompute=True)
    parsed = parser.parse_args(words_of(reading, reading.layouts(recompute="none")[0]))
    assert (parsed.grad_ckpt, parsed.seed) == (False, 3)


@pytest.mark.parametrize(
    ("facts", "line"),
    [
        ({}, "Only on GPUs: compile"),
        ({"compile": True}, "compile is held: the script compiles already"),
        ({"compile": True}, "No setting was found for recompute. "),
        ({"batch_norm": True}, "with --accum, only with --allow mbs, as it has BatchNorm"),
        ({"parameters": 2000, "trained": 1000}, "trains 1,000 of its 2,000 parameters"),
        ({"parameters": 2000, "trained": 2000}, "trains 2,000 parameters"),
        ({"named": {"loader_workers": "--jobs", "zero": "--shard"}}, "loader_workers is held"),
    ],
)
def test_the_first_lines_say_what_will_really_be_tried(facts, line):
    parser = parser_of(batch_size=4, accum=1, compile={"action": "store_true"})
    assert line in said(watched(parser, **facts))


COMPILED = """
import torch
from torch.utils.checkpoint import checkpoint

class Model(torch.nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False).sin().sum()

model = torch.compile(Model(torch.nn.Linear(8, 8)), backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(40):
    model(torch.randn(4, 8)).backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_recomputation_is_seen_in_a_compiled_model():
    write({"t.py": COMPILED})
    done = tune("run", "--gpus", 1, "--device", "cpu", "--dry-run", "--", sys.executable, "t.py")
    assert "mbs4 gbs4 recompute=full compile (baseline)" in done.stdout


@pytest.mark.parametrize("has_engine", [False, True])
def test_an_engine_that_did_not_run_is_named(has_engine):
    reading = watched(parser_of(), env="ACCELERATE_USE_DEEPSPEED=true", has_engine=has_engine)
    assert ("without the DeepSpeed" in said(reading)) != has_engine


def test_a_script_that_splits_its_sequences_is_refused_and_not_misread():
    parser = argparse.ArgumentParser()
    parser.add_argument("--sequence_parallel_size", type=int, default=1)
    assert watched(parser, ranks=2).baseline.gbs == 8
    with pytest.raises(InputError, match="under sequence_parallel_size"):
        watched(parser, "--sequence_parallel_size 2", ranks=2)
