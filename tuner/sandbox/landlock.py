"""Refuses writes with Landlock, which needs no namespace. The numbers are from landlock(7)."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from pathlib import Path

from tuner.sandbox.kernel import SYSCALLS, call, deny, forgo_privileges

CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_SIGNALS_STAY_INSIDE = 2
_DEVICES = (Path("/dev"), Path("/proc"))  # CUDA finds no GPU if it cannot write to /proc


def enter(real: Sequence[Path]) -> None:
    """Lets this process and its descendants write only to devices and at or below `real`."""
    abi = call("syscall", CREATE_RULESET, None, 0, 1)
    of_a_file = _WRITE_FILE | _TRUNCATE * (abi >= 3)
    of_a_folder = of_a_file | _REMOVE_AND_MAKE | _REFER * (abi >= 2)
    handled = struct.pack("QQQ", of_a_folder, 0, _SIGNALS_STAY_INSIDE * (abi >= 6))
    ruleset = call("syscall", CREATE_RULESET, handled, len(handled), 0)
    for path in (*_DEVICES, *real):
        place = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", of_a_folder if path.is_dir() else of_a_file, place)
        call("syscall", _ADD_RULE, ruleset, 1, rule, 0)
        os.close(place)
    forgo_privileges()
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    if abi < 3 and SYSCALLS:  # before Linux 6.2, Landlock lets truncate(2) empty any file
        deny(SYSCALLS["truncate"])
