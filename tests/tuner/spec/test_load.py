import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.adapters.specs import load_spec
from tuner.errors import InputError
from tuner.spec.load import presets
from tuner.spec.schema import Spec
from tuner.spec.units import parse_duration_s, parse_size_mib

CLEAN = """\
extends: gpt13b
gbs: [80, 96]
model:
  dropout: 0.0001
knobs:
  mp: [2, 4]
  pp: 8
  mbs: free
  scatter_gather: true
  recompute: [none, full]
trial:
  step_timeout: 5400
env:
  NCCL_Debug: on
"""


@pytest.fixture
def load(tmp_path):
    def run(content):
        path = tmp_path / "my.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_spec(str(path))

    return run


@pytest.mark.parametrize(
    ("name", "shape", "billions"),
    [
        ("gpt1.3b", (24, 2048, 16), 1.3),
        ("gpt10b", (48, 4096, 64), 10),
        ("gpt13b", (40, 5120, 40), 13),
        ("gpt175b", (96, 12288, 96), 175),
    ],
)
def test_large_presets(name, shape, billions):
    model = load_spec(name).model
    assert (model.layers, model.hidden, model.heads) == shape
    assert (model.seq, model.vocab) == (2048, 50257)
    assert model.parameters == pytest.approx(billions * 1e9, rel=0.02)


@pytest.mark.parametrize("name", presets())
def test_a_spec_survives_being_stored(name):
    spec = load_spec(name)
    assert Spec.model_validate_json(spec.model_dump_json()) == spec


def test_extending_pins_lists_and_frees(load):
    spec = load(CLEAN)
    assert (spec.name, spec.gbs, spec.model.layers) == ("my", (80, 96), 40)
    assert (spec.knobs.mp, spec.knobs.pp, spec.knobs.mbs) == ((2, 4), (8,), None)
    assert spec.knobs.interleave == load_spec("gpt13b").knobs.interleave
    assert spec.env == {"NCCL_Debug": "on"}


def test_a_file_extends_a_file_beside_it(load, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: gpt-tiny\nname: base\nmodel: {hidden: 64}\n")
    spec = load("extends: base.yaml\nknobs:\n")
    assert (spec.name, spec.model.hidden, spec.model.ffn_size) == ("my", 64, 256)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace("mp:", "TP:").replace("full", "Full").replace("free", "FREE"),
        CLEAN.replace("scatter_gather: true", "scatter-gather: on"),
        CLEAN.replace("0.0001", "1e-4").replace("5400", "1:30:00"),
    ],
)
def test_other_ways_to_save_the_same_spec(load, saved):
    assert load(saved) == load(CLEAN)


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("mbs", "mbss"), "line 8: knobs.mbss: is not a known key. Did you mean mbs?"),
        (CLEAN.replace("  pp", "pp").replace("  mbs", "#").split("  sc")[0], "under `knobs:`"),
        (CLEAN.replace("pp: 8", "tp: 8"), "line 7: knobs.mp is already set on line 6"),
        (CLEAN.replace("pp: 8", "pp: 0"), "line 7: knobs.pp: must be greater than or equal to 1"),
        (CLEAN.replace("pp: 8", "pp: []"), "line 7: knobs.pp: the list is empty"),
        (CLEAN.replace("pp: 8", "pp:"), "line 7: knobs.pp: has no value"),
        (CLEAN.replace("full", "most"), "'none', 'selective' or 'full', not 'most'"),
        (CLEAN.replace("  pp", "\tpp"), "line 7: YAML allows no tab"),
        (CLEAN.replace("5400", "soon"), "line 12: trial.step_timeout: 'soon' is not a duration"),
        (CLEAN.replace("gpt13b", "gpt13"), "line 1: extends: 'gpt13' is neither"),
        (CLEAN.replace("gpt13b", "my.yaml"), "leads back to this file"),
        (CLEAN.replace("dropout: 0.0001", "heads: 7"), "must be a multiple of heads 7"),
        (CLEAN.replace("NCCL_Debug", "RANK"), "RANK is set for each rank"),
        (CLEAN.replace("NCCL_Debug", "A;B"), "'A;B' is not a variable name"),
        (CLEAN + "version: 2\n", "reads version 1"),
        ("gbs: 8\n", "model: is missing"),
        ("extends: gpt13b\ngbs: !!python/name:os.getpid ''\n", "line 2: gbs"),
        ("", "must hold `key: value` lines"),
        (b"name: caf\xe9\n", "line 1: is not UTF-8"),
        ("a: &a [*a]\n", "nests deeper"),
        pytest.param("a: " + "[" * 5000, "nests deeper", id="deep"),
        pytest.param(BOMB, "expands to over", id="aliases"),
        pytest.param("#" * 2**21, "over 1 MiB", id="huge"),
    ],
)
def test_errors_name_the_file_the_place_and_the_fix(load, content, message):
    with pytest.raises(InputError, match=rf"my\.yaml.*{re.escape(message)}"):
        load(content)


@given(
    st.integers(0, len(CLEAN)), st.integers(0, 12), st.text(":-[]{}&*!|>'\"#\n\t 0a\\", max_size=6)
)
def test_a_damaged_spec_loads_or_is_refused_cleanly(tmp_path_factory, at, cut, junk):
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(CLEAN[:at] + junk + CLEAN[at + cut :])
    with suppress(InputError):
        assert isinstance(load_spec(str(path)), Spec)


@pytest.mark.parametrize("text", ["16GB", "16 GiB", "16g", "16384MiB", " 16.0gb "])
def test_sizes(text):
    assert parse_size_mib(text) == 16384


@pytest.mark.parametrize("text", ["16", "0GB", "-1GB", "GB", "1,5GB", "nanGB"])
def test_a_size_needs_a_number_and_a_unit(text):
    with pytest.raises(ValueError, match="such as 16GiB"):
        parse_size_mib(text)


@given(st.integers(0, 99), st.integers(0, 59), st.integers(0, 59))
def test_durations(hours, minutes, seconds):
    parts = (f"{hours}h", f"{minutes} min", f"{seconds}")
    assert parse_duration_s(f"{hours}:{minutes:02}:{seconds:02}") == sum(
        map(parse_duration_s, parts)
    )
