"""Profiles of real launches, and the levers that a study pulls for their findings."""

import json
import re
import sys
from pathlib import Path

import pytest

import tuner
from tests.support.commands import write
from tests.support.program import tune
from tests.support.ranks import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_folder")]
PLANTED = ROOT / "tests/support/planted.py"


def test_a_job_is_profiled_in_the_sandbox():
    command = [sys.executable, PLANTED, "saving", "slow"]
    found = tuner.profile(command=command, gpus=1, device="cpu")
    assert "saving" in [each.cause for each in found.findings]
    assert (found.untraced, sum(found.shares.values())) == (None, pytest.approx(1))
    assert not Path("last.pt").exists()


STARVED = """
import time, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4000
    def __getitem__(self, place):
        time.sleep(0.02)
        return torch.full([8], place / 4000)

torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in torch.utils.data.DataLoader(Rows(), 4):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_study_pulls_the_lever_that_its_profile_points_to():
    write({"t.py": STARVED, "s.yaml": "final: {extra_rounds: 0}"})
    options = ("s.yaml", "--gpus", 1, "--device", "cpu", "--trials", 2, "--study", "s", "--json")
    study = json.loads(tune("run", *options, "--", sys.executable, "t.py").stdout)
    assert study["trials"][0]["profile"]["findings"][0]["cause"] == "data_loading"
    assert study["best"]["layout"]["loader_workers"] > 0
    why = r"Why it is faster: yours spent \d+% of a step on waiting for data"
    assert re.search(why, " ".join(study["notes"]))
    assert "gradient (all of one step's" in study["same_job"]["summary"]
    assert "t.py:14: num_workers=" in Path("s/launch.sh").read_text()
    tune("report", "s")
    assert "Yours: data_loading" in Path("s/report.html").read_text()
