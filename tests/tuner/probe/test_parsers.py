"""The settings that the probe reads from each kind of parser."""

import json
import subprocess
import sys

import pytest

# A stand-in for torch's optimizer keeps these tests quick.
START = """
import argparse, dataclasses, json, sys, types
from tuner import probe
from tuner.probe.script import parsers
class Optimizer:
    def __init__(self): ...
sys.modules["torch.optim.optimizer"] = types.SimpleNamespace(Optimizer=Optimizer)
sys.meta_path.insert(0, probe._Finder())
parsers.install()
"""
DATACLASSES = """
@dataclasses.dataclass
class Loop:
    micro_tokens: int = 256
    compile: bool = True
@dataclasses.dataclass
class Config:
    loop: Loop
    seed: int = 1
def build(config):
    Optimizer()
def main(config):
    build(Config(Loop(micro_tokens=1)))
"""
OWN_NODES = """
class Node:
    def to_dict(self):
        return {"steps": {"local_batch": 8, "name": "x"}}
class Broken:
    def to_dict(self):
        raise RuntimeError
cfg, config = Node(), Broken()
Optimizer()
"""


def parsed(script, *words):
    command = [sys.executable, "-c", f"{START}{script}\nprint(json.dumps(parsers.parsed))", *words]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_a_script_that_keeps_unknown_words_has_its_outermost_config_read():
    script = "argparse.ArgumentParser().parse_known_args()\nmain(Config(Loop()))"
    assert parsed(DATACLASSES + script) == {
        "loop.micro_tokens": {"value": 256, "spellings": ["--loop.micro_tokens="]},
        "loop.compile": {
            "value": True,
            "spellings": ["--loop.compile="],
            "on": ["--loop.compile=True"],
            "off": ["--loop.compile=False"],
        },
    }


@pytest.mark.parametrize(
    "parse",
    [
        "",
        "argparse.ArgumentParser().parse_args()",
        "argparse.ArgumentParser(add_help=False).parse_known_args()",  # only looks for --config
    ],
)
def test_a_config_that_no_word_can_change_has_no_settings(parse):
    assert parsed(f"{DATACLASSES}{parse}\nmain(Config(Loop()))") == {}


def test_a_dotted_flag_shows_that_a_script_reads_its_own_overrides():
    assert parsed(OWN_NODES, "--model.name", "x") == {
        "steps.local_batch": {"value": 8, "spellings": ["--steps.local_batch="]}
    }


def test_a_parsers_own_dotted_flags_are_kept():
    script = """
parser = argparse.ArgumentParser()
parser.add_argument("--steps.local_batch", type=int)
parser.parse_known_args()
"""
    assert parsed(script + OWN_NODES, "--steps.local_batch", "2") == {
        "steps.local_batch": {"value": 2, "spellings": ["--steps.local_batch"]}
    }


def test_a_config_that_words_are_merged_into_takes_them_as_overrides():
    pytest.importorskip("omegaconf")
    script = """
from omegaconf import OmegaConf as C
C.merge(C.create({"batch": 4, "val": "${batch}"}), C.from_dotlist(sys.argv[1:]))
"""
    assert parsed(script, "batch=2") == {"batch": {"value": 2, "spellings": ["batch="]}}
