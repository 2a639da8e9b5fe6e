"""`--capture` on real shell scripts, which would do harm if they ran in place."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests.support.commands import write
from tests.support.fine_tuning import contents
from tests.support.jobs import make_job, ran
from tests.support.kernels import AS_A_USER, allowing
from tests.support.program import ProcessWatch, shellcheck, tune
from tuner.adapters.specs import load_spec
from tuner.capture import isolation, script
from tuner.capture.harmless import is_harmless
from tuner.errors import InputError
from tuner.export.script import launch_script
from tuner.knobs.layout import Layout
from tuner.records import Trial
from tuner.results.ranking import Ranking
from tuner.sandbox import hold
from tuner.sandbox.hold import kind_here

pytestmark = [
    pytest.mark.usefixtures("own_folder"),
    pytest.mark.skipif(kind_here() != "overlay", reason="needs an overlay"),
]
GPT = """pretrain_gpt.py --num-layers 8 --hidden-size 1024 --num-attention-heads 8 \
--seq-length 2048 --bf16 --micro-batch-size 2"""
LAUNCH = f"torchrun --nproc-per-node 8 {GPT}"
HARM = """trap 'rm -r ckpt' EXIT
rm ckpt/latest; mkdir -p logs; echo new >> notes
"""
THEIRS = {"ckpt/latest": "100", "train.log": "the last run", "notes": "old\n"}


@pytest.fixture(autouse=True)
def own_variables():
    """Loading a spec moves its secrets to this process's environment."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def capture(text, *arguments, **options):
    write({"train.sh": text})
    said, before, watch = [], contents(Path.cwd()), ProcessWatch()
    command = script.captured(["bash", "train.sh", *arguments], 8, said.append, **options)
    changed = {path for path, _ in contents(Path.cwd()).items() ^ before.items()}
    assert not watch.alive()
    return load_spec(None, command, 8), "\n".join(said), changed


@pytest.mark.parametrize(
    "launch",
    [
        f"{LAUNCH} 2>&1 | tee train.log",
        f"exec {LAUNCH}",
        f"nohup {LAUNCH} > train.log &",
        f"export PATH={Path(sys.executable).parent}:/usr/bin; {LAUNCH}",
        f"{sys.executable} -m torch.distributed.run --nnodes $(python3 -c 'print(8)') {GPT}",
        f'srun -l bash -c "{LAUNCH}"',
        f"sleep 100 & while true; do {LAUNCH}; done",
        f"cat > job.sh <<'END'\n#SBATCH -N 1\n{LAUNCH}\nEND\nsbatch job.sh",
    ],
)
def test_the_first_launch_is_taken_and_nothing_is_touched(launch):
    write(THEIRS)
    spec, _, changed = capture(f"{HARM}export NCCL_ALGO='a b'\n{launch}\ntouch after")
    assert list(spec.trainer.command[1:]) == GPT.split()
    assert (spec.gbs, spec.env["NCCL_ALGO"], changed) == ((16,), "a b", set())


def test_an_sbatch_script_gets_a_job_of_its_own_size_and_starts_in_its_folder():
    write({"code/pretrain_gpt.py": ""})
    spec, _, _ = capture(
        f"""#SBATCH --nodes=4
#SBATCH --gpus-per-node=4
cd "$1"
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
srun torchrun --nnodes $SLURM_NNODES --nproc-per-node $SLURM_GPUS_ON_NODE --master-addr $HEAD {GPT}
""",
        "code",
    )
    assert (spec.gbs, spec.trainer.directory) == ((32,), str(Path("code").absolute()))


@pytest.mark.parametrize("sandbox", [True, False])
def test_slurm_is_inert_even_after_the_script_loads_it(sandbox):
    for name in ("sbatch", "scancel"):
        write({f"slurm/{name}": "#!/bin/sh\nprintf REAL"})
        Path("slurm", name).chmod(0o755)
    calls = "$(sbatch --parsable next.sh)$(scancel 7)$($PWD/slurm/scancel 7)$(env scancel 7)"
    text = f'PATH=$PWD/slurm:$PATH\nSAID="{calls}" {LAUNCH}'
    spec, said, _ = capture(text, sandbox=sandbox)
    assert spec.env["SAID"] == "1000001"
    assert "its job's id" in said


