"""Follows every program that a script starts, and ends the script at its first launch.

It uses ptrace, so it sees a launcher however it is named: on the PATH, in an environment that the
script activates, or by its path. A traced program is stopped before its first instruction.
"""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from tuner.adapters.registry import USERS_TRAINERS
from tuner.capture import isolation, slurm
from tuner.command.flags import Flags
from tuner.command.line import CommandLine, is_launcher, is_python, split_command
from tuner.sandbox import hold
from tuner.spec.document import MAX_MIB
from tuner.spec.schema import Launcher

LIMIT_S = 300
_GRACE_S = 3  # for a launch in the background, once the script itself has ended
_LIBC = ctypes.CDLL(None, use_errno=True)
# From ptrace(2). The options follow fork, vfork, clone and exec, and kill all if we die.
_TRACEME, _CONT, _SETOPTIONS, _OPTIONS, _EXEC_EVENT, _ALL = 0, 7, 0x4200, 0x10001E, 4, 0x40000000
PREFIXES = ("numactl", "taskset", "apptainer", "singularity", "enroot", "docker", "podman", "uv")
_OTHER_LAUNCHERS = ("mpirun", "mpiexec")
_TRANSPARENT = re.compile(r"(ba|da|z)?sh|env|nohup|time(out)?|stdbuf|setsid|conda|srun|python.*")


@dataclass(frozen=True)
class Started:
    """A program as a script started it."""

    words: Sequence[str]
    env: Mapping[str, str]
    directory: str
    pid: int = 0
    is_slurms: bool = False  # it is one of Slurm's own commands, or a site's wrapper of one
    through: Sequence[str] = ()  # the wrappers that led to it


@dataclass
class Seen:
    """What the lines before the launch did, apart from their writes."""

    is_offline: bool = False
    failures: int = 0
    cut_off: list[Sequence[str]] = field(default_factory=list)  # programs that wanted the network
    dates: list[str] = field(default_factory=list)  # what `date` may have printed
    shell: dict[str, str] = field(default_factory=dict)  # its first variables, the sandbox's too

    def note_failures(self, words: Sequence[str]) -> None:
        """Puts any new failed connection down to the program with these words."""
        if self.is_offline and (failures := isolation.failed_connections()) > self.failures:
            self.failures = failures
            self.cut_off.append(words)

    def note_start(self, program: Started) -> None:
        """Notes a program that reads the clock, or this machine's interfaces."""
        name, *words = Path(program.words[0]).name, *program.words[1:]
        if self.is_offline and (name in ("ip", "ifconfig") or (name, *words) == ("hostname", "-I")):
            self.cut_off.append(program.words)
        if name == "date" and all(re.fullmatch(r"\+.*|-u|--utc|-I\w*|--iso.*", w) for w in words):
            asked = [re.sub(r"%\d*N", "<N>", word) for word in words]
            zone = {k: v for k, v in program.env.items() if k.startswith(("TZ", "LC_", "LANG"))}
            now = int(time.time())
            for second in (now, now + 1):  # it has yet to read the clock
                with suppress(OSError):
                    command = ["date", f"--date=@{second}", *asked]
                    done = subprocess.run(command, env=zone, capture_output=True, check=False)
                    self.dates.append(os.fsdecode(done.stdout).strip())


def _ptrace(request: int, pid: int, data: int = 0) -> int:
    return int(_LIBC.ptrace(request, pid, None, ctypes.c_void_p(data)))


