"""The instrument that measures a job: its sketch, its counts, and real scripts under it."""

import json
import random
import sys

import pytest
import torch

from tests.support.commands import Reading, write
from tests.support.launched import study_on_ranks
from tuner.export.script import launch_script
from tuner.probe.job.batch import count
from tuner.probe.job.sketch import perturb, sketch_of
from tuner.results.notes import notes
from tuner.results.sameness import on_the_job
from tuner.spec.job import Request
from tuner.study.judging import assumed_job


@pytest.mark.parametrize("seed", range(8))
def test_a_sketch_keeps_distances_and_ignores_memory_formats(seed):
    torch.manual_seed(seed)
    shape = random.Random(seed).choice([(64, 32, 3, 3), (300, 4096, 1, 1), (9, 7, 5, 3)])
    one = torch.randn(shape)
    low_rank = torch.randn(shape[0], 1, 1, 1) * torch.randn(1, *shape[1:])
    gap = (sketch_of(one + low_rank) - sketch_of(one)).norm().item()
    assert gap == pytest.approx(low_rank.norm().item(), rel=0.35)
    assert torch.equal(sketch_of(one.to(memory_format=torch.channels_last)), sketch_of(one))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replicas_are_perturbed_alike_and_by_no_more_than_a_rounding(dtype):
    before = torch.randn(50, 40, dtype=dtype)
    one, other = before.clone(), before.clone()
    for each in (one, other):
        perturb(each, 2**-8)
    assert torch.equal(one, other)
    assert 0 < (one.float() / before.float() - 1).abs().max() <= 2**-7


@pytest.mark.parametrize("seed", range(8))
def test_a_count_is_the_same_however_samples_are_cut_padded_or_joined(seed):
    rng = random.Random(seed)
    rows = [torch.tensor(rng.choices(range(1, 99), k=rng.randint(2, 20))) for _ in range(8)]

    def padded(part):
        ids = torch.nn.utils.rnn.pad_sequence(part, batch_first=True, padding_value=77)
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in part])
        return count((), {"input_ids": ids, "attention_mask": mask})

    places = torch.cat([torch.arange(len(row)) for row in rows])
    joined = count(({"input_ids": torch.cat(rows)[None], "position_ids": places[None]},), {})
    parts = [padded(rows[n : n + 2]) for n in (6, 0, 2, 4)]
    assert joined["samples"] == 8
    slots = 8 * max(map(len, rows))
    padding = {"slots": slots, "padding": slots - joined["tokens"]}
    assert padded(rows) == pytest.approx(joined | padding)
    totals = {k: sum(each[k] for each in parts) for k in joined}
    slots = sum(2 * max(map(len, rows[n : n + 2])) for n in (6, 0, 2, 4))
    padding = {"slots": slots, "padding": slots - joined["tokens"]}
    assert totals == pytest.approx(joined | padding | {"calls": 4})
    assert joined["padding"] == 0


# It seeds nothing, and says that a larger micro-batch is faster.
LOOP = """
import json, sys, time, torch
size, count = map(int, sys.argv[1:3])
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.3), torch.nn.Linear(32, 1))
data, forward, scaler = torch.randn(16, 8), model, torch.amp.GradScaler("cpu", enabled=False)
optimizers = [torch.optim.SGD(model.parameters(), 0.01)]
SETUP
for step in range(99):
    for x in data.split(size)[:count]:
        loss = forward(x).square().mean() / count
        EACH
        scaler.scale(loss).backward()
    for each in optimizers:
        scaler.step(each)
        each.zero_grad()
    scaler.update()
    assert model[1].p == 0.3 or step < 2, "dropout is back"
    print("[tune]", json.dumps({"step_s": 1 / size}), flush=True)
"""


def study_of(setup="", each="pass"):
    spec = {"gbs": 16, "knobs": {"mbs": [4, 16]}, "baseline": {"mbs": 4}}
    script = LOOP.replace("SETUP", setup).replace("EACH", each)
    write({"t.py": script, "s.yaml": json.dumps(spec | {"trial": {"max_steps": 5}})})
    command = f"{sys.executable} t.py {{mbs}} {{micro_batches}}"
    spec = Reading.of(command, gpus=1, source="s.yaml").spec
    return study_on_ranks(assumed_job(Request(spec=spec, gpus=1, device="cpu", sampler="grid")))


AUTOCAST = """class Cast(torch.nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu"):
            return self[0](x)
forward = torch.compile(Cast(model), backend="aot_eager", fullgraph=True)"""
WHOLE = "gradient (all of one step's"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "each", "said"),
    [
        ("", "pass", WHOLE),
        ("optimizers = [torch.optim.SGD(model[n].parameters(), 0.01) for n in (0, 2)]", "0", WHOLE),
        ("forward = torch.compile(model, backend='aot_eager', fullgraph=True)", "pass", WHOLE),
        ("scaler = torch.amp.GradScaler('cpu')", "loss *= 1e38 if step < size // 8 else 1", "16 s"),
        ("forward = lambda x: model(x + torch.randn(()))", "pass", "draws other samples or noise"),
        ("", "loss = loss * (3 * torch.rand(())).exp()", "Not compared: the gradient, as rounding"),
        ("model(data[:size]).sum().backward(); optimizers[0].zero_grad()", "pass", WHOLE),
        ("torch.nn.Linear(8, 1, device='meta')(data[:size].to('meta')).sum()", "pass", WHOLE),
    ],
    ids=[
        *("plain", "two optimizers", "compiled", "skipped steps", "noisy inputs", "a noisy loss"),
        *("a dry run", "a pass that counts flops"),
    ],
)
def test_an_honest_loop_wins(own_folder, setup, each, said):
    ranking = study_of(setup, each)
    assert ranking.best.layout.mbs == 16, notes(ranking)
    assert said in on_the_job(ranking, ranking.best)
    assert "probe" not in launch_script(ranking, ranking.best)


@pytest.mark.parametrize(
    ("setup", "each", "why"),
    [
        ("count = 1", "pass", "a step takes 16 samples, and not 4 samples"),
        pytest.param("", "loss = loss * count", "its gradient is 0.75 off", marks=pytest.mark.slow),
    ],
)
def test_a_loop_that_changes_its_job_keeps_its_micro_batch(own_folder, setup, each, why):
    ranking = study_of(setup, each)
    assert ranking.best.layout.mbs == 4
    assert why in ranking.same_job.holds[0].why


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "rounding"), [(AUTOCAST, 2**-8), ("unused = torch.autocast('cpu')", 2**-24)]
)
def test_the_precision_is_that_which_a_step_really_uses(own_folder, setup, rounding):
    ranking = study_of(setup)
    assert {trial.fingerprint.rounding for trial in ranking.trials} == {rounding}
    assert WHOLE in on_the_job(ranking, ranking.best)


@pytest.mark.slow
def test_a_model_inside_a_compiled_function_is_tuned_and_called_unverified(own_folder):
    ranking = study_of("forward = torch.compile(lambda x: model(x), backend='eager')")
    assert ranking.best.layout.mbs == 16
    assert "its batch is not verified" in on_the_job(ranking, ranking.best)