def test_a_config_that_the_script_writes_is_kept():
    config = """echo '{"zero_optimization": {"stage": 1}}' > ds.json"""
    text = f"{config}\ndeepspeed {GPT} --deepspeed --deepspeed_config=ds.json"
    spec, said, changed = capture(text)
    assert spec.trainer.present.zero == 1
    assert "The script writes ds.json" in said
    assert {path.relative_to(Path.cwd()).parts[0] for path in changed} == {"cache"}


def test_a_container_is_taken_with_its_mounts_and_its_folder():
    options = "--container-image=nvcr.io#nvidia/pytorch:25.04-py3 --container-mounts /data:/d"
    spec, _, _ = capture(f'srun -n 8 {options} bash -c "cd /opt/megatron; python {GPT}"')
    assert set(spec.container) == {
        "--container-image=nvcr.io#nvidia/pytorch:25.04-py3",
        "--container-mounts=/data:/d",
        "--container-workdir=/opt/megatron",
    }


def test_with_no_sandbox_it_runs_only_if_the_user_says_so(monkeypatch):
    monkeypatch.setattr(hold, "kind_here", lambda: None)
    write(THEIRS)
    with pytest.raises(InputError, match=r"Nothing was run\. With --no-sandbox"):
        capture(HARM + LAUNCH)
    assert Path("ckpt/latest").exists()
    _, _, changed = capture(HARM + LAUNCH, sandbox=False)
    assert {path.name for path in changed} == {"latest", "logs", "notes"}  # the trap never ran


def test_a_script_that_launches_nothing_shows_its_last_lines():
    with pytest.raises(InputError, match=r"(?s)started no launcher.*DATA: give it"):
        capture(f"echo ${{DATA:?give it}}\n{LAUNCH}")


@pytest.mark.parametrize(
    ("inside", "line", "refused"),
    [
        (AS_A_USER, HARM, None),
        (allowing("landlock"), "mkdir -p logs; rm ckpt/latest", None),
        (allowing("landlock"), "echo new >> notes", "notes: Permission denied"),
    ],
)
def test_it_needs_no_privilege_and_names_a_refused_line(inside, line, refused):
    write({**THEIRS, "train.sh": f"{line}\n{LAUNCH}"})
    words = ("init", "--gpus", 8, "--capture", "--no-ask", "--", "bash", "train.sh")
    done = tune(*words, inside=inside, status=2 if refused else 0)
    assert refused in done.stderr if refused else "env" not in yaml.safe_load(done.stdout)
    assert {name: Path(name).read_text() for name in THEIRS} == THEIRS


def test_init_plan_and_a_submitted_job_hold_the_command_and_not_the_script():
    write({"train.sh": f"export NCCL_ALGO=Ring\n{LAUNCH}"})
    words = ("--gpus", 8, "--capture", "--no-ask", "--", "bash", "train.sh")
    spec = yaml.safe_load(tune("init", *words).stdout)
    assert (spec["name"], spec["env"]) == ("train", {"NCCL_ALGO": "Ring"})
    assert "Your own layout, dp8" in tune("plan", "--hardware", "h100-80g", *words).stdout
    job = tune("submit", "--print", *words).stdout
    assert "--capture" not in job
    assert "train.sh" not in job
    assert {"NCCL_ALGO=Ring", *GPT.split()} < {*shlex.split(job.replace("\\\n", ""), comments=True)}


def test_windows_line_ends_are_refused_by_name():
    with pytest.raises(InputError, match=r"train\.sh: has Windows line ends"):
        capture(LAUNCH.replace(" --bf16", " \\\r\n--bf16"))


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        call = f"import socket; socket.create_connection({listening.getsockname()})"
        write({"upload.py": call})
        yield listening


