"""A trial reaches no tracker and pushes to no hub, and its script runs on. The export does both."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from tests.support.commands import Reading, write
from tuner.adapters.base import Question
from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.rehearsal.launches import rehearsal_launch
from tuner.spec.schema import Launcher
from tuner.study.asking import ask

pytestmark = pytest.mark.usefixtures("own_folder")
MOCKS = {
    "server.py": """from unittest.mock import Mock
def send(name):
    with open("sent", "a") as file:
        print(name, file=file)
    return Mock(__enter__=Mock(), __exit__=Mock(return_value=False))
""",
    "wandb.py": """import os, server
def init(mode=None):  # as in wandb, the argument goes over the variable
    if (mode or os.environ.get("WANDB_MODE", "online")) == "online":
        server.send("wandb")
    return "run"
""",
    "mlflow.py": """import server
def active_run(): return None
def __getattr__(name):
    if name not in ("start_run", "end_run", "log_metric"):
        raise AttributeError(name)
    return lambda *_: server.send(name)
class MlflowClient:
    def create_run(self, experiment_id): return server.send("create_run")
    def get_run(self, run_id): return {"earlier": "its run"}[run_id]
""",
    "transformers/__init__.py": "",
    "transformers/utils/hub.py": """import server
class PushToHubMixin:
    def push_to_hub(self): server.send("push_to_hub")
""",
}
SCRIPT = """import os, mlflow, wandb
from transformers.utils.hub import PushToHubMixin
assert wandb.init(mode="online") == "run"
os.environ["WANDB_MODE"] = "online"
wandb.init()
with mlflow.start_run():
    mlflow.log_metric("loss", 1)
mlflow.MlflowClient().create_run("0").info.run_id
PushToHubMixin().push_to_hub()
open("ended", "w")
"""
TEMPLATE = f"{sys.executable} t.py --batch {{mbs}}"
MEGATRON = f"""{sys.executable} t.py --num-layers 8 --hidden-size 1024 --seq-length 2048
    --num-attention-heads 8 --bf16 --micro-batch-size 1 --global-batch-size 64"""
TRAINER = f"{sys.executable} t.py --per_device_train_batch_size 4 --output_dir out"


def reading(command=TEMPLATE):
    write({"s.yaml": "gbs: 64"})
    return Reading.of(command, source="s.yaml" if command == TEMPLATE else None)


def sent_by(launch, script, mocks=MOCKS, **env):
    """Runs the script as a rank of the launch, to its end. Returns what reached a mock's server."""
    write({**mocks, "t.py": script, "sent": ""})
    (folder := Path("scratch").absolute()).mkdir()
    env = {**os.environ, "WANDB_MODE": "online", **launch.env, **env}
    launch.write_files(folder, env)
    env |= launch.probe_env(folder, env)
    subprocess.run(launch.spelled(folder, ""), env=env, check=True, timeout=60)
    return Path("sent").read_text().split()


@pytest.mark.parametrize("command", [TEMPLATE, MEGATRON, TRAINER], ids=["template", "lm", "hf"])
def test_a_trial_sends_nothing_that_the_script_sets_up_in_code(command):
    assert not sent_by(reading(command).launch("search", mbs=1), SCRIPT)


def test_the_export_sends_it_all():
    sent = sent_by(reading().launch("export", mbs=1), SCRIPT)
    assert sent == ["wandb", "wandb", "start_run", "log_metric", "create_run", "push_to_hub"]


def test_a_rehearsal_sends_nothing():
    job = reading(MEGATRON)
    assert not sent_by(rehearsal_launch(job.job, job.baseline, 0), SCRIPT)


def test_asking_sends_nothing(own_folder):
    write({**MOCKS, "t.py": SCRIPT})
    line = CommandLine({}, (), (sys.executable, "t.py"), Launcher(), None, own_folder)
    ask(line, Question("trainers.megatron", "wandb", Flags(())), sandbox=False)
    assert (Path("ended").exists(), Path("sent").exists()) == (True, False)


def test_a_script_can_use_its_mlflow_run_and_read_an_earlier_one():
    script = """import json, mlflow, pickle
assert mlflow.active_run() is None
mlflow.start_run()
run_id = json.loads(json.dumps(pickle.loads(pickle.dumps(mlflow.active_run().info.run_id))))
assert mlflow.MlflowClient().get_run(run_id).info.run_id == run_id
assert mlflow.MlflowClient().get_run("earlier") == "its run"
mlflow.end_run()
assert mlflow.active_run() is None
"""
    assert not sent_by(reading().launch("search", mbs=1), script)


def test_the_guard_imports_no_library_and_leaves_the_users_own_modules_alone():
    script = """import sys
assert sys.modules["sitecustomize"].is_mine
assert not {"wandb", "mlflow", "huggingface_hub"} & sys.modules.keys()
import wandb
assert not hasattr(wandb, "init")
sys.meta_path.append(type("OldFinder", (), {"find_module": lambda *_: None})())
try:
    import swanlab
except ImportError:
    pass
"""
    mine = {"site/sitecustomize.py": "is_mine = True", "wandb.py": ""}
    sent_by(reading().launch("search", mbs=1), script, mine, PYTHONPATH="site")


def test_an_older_python_gets_only_the_users_sitecustomize():
    old = "import sys, site; sys.version_info = (3, 6); site.main(); import sitecustomize as s; "
    old += "assert s.is_mine and 'tune_probe' not in sys.modules"
    script = f"import os, sys; os.execv(sys.executable, [sys.executable, '-S', '-c', {old!r}])"
    mine = {"site/sitecustomize.py": "is_mine = True"}
    sent_by(reading().launch("search", mbs=1), script, mine, PYTHONPATH="site")


@pytest.mark.system  # which installs huggingface_hub
def test_the_real_hub_library_downloads_and_does_not_upload(own_folder):
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(self.command)
            self.send_response(200)
            for header in {"ETag": "a", "X-Repo-Commit": "0" * 40, "Content-Length": 2}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else b"{}")

        do_HEAD = do_GET = do_POST = do_PUT = do_DELETE = answer

    script = """import huggingface_hub as hub
repo_id = hub.create_repo("me/model", exist_ok=True).repo_id
hub.upload_file(path_or_fileobj=b"1", path_in_repo="a", repo_id=repo_id)
hub.HfApi().upload_folder(repo_id="me/model", folder_path=".", run_as_future=True).result()
hub.delete_repo("me/model")
assert open(hub.HfApi().hf_hub_download("me/model", "config.json")).read() == "{}"
"""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        sent_by(reading().launch("search", mbs=1), script, {}, **env)
        server.shutdown()
    assert set(requests) == {"HEAD", "GET"}
