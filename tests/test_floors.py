import importlib
import pkgutil
import re
import tomllib
from typing import Annotated, get_origin

from pydantic.fields import FieldInfo

import tuner
from tests.support.ranks import ROOT


def test_each_floor_is_the_version_that_ci_tests():
    def versions(text, operator):
        found = re.findall(rf"([\w-]+){operator}([\d.]+)", text)
        return {n.lower().replace("_", "-"): re.sub(r"(\.0)+$", "", v) for n, v in found}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["train"]]
    floors = versions(" ".join(declared), ">=")
    assert len(floors) == len(declared)
    pins = (ROOT / "constraints-oldest.txt").read_text().partition("# For the tests")[0]
    assert floors == versions(pins, "==")


def test_no_shared_type_holds_a_field():
    """Before 2.12, pydantic leaks a default through it, so a column stops being required."""
    names = (each.name for each in pkgutil.walk_packages(tuner.__path__, "tuner."))
    layers = ("spec", "space", "tables", "records", "logs", "store", "export")
    shared = {
        name: value.__metadata__
        for module in names
        if module.split(".")[1] in layers
        for name, value in vars(importlib.import_module(module)).items()
        if get_origin(value) is Annotated
    }
    assert "Count" in shared
    assert [name for name, parts in shared.items() if FieldInfo in map(type, parts)] == []