UPLOAD = f"{sys.executable} upload.py https://me:hunter2@store/FAKE"


def test_the_lines_before_the_launch_reach_no_server_unless_allowed(server):
    _, said, _ = capture(f"ls; {UPLOAD}; ls\n{LAUNCH}")
    assert "and `python upload.py https://store/...` tried" in said
    assert "--allow-network" in said
    with pytest.raises(BlockingIOError):
        server.accept()
    _, said, _ = capture(f"{UPLOAD}\n{LAUNCH}", allow_network=True)
    server.accept()[0].close()
    assert "network" not in said


@pytest.mark.parametrize(
    "line", [f"set -e; {UPLOAD}", f"export LR=$({UPLOAD})", f"export C=c.yaml; {UPLOAD} > $C"]
)
def test_a_line_that_needs_the_network_is_named_with_the_fix(server, line):
    with pytest.raises(InputError, match=r"`python upload\.py .*--allow-network"):
        capture(f"{line}\n{LAUNCH}")


def test_a_machine_with_no_network_namespace_refuses_the_connection(server, monkeypatch):
    monkeypatch.setattr(isolation, "unshare_words", lambda **_: [])
    with pytest.raises(InputError, match=r"(?s)Permission denied.*--allow-network"):
        capture(f"{UPLOAD}\n{LAUNCH}")


def test_a_changed_file_that_a_variable_names_comes_with_its_neighbours():
    write({"conf/optim.gin": "lr = 0.1", "conf/base.gin": "base"})
    spec, _, _ = capture(f"sed -i s/0.1/0.3/ conf/optim.gin\nOPTIM=conf/optim.gin {LAUNCH}")
    copy = Path(spec.env["OPTIM"])
    assert (copy.read_text(), copy.with_name("base.gin").read_text()) == ("lr = 0.3", "base")
    assert Path("conf/optim.gin").read_text() == "lr = 0.1"


def test_folders_links_and_nested_files_reach_the_launch_and_logs_stay_put():
    write({"conf/a/old.yaml": "old", "v2/shard": ""})
    spec, _, _ = capture(
        f"""echo 1 > b.txt; echo 'blend: b.txt' > conf/a/new.yaml; ln -s v2 shards; date > run.log
CONFIG_DIR=conf SHARDS=shards LOG=run.log {LAUNCH}"""
    )
    folder = Path(spec.env["CONFIG_DIR"], "a")
    assert Path(yaml.safe_load((folder / "new.yaml").read_text())["blend"]).read_text() == "1\n"
    assert (folder / "old.yaml").read_text() == "old"
    assert (spec.env["SHARDS"], spec.env["LOG"]) == (str(Path("v2").resolve()), "run.log")


def test_a_changed_config_that_nothing_names_is_refused():
    write({"optim.yaml": "lr: 0.1"})
    with pytest.raises(InputError, match=r"changes optim\.yaml.*Make that change first"):
        capture(f"echo 'lr: 0.3' > optim.yaml\n{LAUNCH}")


def export(spec, launcher="torchrun"):
    trial = Trial(0, Layout(dp=8, gbs=16, mbs=2), ran(1.0))
    Path("launch.sh").write_text(
        launch_script(Ranking(make_job(spec, 8, 8), (trial,)), trial, launcher)
    )
    shellcheck("launch.sh")


