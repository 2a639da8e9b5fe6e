"""The options that a trial's job step gives to Pyxis."""

from pathlib import Path

import pytest

from tuner.dispatch.node.container import pyxis_options


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("--container-image=a#b:1", "--container-image=a#b:1"),
        ("--container-name=nemo", "--container-name=nemo:no_exec"),
        ("--container-name=nemo:auto", "--container-name=nemo:no_exec"),
        ("--container-name=nemo:create", "--container-name=nemo:no_exec"),
        ("--container-name=nemo:no_exec", "--container-name=nemo:no_exec"),
        ("--container-name=nemo:exec", "--container-name=nemo:exec"),
    ],
)
def test_a_trial_has_its_own_mounts_unless_told_to_attach_to_a_running_container(given, passed):
    options = pyxis_options([given, "--container-mounts=/a:/b"], Path("/tmp/t"))
    assert set(options) == {passed, "--container-mounts=/a:/b,/tmp/t:/tmp/t"}