def _programs(command: Sequence[str], env: Mapping[str, str], seen: Seen) -> Iterator[Started]:
    """Runs the command, and yields each program as it starts. Closing this kills them all."""
    if (root := os.fork()) == 0:
        _become(command, env)
    alive, is_first = {root}, True
    running: dict[int, Sequence[str]] = {}
    try:
        while alive:
            pid, status = os.waitpid(-1, _ALL)
            if not os.WIFSTOPPED(status):
                alive.discard(pid)
                if pid in running:
                    seen.note_failures(running.pop(pid))
                if pid == root:
                    _end_in(_GRACE_S)
                    alive.add(0)  # a child that it left may not have stopped yet
                continue
            alive.add(pid)
            if is_first:
                _ptrace(_SETOPTIONS, pid, _OPTIONS)
            if is_first or status >> 16 == _EXEC_EVENT:
                yield (program := _read(pid))
                running[pid] = program.words
                seen.note_start(program)
            is_ours = os.WSTOPSIG(status) in (signal.SIGTRAP, signal.SIGSTOP)
            is_first = False
            _ptrace(_CONT, pid, 0 if is_ours else os.WSTOPSIG(status))
    except (ChildProcessError, TimeoutError):
        return
    finally:
        seen.note_failures([*running.values(), command][len(running) - 1])
        for pid in alive - {0}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _become(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    try:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        if _ptrace(_TRACEME, 0):
            raise OSError(0, "this machine does not allow ptrace, which --capture needs")
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        os.write(2, f"cannot run {command[0]}: {error.strerror}\n".encode())
    os._exit(127)


def _read(pid: int) -> Started:
    """A stopped program's words, variables and folder. A script's interpreter is left out."""
    try:
        words, variables = (
            [
                os.fsdecode(each)
                for each in Path(f"/proc/{pid}/{name}").read_bytes().split(b"\0")[:-1]
            ]
            for name in ("cmdline", "environ")
        )
        directory = str(Path(f"/proc/{pid}/cwd").readlink())
        file_name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:  # it may not be read, as a setuid program
        return Started([""], {}, "", pid)
    script = words[1:] and Path(directory, words[1])
    is_stand_in = script and script.is_relative_to(os.environ[slurm.FOLDER])
    if is_stand_in or (words[1:] and is_python(words[0]) and is_launcher(words[1:])):
        has_python = not is_stand_in and Path(directory, words[1]).with_name("python").exists()
        words = [str(script) if has_python else Path(words[1]).name, *words[2:]]
    env = dict(each.partition("=")[::2] for each in variables)
    is_slurms = file_name in slurm.COMMANDS and not is_stand_in
    return Started(words or [""], env, directory, pid, is_slurms)


def _is_a_launch(program: Started) -> bool:
    """True if the program starts ranks, or is itself a trainer's rank."""
    words, name = program.words, Path(program.words[0]).name
    if name in (*PREFIXES, *_OTHER_LAUNCHERS):
        tails = (replace(program, words=words[n:]) for n in range(1, len(words)))
        hides_one = any(
            re.search(r"\s(torchrun|deepspeed|\S+\.py)\s", f" {w}") for w in words if " " in w
        )
        return name in _OTHER_LAUNCHERS or hides_one or any(map(_is_a_launch, tails))
    if not is_python(name):
        return bool(name) and is_launcher(words)
    if "-c" in split_command(words)[0] or "-" in words[1:2]:
        return False
    line = CommandLine({}, (), tuple(words), Launcher(), None, Path(program.directory))
    step = Flags(tuple(json.loads(program.env.get(slurm.SRUN, "[]"))))
    is_one_of_many = (step.count("ntasks") or 1) > 1 and line.program.endswith(".py")
    return is_launcher(words) or is_one_of_many or any(t.recognises(line) for t in USERS_TRAINERS)


def _first_launch(command: Sequence[str], env: Mapping[str, str], seen: Seen) -> Started | None:
    """Runs the command up to its first launch, which does not run."""
    earlier: list[Sequence[str]] = []
    _end_in(LIMIT_S)
    with closing(_programs(command, env, seen)) as programs:  # type: ignore[type-var]
        for program in programs:
            if program.is_slurms:
                os.write(2, b"One of Slurm's own commands was stopped. Call it by name, in bash.\n")
                os.kill(program.pid, signal.SIGKILL)
            elif _is_a_launch(program):
                tail = list(program.words[1:])
                names = (Path(w[0]).name for w in earlier if tail and list(w[-len(tail) :]) == tail)
                through = [each for each in names if not _TRANSPARENT.fullmatch(each)]
                return replace(program, through=through)
            earlier.append(program.words)
    return None


def _script_of(command: Sequence[str]) -> str:
    """The text of the script that the command runs; empty if it has none."""
    for word in command[:4]:
        with suppress(OSError):
            if Path(word).is_file() and Path(word).stat().st_size <= MAX_MIB * 2**20:
                text = Path(word).read_text(errors="replace")
                if "#SBATCH" in text:
                    return text
    return ""


def _end_in(seconds: int) -> None:
    """Sets the alarm. It repeats, as code that expects an `OSError` may swallow one."""
    signal.setitimer(signal.ITIMER_REAL, seconds, 5)


def _ran_late(number: int, frame: object) -> NoReturn:
    raise TimeoutError


def _capture(command: Sequence[str], gpus: int, seen: Seen) -> Started | None:
    """The script's first launch; if it has none, that of the first job that it would submit."""
    signal.signal(signal.SIGALRM, _ran_late)
    env = {**os.environ, **slurm.job_env(_script_of(command), gpus)}
    found = _first_launch(command, env, seen)
    submitted = Path(os.environ[slurm.FOLDER], slurm.SUBMITTED)
    if found is None and submitted.exists():
        job = json.loads(submitted.read_text())
        os.chdir(job["directory"])
        env = job["env"] | slurm.job_env(_script_of(job["command"]), gpus, job["options"])
        found = _first_launch(["bash", *job["command"]], env, seen)
    signal.alarm(0)
    return found


def _main(result: str, gpus: str, kind: str, network: str, *command: str) -> None:
    """Writes what it found to the descriptor `result`. `network` is own, denied or real."""
    os.set_inheritable(int(result), False)
    seen, here, tree = Seen(is_offline=network == "own"), Path.cwd(), None
    if seen.is_offline:
        isolation.start_loopback()
    scratch = Path(os.environ[slurm.FOLDER])
    if kind:
        tree = hold.enter(kind, hold.Hold(fills_caches=False), scratch, str(here), command)
        os.chdir(here)
    isolation.drop_capabilities()
    if network == "denied":
        isolation.deny_network()
    seen.shell = dict(os.environ)
    found = _capture(command, int(gpus), seen)
    written = [*scratch.glob("tmp/**/*"), *(tree.written() if tree else ())]
    changes = isolation.changes(written if found else ())
    with os.fdopen(int(result), "w") as file:
        json.dump([found and asdict(found), asdict(seen), asdict(changes)], file)


if __name__ == "__main__":
    _main(*sys.argv[1:])