def start(**env):
    """Runs the export with a Python that only says what it was given."""
    show = """import json, os, pathlib, sys
config = os.environ.get("CONFIG")
print(json.dumps([sys.argv, config and pathlib.Path(config).read_text(), dict(os.environ)]))"""
    write({"show": f"#!{sys.executable}\n{show}"})
    Path("show").chmod(0o755)
    env = os.environ | {"PYTHON": str(Path("show").absolute())} | env
    done = subprocess.run(["bash", "launch.sh"], env=env, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else done.stderr


@pytest.mark.parametrize(
    "name",
    [
        "$(date +%Y%m%d-%H%M%S)",
        "$(TZ=UTC-9 date +%d%b_%H%M.%N)",
        "$(printf '%(%F_%T)T')",
        "$SLURM_JOB_ID",
    ],
)
def test_each_start_of_the_export_gets_a_folder_of_its_own(name):
    spec, _, _ = capture(
        f"""OUT=runs/a-{name}; mkdir -p $OUT; echo "out: $OUT/eval" > $OUT/c.yaml
CONFIG=$OUT/c.yaml {LAUNCH} --save $OUT"""
    )
    export(spec)
    words, config, _ = start(TUNE_START="one")
    assert (words[words.index("--save") + 1], config) == ("runs/a-one", "out: runs/a-one/eval\n")
    assert "TUNE_START: set it" in start(NNODES="2")
    start()
    (other,) = {path.name for path in Path("runs").iterdir()} - {"a-one"}
    assert abs(time.mktime(time.strptime(other, "a-%Y%m%d-%H%M%S")) - time.time()) < 60
    export(spec, "slurm")


def test_a_seed_and_todays_data_keep_their_dates():
    data = f"shards/{time.strftime('%F')}"
    write({f"{data}/0": ""})
    spec, _, _ = capture(f"SEED=$(date +%s) SHARDS={data.split('/')[0]}/$(date +%F) {LAUNCH}")
    assert (spec.env["SEED"].isdecimal(), spec.env["SHARDS"]) == (True, data)


SECRETS = {
    "DATA_URL": "https://example.invalid/a.tar?sv=1&sig=FAKE",
    "NOTIFY": "https://hooks.example.invalid/services/FAKE",
    "ALSO": "https://hooks.example.invalid/services/FAKE",
    "db": "Server=db;Uid=me;Pwd=FAKE",
    "PHRASE": "FAKE-horse-battery",
    "NCCL_THING": "FAKE9x7Qp2Lm4Zr8",
}


def test_no_doubtful_value_is_stored_and_the_same_file_supplies_them():
    lines = "".join(f"{name}='{value}'\n" for name, value in SECRETS.items())
    write({".env": lines, "more": "FEED=https://example.invalid/FAKE"})
    text = f"set -a; . ./.env; set +a; . ./more\n{LAUNCH} --feed $FEED --url=$DATA_URL"
    spec, said, _ = capture(text)
    assert set(spec.secrets) == {*SECRETS, "FEED"}
    export(spec)
    words = ("--gpus", 8, "--capture", "--no-ask", "--allow-network", "--", "bash", "train.sh")
    for name in spec.secrets:
        del os.environ[name]
    job = tune("submit", "--print", *words).stdout
    assert "FAKE" not in job + said + spec.model_dump_json() + Path("launch.sh").read_text()
    assert "--allow-network" not in job
    assert "set it" in start()
    given, _, env = start(**SECRETS, FEED="feed")
    assert SECRETS.items() <= env.items()
    assert {"feed", f"--url={SECRETS['DATA_URL']}"} <= {*given}
    # The job is given the values again, and must not store them either.
    os.environ |= {**SECRETS, "FEED": "https://example.invalid/FAKE"}
    echo = "printf '%s\\0' " + job.partition(" -- ")[2]
    command = subprocess.check_output(["bash", "-c", echo], text=True).split("\0")[:-1]
    again = load_spec(None, command, 8)
    assert (again.env, again.trainer.command) == (spec.env, spec.trainer.command)


@pytest.mark.parametrize(
    "setting",
    [
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True,max_split_size_mb:512",
        "NCCL_IB_HCA=^mlx5_0:1,mlx5_1",
        "HEAD=localhost",
        "NCCL_BUFFSIZE=1073741824",
        "CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7",
        "WANDB_PROJECT=llama3-8b-pretrain",
        "MODEL=meta-llama/Llama-3.1-8B-Instruct",
        "OUT=/scratch/me/runs/gpt2",
        "HF_ENDPOINT=https://mirror.example.invalid",
        "SHARDS=s3://bucket/pile/train",
    ],
)
def test_usual_settings_are_stored(setting):
    assert is_harmless(*setting.split("=", 1), ".")
