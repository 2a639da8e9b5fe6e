"""Runs a search or a profile for a Python caller, in a process of its own.

A driver takes over Ray, signals and variables, for the life of its process. Apart, it leaves the
caller's alone, so it can be called from any thread, more than once, and beside another Ray.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tuner.api.options import ProfileOptions, ResumeOptions, RunOptions
from tuner.errors import InputError, Notify, TuneError


def apart(options: ResumeOptions | ProfileOptions, folder: Path | None, notify: Notify) -> Any:
    """Returns a profile, or a study's folder and why it has no winner. `folder` is one to resume.

    If this is interrupted or the caller dies, the driver saves the study and ends.
    """
    near, far = socket.socketpair()
    with tempfile.TemporaryFile() as output, Connection(near.detach()) as channel:
        with far:
            driver = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(far.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[far.fileno()],
                start_new_session=True,  # so that Ctrl-C reaches it once, through us
            )
        try:
            channel.send((options, folder))
            while isinstance(message := _received(channel), str):
                notify(message)
        finally:
            channel.close()
            driver.wait()
        if message is None:
            output.seek(0)
            last = "\n".join(output.read().decode(errors="replace").splitlines()[-20:])
            raise TuneError(f"the study's driver ended with status {driver.returncode}.\n{last}")
    if isinstance(message, Exception):
        raise message
    return message


def _received(channel: Connection) -> object:
    with suppress(EOFError, ConnectionError):
        return channel.recv()
    return None


def _serve(channel: Connection, began: float) -> None:
    """Runs the search that the caller sends. Sends each line of progress, and then the end."""
    from tuner.api.loading import request_of, reread, resumed
    from tuner.api.profiling import profile_of
    from tuner.search.running import Event, TrialEnded, TrialStarted
    from tuner.store.folder import StudyFolder
    from tuner.study.judging import judged
    from tuner.study.session import run_study
    from tuner.study.telling import outcome_of

    lock, is_done = threading.Lock(), threading.Event()

    def send(message: object) -> None:
        with lock, suppress(OSError):
            channel.send(message)

    def stop_with_the_caller() -> None:
        channel.poll(None)
        if not is_done.is_set():
            os.kill(os.getpid(), signal.SIGINT)

    def emit(event: Event) -> None:
        match event:
            case str():
                send(event)
            case TrialStarted(trial):
                send(f"trial {trial.number}: {trial.layout}")
            case TrialEnded(trial):
                send(f"    trial {trial.number}: {outcome_of(trial, folder)}")

    options, path = channel.recv()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    threading.Thread(target=stop_with_the_caller, daemon=True).start()
    end: object
    again = None
    try:
        if isinstance(options, ProfileOptions):
            end = profile_of(options, send)
        else:
            if isinstance(options, RunOptions):
                request, folder = request_of(options, send)
                request = judged(request, send)
                again = partial(reread, options, request)
            else:
                request = resumed(folder := StudyFolder(path), options)
            end = folder.path, run_study(request, folder, emit, began, again).failure
    except KeyboardInterrupt:
        end = TuneError("the study was interrupted. Every finished trial is saved; run it again.")
    except TuneError as error:  # a subclass may hold what only this process can load
        end = (InputError if isinstance(error, InputError) else TuneError)(str(error))
    except OSError as error:
        end = error
    is_done.set()
    send(end)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])), time.monotonic())
