"""`plan`, `predict` and `replay`."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.program import TUNE, tune
from tests.support.ranks import ROOT
from tuner.knobs.layout import Layout

ABCI = ("plan", "gpt13b", "--gpus", 32, "--hardware", "v100-16g", "--gpus-per-node", 4)
HEADER = (
    "sweep,gpu,gpu_mem_gib,gpus,layers,hidden,heads,seq,gbs,mp,pp,mbs,recompute,status,step_s\n"
)
ROWS = [
    f"{sweep},A100,40,8,24,2048,16,2048,64,{mp},{pp},{mbs},full,"
    + ("oom," if mbs == 8 else f"ok,{2 + mp / 4 + pp / 8 + 0.2 / mbs}")
    for mp in (1, 2, 4)
    for pp in (1, 2)
    for mbs in (1, 1, 8)  # a repeated run is a row like any other
    for sweep in ("a", "b")
]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "t.csv").write_text(HEADER + "\n".join(ROWS))
    return tmp_path / "t.csv"


def lines(*arguments):
    return [json.loads(line) for line in tune(*arguments, "--json").stdout.splitlines()]


def test_plan_agrees_with_the_abci_sweep():
    (plan,) = lines(*ABCI)
    order = [(not each["fits"], each["step_s"]) for each in plan["layouts"]]
    assert order == sorted(order)
    found = {Layout(**each["layout"]): each for each in plan["layouts"]}
    sizes = {"mp": 4, "pp": 8, "mbs": 2, "gbs": 1024}
    full, none = (found[Layout(**sizes, recompute=mode)] for mode in ("full", "none"))
    assert (full["fits"], none["fits"]) == (True, False)
    assert found[Layout(**sizes, recompute="full", scatter_gather=True)]["step_s"] < full["step_s"]


def test_plan_shows_where_time_and_memory_go_and_explains_a_layout_that_it_listed():
    text = tune(*ABCI).stdout
    assert all(word in text for word in ("bubble", "activations", "context", "GPU-hours"))
    heading = re.search(r"(?m)^(dp.*): predicted.*", text)
    assert heading[0] in tune(*ABCI, "--layout", heading[1]).stdout


def test_plan_says_why_a_layout_cannot_run():
    assert "largest part is activations" in tune(*ABCI, "--layout", "tp=4,pp=8,mbs=2").stdout
    assert "mp-inside-node" in tune(*ABCI, "--layout", "mp8 pp4", status=1).stderr
    assert "Did you mean zero?" in tune(*ABCI, "--layout", "zer1", status=2).stderr


def test_plan_takes_a_profile_from_a_file_and_loads_no_heavy_library(tmp_path):
    (tmp_path / "ours.yaml").write_text("extends: v100-16g\nmemory: 2GB\n")
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    done = tune(*ABCI, "--hardware", tmp_path / "ours.yaml", env=env)
    assert "of which 0 should fit" in done.stdout
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in modules
    assert not modules & {"torch", "ray", "deepspeed", "optuna"}


def test_predict_gives_a_line_a_row_and_shows_its_error(table):
    assert [line["row"] for line in lines("predict", table)] == list(range(len(ROWS)))
    assert "Median error in step time" in tune("predict", table).stdout


def test_a_long_table_is_predicted_page_by_page_with_the_same_figures(table):
    short, copies = tune("predict", table).stdout.splitlines(), 5000 // len(ROWS) + 1
    table.write_text(HEADER + "\n".join(ROWS * copies))
    long = tune("predict", table).stdout.splitlines()
    rows, wanted = (
        [line.split() for line in each if re.match(r" +\d+ +dp", line)] for each in (long, short)
    )
    assert [int(row[0]) for row in rows] == list(range(len(ROWS) * copies))
    assert [row[1:] for row in rows] == [row[1:] for row in wanted] * copies
    assert long[-4:] == short[-4:]
    assert sum("peak MiB" in line for line in long) == 2


def test_an_unknown_gpu_can_be_replayed_but_needs_a_profile_to_be_predicted(table):
    table.write_text(table.read_text().replace("A100", "MI250"))
    assert "Give --hardware" in tune("predict", table, status=2).stderr
    assert len(lines("predict", table, "--hardware", "h100")) == len(ROWS)
    assert "no profile for 'MI250'" in tune("replay", table).stderr


@pytest.mark.parametrize("sampler", ["guided", "tpe"])
def test_replay_only_cuts_its_order_and_goes_on_into_ruled_out_rows(table, sampler):
    own, few, every = (
        lines("replay", table, "--sampler", sampler, *flags)[1]
        for flags in ((), ("--trials", 2), ("--trials", 99))
    )
    assert sorted(every["order"]) == list(range(1, len(ROWS), 2))
    assert own["order"] == every["order"][: every["stop"]]
    assert (few["order"], few["stop"]) == (every["order"][:2], 2)


@pytest.mark.parametrize("what", ["search", "predict"])
def test_the_published_sweeps_meet_their_targets(what):
    shared = ROOT.parent / "shared"
    if not (shared / "checks/score_sweeps").exists():
        pytest.skip("the published sweeps are not beside this checkout")
    tables = sorted(shared.glob("sweeps/*.csv"))
    command = [
        sys.executable,
        shared / "checks/score_sweeps",
        what,
        *tables,
        "--tune",
        " ".join(TUNE),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    found = json.loads(done.stdout.splitlines()[-1])
    if what == "search":
        most = {"trials_to_98": 3, "stop": 7}
        least = {"share_at_1": 0.8, "share_at_3": 0.96, "worst_share_at_stop": 0.9}
    else:
        most, least = {"time_error": 0.1, "memory_error": 0.03}, {"fit_called_fit": 0.97}
    assert all(found[name] <= bound for name, bound in most.items()), found
    assert all(found[name] >= bound for name, bound in least.items()), found


def test_plan_says_how_few_gpus_will_do_and_what_doubling_buys():
    (found,) = lines("plan", "llama3-70b", "--gpus", "8-64", "--hardware", "h100")
    assert [each["gpus"] for each in found["plans"]] == [8, 16, 32, 64]
    assert (found["plans"][0]["best"], found["fewest_gpus"]) in [(None, 16), (None, 32)]
    on_32, on_64 = (each["best"]["tokens_per_s"] for each in found["plans"][2:])
    assert 1.5 < on_64 / on_32 < 2.5
