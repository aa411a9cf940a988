"""Finding a worker, and opening a connection to it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from .. import _errors
from .._cuda.devices import same_gpu
from .._errors import Error, Timeout, UnavailableError, UnreachableError
from .._native import Connection, Inbox
from .._pass import Pass
from .._protocol import frames
from .._reservation import Reservation
from . import log, rundir

#: How long a worker that listens may take to answer: it may still be making its arena.
ANSWER_TIMEOUT = 30.0


class Target(NamedTuple):
    """The worker that a client wants: by its name, or else by its GPU's UUID."""

    worker: str = ""
    gpu: str = ""
    start: bool = False  # if none is running


def dial(directory: str, worker: str) -> Connection:
    try:
        with rundir.socket_path(directory, worker) as path:
            return Connection(path, worker, Pass, Reservation)
    except BlockingIOError:
        raise Timeout(f"worker {worker!r} accepts no more connections") from None
    except (FileNotFoundError, ConnectionRefusedError):
        others = ", ".join(name for name in rundir.workers(directory) if name != worker)
        raise UnreachableError(
            f"no worker {worker!r} is running in {directory}" + (others and f" (it has {others})")
        ) from None
    except OSError as error:
        raise Error(f"connect to worker {worker!r}: {error}") from error


def next_frame(inbox: Inbox, worker: str, timeout: float | None) -> frames.Frame:
    frame = inbox.get(timeout)
    if frame is None:
        raise Timeout(f"worker {worker!r} does not answer")
    if frame[0] == frames.NO_ANSWER:
        raise UnreachableError(f"worker {worker!r} went away before it answered")
    return frame


def greet(directory: str, worker: str, name: str, answer_timeout: float) -> Connection:
    connection = dial(directory, worker)
    try:
        inbox = connection.greeting()
        rings = brief = True
        connection.post(frames.HELLO, frames.VERSION, name, os.getpid(), worker, rings, brief)
        frame = next_frame(inbox, worker, answer_timeout)
        if frame[0] == frames.BYE:
            raise _errors.decode((frame[1][0], f"worker {worker!r} refused the connection: {frame[1][1]}"))
        if frame[0] != frames.WELCOME or frame[1] < frames.MIN_VERSION:
            raise Error(
                f"worker {worker!r} speaks protocol version {frame[1]}, and this client {frames.VERSION}"
            )
        connection.gpu, connection.slow_after = frame[4], log.SLOW_SEND
        return connection
    except BaseException:
        connection.hang_up()
        raise


def find(
    directory: str,
    target: Target,
    name: str,
    wait: float,
    answer_timeout: float,
    check: Callable[[], None],
) -> Connection:
    """Connects to the named worker, or to one on the given GPU, waiting until it is available.

    check raises if the wait should end.
    """
    deadline = time.monotonic() + wait
    refusal = None
    while True:
        try:
            return greet_target(directory, target, name, max(deadline - time.monotonic(), answer_timeout))
        except (UnreachableError, UnavailableError) as error:
            if time.monotonic() >= deadline:
                raise
            refusal = str(error) if isinstance(error, UnavailableError) else None
        except Timeout:
            if refusal:  # a worker that boots takes a second to say so
                raise UnavailableError(refusal) from None
            raise
        time.sleep(0.02)
        check()


def greet_target(directory: str, target: Target, name: str, answer_timeout: float) -> Connection:
    if target.worker:
        return greet(directory, target.worker, name, answer_timeout)
    return _greet_on(directory, target.gpu, name)


def _greet_on(directory: str, gpu: str, name: str) -> Connection:
    seen = []
    for worker in rundir.workers(directory):
        try:
            connection = greet(directory, worker, name, 1.0)
        except UnavailableError as error:
            seen.append(str(error))
            continue
        except Error:
            continue
        if same_gpu(connection.gpu, gpu):
            return connection
        connection.hang_up()
        seen.append(f"{worker} is on {connection.gpu or 'the CPU'}")
    raise UnreachableError("; ".join([f"no worker for {gpu} is running in {directory}", *seen]))
