import re
import tomllib

from tests.support.ranks import ROOT


def test_each_floor_is_the_version_that_ci_tests():
    def versions(text, operator):
        found = re.findall(rf"([\w-]+){operator}([\d.]+)", text)
        return {n.lower().replace("_", "-"): re.sub(r"(\.0)+$", "", v) for n, v in found}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["train"]]
    floors = versions(" ".join(declared), ">=")
    assert len(floors) == len(declared)
    assert floors == versions((ROOT / "constraints-oldest.txt").read_text(), "==")
