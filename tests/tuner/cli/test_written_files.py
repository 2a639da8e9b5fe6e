import shutil

import pytest

from tests.support.ranks import ROOT
from tuner.api.outputs import write_over
from tuner.errors import InputError
from tuner.store.folder import StudyFolder


@pytest.fixture
def study(tmp_path):
    return StudyFolder(shutil.copytree(ROOT / "tests/tuner/store/format1", tmp_path / "s"))


def test_only_the_studys_own_unedited_output_is_replaced_without_a_copy(study, tmp_path, capsys):
    path = tmp_path / "train.sbatch"
    path.write_text("mine")
    for text in ("one", "two"):
        write_over(path, text, study, print)
    path.write_text("two, edited")
    write_over(path, "three", study, print)
    assert {each.name: each.read_text() for each in tmp_path.glob("train*")} == {
        "train.sbatch": "three",
        "train.kept-1.sbatch": "mine",
        "train.kept-2.sbatch": "two, edited",
    }
    assert "train.kept-2.sbatch" in capsys.readouterr().out


def test_a_links_target_and_an_edited_launch_script_are_kept(study, tmp_path):
    study.write_script("one")
    study.script.write_text("one, edited")
    (tmp_path / "link").symlink_to(study.script)
    write_over(tmp_path / "link", "two", study, print)
    assert (study.path / "launch.edited-1.sh").read_text() == "one, edited"
    assert (study.script.read_text(), study.write_script("three")) == ("two", None)


@pytest.mark.parametrize("name", ["journal.log", "study.json", ".lock", "."])
def test_the_studys_records_are_not_replaced(study, name):
    with pytest.raises(InputError, match="not a file that may be replaced"):
        write_over(study.path / name, "text", study, print)
