"""Whole studies, each on a Ray of its own, beside files, secrets and budgets of the user's."""

import json
import sys

import pytest

from tests.support.program import status_of, tune

STEPS = "for _ in range(60): print('[tune] {\"step_s\": 0.1}')\n"
RUN = ("run", "s.yaml", "--gpus", 1, "--device", "cpu", "--study", "s")


def write_spec(folder, script, arguments="", before="", trainer=None, **more):
    (folder / "t.py").write_text(script + STEPS)
    section = {"command": f"{before} {sys.executable} t.py {{mbs}} {arguments}", **(trainer or {})}
    spec = {"gbs": 1, "final": {"rounds": 1}, "trainer": section, **more}
    (folder / "s.yaml").write_text(json.dumps(spec))


@pytest.mark.slow
def test_a_trial_that_changes_a_checkpoint_stops_the_study(tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "c/step").write_text("5000")
    script = "import sys\nopen(sys.argv[-1] + '/step', 'w').write('4')\n"
    write_spec(tmp_path, script, "--save-dir c", gbs=4)
    warning = "--save-dir looks like a checkpoint"
    assert warning in tune(*RUN, "--dry-run", cwd=tmp_path).stderr
    said = tune(*RUN, cwd=tmp_path, status=1).stderr
    assert said.index(warning) < said.index("trial 0")
    assert f"{tmp_path}/c/step was changed while trial 0 ran" in said
    assert len(status_of(tmp_path / "s")["trials"]) == 1
