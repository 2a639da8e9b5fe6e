"""Running a command as on a stricter machine."""

import os
import sys

from tests.support.ranks import ROOT
from tuner.sandbox.kernel import SYSCALLS, deny
from tuner.sandbox.landlock import CREATE_RULESET

# A user with no privilege, who owns what the tests' user owns.
AS_A_USER = ["unshare", "--map-user=1000", "--map-group=1000"]


def allowing(kind):
    """The words before a command. `landlock` is as under Docker's default profile."""
    start = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import {__name__} as k; k.main()"
    return [] if kind == "overlay" else [sys.executable, "-P", "-c", start, str(kind)]


def main():
    deny(SYSCALLS["unshare"])
    if sys.argv[1] == "None":
        deny(CREATE_RULESET)
    os.execvp(sys.argv[2], sys.argv[2:])
