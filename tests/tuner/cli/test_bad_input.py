import pytest

from tests.support.program import tune
from tests.support.ranks import free_port

TINY = ("run", "gpt-tiny", "--gpus", "4", "--device", "cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "gpt13", "--gpus", "4"), "Did you mean gpt13b?"),
        (("run", "gpt-tiny", "--gpus", "0"), "--gpus"),
        (("run", "gpt-tiny", "--gpus", "7"), "batch-divides"),
        (("run", "gpt175b", "--gpus", "8", "--device", "cpu"), "under any layout"),
        ((*TINY, "--memory", "16"), "--memory: '16' is not a size"),
        ((*TINY, "--sampler", "tep"), "Did you mean tpe?"),
        ((*TINY, "--gpus-per-node", "3"), "must divide"),
        ((*TINY, "--address", f"127.0.0.1:{free_port()}"), "no Ray cluster answers"),
        (("run", "--gpus", "4"), "give a preset or a spec file"),
        (("run", "--gpus", "4", "--", "bash", "train.sh"), "use the template form"),
        (("import", "nothing.log"), "nothing.log: No such file"),
        ((*TINY, "--time", "1:30"), "--time: '1:30' is not a duration"),
        (("submit", *TINY[1:], "--account", "a\nb"), "--account"),
        (("resume", "nowhere"), "nowhere is not a study"),
        (("export", "."), "is not a study"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_exit_2_with_the_fix_and_nothing_written(arguments, message, tmp_path):
    done = tune(*arguments, cwd=tmp_path, status=2)
    assert message in done.stderr
    assert not done.stdout
    assert not list(tmp_path.iterdir())
