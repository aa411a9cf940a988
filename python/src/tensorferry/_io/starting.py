"""Starting a worker when none runs. `tensorferry start` does the work, and settles races."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from .._errors import Error, Timeout, UnavailableError, UnreachableError, WorkerLostError
from .._native import Connection
from . import greeting
from .greeting import Target

_LONGEST_START = 600.0


def find(directory: str, target: Target, name: str, timeout: float, check: Callable[[], None]) -> Connection:
    """Connects to a worker, and starts it if it is not there. check raises if the wait should end.

    A worker may exit as idle at any moment before it has welcomed this client, so this goes on trying.
    """
    deadline = time.monotonic() + timeout
    gpu = target.gpu
    while True:
        try:
            return greeting.greet_target(directory, target, name, timeout)
        except (UnreachableError, UnavailableError, WorkerLostError):
            if time.monotonic() >= deadline:
                raise
        check()
        target = Target(worker=_start(directory, gpu or "cpu", deadline - time.monotonic()))


def _start(directory: str, device: str, timeout: float) -> str:
    """Returns the name of the device's default worker, once that serves."""
    # These are slow to import, and most programs never start a worker.
    import subprocess

    from .. import _program

    program = _program.find()
    try:
        done = subprocess.run(
            [program, "start", "--device", device, "--timeout", "0"],
            env={**os.environ, "TENSORFERRY_DIR": directory},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # a program that handles Ctrl-C still wants its worker
            timeout=min(timeout, _LONGEST_START),
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Timeout(f"the default worker has not started in time; its log is in {directory}") from None
    except OSError as error:
        raise Error(f"cannot run {program} to start the default worker: {error}") from error
    # The exit status is lost in a process that ignores SIGCHLD, so the output is what counts.
    worker = done.stdout.strip()
    if not worker:
        said = done.stderr.strip().removeprefix("tensorferry: ")
        raise UnavailableError(said or f"`{program} start` ended with status {done.returncode}")
    return worker
