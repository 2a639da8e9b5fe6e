"""Calls into Linux that Python does not wrap."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

_LIBC = ctypes.CDLL(None, use_errno=True)
_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER = 38, 22, 2  # prctl(2)
_LOAD, _JUMP_IF_EQUAL, _RETURN, _FAIL, _ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000  # seccomp(2)
SYSCALLS = {
    "x86_64": {"socket": 41, "truncate": 76, "unshare": 272},
    "aarch64": {"socket": 198, "truncate": 45, "unshare": 97},
}.get(os.uname().machine, {})


def call(function: str, *arguments: object) -> int:
    """Calls a function of libc, and raises `OSError` if it fails."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(getattr(_LIBC, function)(*words))) < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def forgo_privileges() -> None:
    """Keeps setuid programs from gaining any. Landlock and seccomp require that."""
    call("prctl", _NO_NEW_PRIVS, 1, 0, 0, 0)


def deny(syscall: int, first_argument: int | None = None) -> None:
    """Makes a system call fail with EACCES in this process and all that it starts."""
    fail, allow = (_RETURN, 0, 0, _FAIL | errno.EACCES), (_RETURN, 0, 0, _ALLOW)
    then = [fail]
    if first_argument is not None:
        then = [(_LOAD, 0, 0, 16), (_JUMP_IF_EQUAL, 0, 1, first_argument), fail]
    steps = [(_LOAD, 0, 0, 0), (_JUMP_IF_EQUAL, 0, len(then), syscall), *then, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    forgo_privileges()
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    call("prctl", _SET_SECCOMP, _FILTER, program, 0, 0)
