"""A secret reaches the trainer, and no file."""

import base64
import html
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import make_job
from tests.support.program import shellcheck
from tuner.adapters.specs import load_spec
from tuner.command.hiding import SecretHider
from tuner.command.secrets import is_secret, revealed
from tuner.dispatch.node.rank_log import CHUNK_BYTES, RankLog, Redactor
from tuner.export.job import SchedulerRequest, job_script
from tuner.export.script import trial_script
from tuner.knobs.layout import Layout
from tuner.records import Trial
from tuner.store.folder import StudyFolder

SPELLINGS = (
    *(str, repr, ascii, json.dumps, shlex.quote, html.escape, quote, quote_plus),
    lambda text: json.dumps(json.dumps(text, ensure_ascii=False)),
    lambda text: repr(text.encode()),
)


@pytest.fixture(autouse=True)
def own_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.mark.parametrize(
    "line",
    [
        "nice env HF_TOKEN=SESAME123",
        "apptainer exec --env A=1,WANDB_API_KEY=SESAME123,B=2",
        "--use_auth_token SESAME123 --lr 1",
        "--db-pass=SESAME",
        "logger.comet.apiKey=SESAME123",
        "--db postgres://me:SESAME@host/db",
        "--data 'https://host/a?x=1&access_token=SESAME123&y=2'",
        """--config '{"a": 1, "api_key": "SESAME\\"123"}'""",
        "bash -c 'PGPASSWORD=SESAME train --hub_token SESAME456'",
        """'x password="SESAME pass=abcd" y'""",
        "-H 'Authorization: Bearer SESAME123'",
        f"hf_SESAME{'a' * 30}",
        "--any x/listed%20SESAME/y 'listed SESAME'",
    ],
)
def test_a_secret_in_a_command_is_hidden_and_comes_back(line):
    words, hider = shlex.split(line), SecretHider({"LISTED": "listed SESAME"})
    hidden = hider.words(words)
    assert "SESAME" not in str(hidden)
    assert [revealed(word, hider.found) for word in hidden] == words
    assert SecretHider({}).words(hidden) == hidden


def test_settings_with_such_names_are_left():
    words = shlex.split(
        "--eos_token <|endoftext|> --moe-token-dispatcher-type alltoall --json-key text_field "
        "--use_auth_token True --tokenizer-type NullTokenizer --max-token 100000000 "
        "--password-file /run/pw --credentials /etc/gcs/key.json --url http://host:8080/a@b"
    )
    assert SecretHider({}).words(words) == tuple(words)


@given(st.text("a1 \"'\\/&<%+\t\né\U0001f511", max_size=6), st.sampled_from(SPELLINGS))
def test_a_log_loses_a_secret_however_it_is_escaped(odd, spell):
    secret = f"OPEN{odd}SESAME"
    line = Redactor([secret]).redacted(f"before {spell(secret)} after".encode())
    assert (b"OPEN" in line, b"SESAME" in line, line.endswith(b" after")) == (False, False, True)


@pytest.mark.parametrize("user", ["", "a:", "ab:", "abc:"])
def test_a_log_loses_a_secret_in_base64(user):
    assert b"***" in Redactor(["OPEN-SESAME"]).redacted(
        base64.b64encode(f"{user}OPEN-SESAME".encode())
    )


def test_a_short_secret_spoils_no_figure():
    assert Redactor(["1234"]).redacted(b"pin 1234, took 0.1234 s") == b"pin ***, took 0.1234 s"


@pytest.mark.parametrize("place", [CHUNK_BYTES // 2 - 4, CHUNK_BYTES - 4])
def test_a_very_long_line_is_not_cut_inside_a_secret(tmp_path, place):
    log = RankLog(0, tmp_path, Redactor(["OPEN-SESAME"]))
    os.write(log.descriptor, b"." * place + b"OPEN-SESAME" + b"." * CHUNK_BYTES + b"\n")
    text = b"".join(output.data for output in iter(log.read_chunk, None))
    os.close(log.descriptor)
    assert text == b"." * place + b"***" + b"." * CHUNK_BYTES + b"\n"


def test_a_script_takes_each_secret_from_its_variable(tmp_path):
    value = "SESAME \"a\\b' $x &\n"
    Path("ds.json").write_text(json.dumps({"store": {"password": value}}))
    words = ["t.py", "{deepspeed_config}", f"--auth-token={value}2"]
    trainer = {"command": [sys.executable, *words], "deepspeed_config": "ds.json"}
    spec = {"gbs": 1, "trainer": trainer, "env": {"DB": "pg://me:SESAME3@host"}}
    Path("s.yaml").write_text(json.dumps(spec))
    script = trial_script(make_job(load_spec("s.yaml"), 1), Trial(0, Layout(), None), "search")
    assert "SESAME" not in script
    Path("whole.sh").write_text(script)
    shellcheck("whole.sh")
    Path("t.py").write_text(
        "import json, os, sys\n"
        "print(json.dumps([os.environ['DB'], sys.argv[2], json.load(open(sys.argv[1]))]))"
    )
    start = ["bash", "whole.sh"]
    address, token, config = json.loads(subprocess.check_output(start))
    assert (address, token) == ("pg://me:SESAME3@host", words[-1])
    assert config["store"]["password"] == value
    del os.environ["TUNE_SECRET_PASSWORD"]
    refused = subprocess.run(start, capture_output=True, text=True)
    assert (refused.returncode > 0, "TUNE_SECRET_PASSWORD: set it" in refused.stderr) == (
        True,
        True,
    )


def test_a_job_holds_no_secret_of_its_command():
    command = [
        "nice",
        "env",
        "A_TOKEN=SESAME123",
        sys.executable,
        "t.py",
        "{mbs}",
        "--auth=SESAME456",
    ]
    job = make_job(load_spec(None, command, gbs=1), 1)
    wanted = SchedulerRequest("slurm", None, None, None, None, ())
    script = job_script(wanted, job, StudyFolder(Path("s")), ["--", *command])
    assert "SESAME" not in script
    assert "${TUNE_SECRET_AUTH:?" in script
    again = shlex.split(script.rpartition(" -- ")[2])
    assert load_spec(None, again, gbs=1) == job.spec


def test_a_study_that_stored_a_secret_opens_without_it():
    job = make_job(load_spec(None, [sys.executable, "t.py", "{mbs}"], gbs=1), 1)
    folder = StudyFolder(Path())
    folder.write_job(job)
    text = folder.settings.read_text().replace('"t.py"', '"t.py", "--auth-token", "SESAME123"')
    folder.settings.write_text(text)
    assert folder.read_job().spec.trainer.command[3] == "{secret:TUNE_SECRET_AUTH_TOKEN}"
    assert os.environ["TUNE_SECRET_AUTH_TOKEN"] == "SESAME123"


def test_a_setting_about_the_models_tokens_is_no_secret():
    assert not is_secret("MOE_TOKEN_DISPATCHER", "alltoall")
    assert is_secret("MOE_TOKEN_DISPATCHER_KEY", "alltoall")
