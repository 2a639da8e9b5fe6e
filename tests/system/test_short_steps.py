"""Short steps of torchtitan on two CPU ranks, beside whole ones of the same layout.

All samples are the same, so a step that is averaged correctly has the whole step's loss and norm.
"""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.commands import write
from tests.support.fine_tuning import write_titan_data
from tests.support.launched import job_of, lines_of, on_two_ranks, steps_in
from tests.support.ranks import ROOT
from tuner.importers.logged_run import read_run
from tuner.logs.reports import as_line

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not find_spec("torchtitan"), reason="needs the `system` extra"),
]
TRAINERS = ROOT / "tests/support/trainers"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))


TITAN = """
[model]
hf_assets_path = "words"
[training]
dataset_path = "corpus"
seq_len = 32
local_batch_size = 1
global_batch_size = 32
mixed_precision_param = "float32"
[debug]
seed = 0
[lr_scheduler]
warmup_steps = 1
decay_ratio = 0.0
[activation_checkpoint]
mode = "none"
"""


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        ({"pp": 2, "interleave": 2}, [6, 32, 6, 2, 6, 2, 6, 2]),
        ({"dp": 2, "zero": 3}, [4, 1, 4, 1, 4, 1, 4, 1]),
    ],
)
def test_torchtitans_short_steps_train_as_whole_ones(values, counts):
    write_titan_data(Path())
    # With its two marks, a text fills a sample of 32 tokens and their next one.
    text = " ".join(f"w{n}" for n in range(3, 36))
    write({"corpus/train.json": (json.dumps({"text": text}) + "\n") * 500, "t.toml": TITAN})
    shutil.copy(TRAINERS / "titan_on_cpu.py", "train.py")
    job = job_of("torchrun --nproc-per-node 2 train.py --job.config_file t.toml")
    ended, whole_ended = (
        on_two_ranks(job.launch(purpose, mbs=1, recompute="none", **values))
        for purpose in ("search", "confirm")
    )
    short, whole = steps_in(job, ended, 1), steps_in(job, whole_ended, 1)
    assert [step.micro_batches for step in short] == counts
    assert [step.micro_batches for step in whole] == [None] * 5
    assert whole[-1].loss < 0.9 * whole[0].loss
    assert [step.loss for step in short[:5]] == pytest.approx([s.loss for s in whole], rel=1e-3)
    # This release's pipelines sum the gradient, and do not divide it by the step's tokens.
    shares = [count / 32 if "pp" in values else 1 for count in counts]
    norms = [step.grad_norm * share for step, share in zip(whole, shares, strict=False)]
    assert [step.grad_norm for step in short[:5]] == pytest.approx(norms, rel=1e-2)
    assert read_run([*map(as_line, ended.reports[1]), *lines_of(ended, 1)]).is_extrapolated
