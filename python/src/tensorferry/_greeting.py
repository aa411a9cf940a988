"""Finding a worker, and opening a connection to it."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Callable
from typing import NamedTuple

from . import _errors, _rundir, _wire
from ._errors import Error, Timeout, UnavailableError, UnreachableError
from ._link import Link

#: How long a worker that listens may take to answer: it may still be making its arena.
PATIENCE = 30.0


class Greeted(NamedTuple):
    link: Link
    worker: str
    gpu: str  # the UUID of the worker's GPU; empty in CPU mode


def same_gpu(a: str, b: str) -> bool:
    return a[-36:].lower() == b[-36:].lower()  # under MIG the prefixes differ


def greet(directory: str, worker: str, name: str, patience: float) -> Greeted:
    link = _rundir.dial(directory, worker)
    try:
        link.post(_wire.encode(_wire.HELLO, _wire.VERSION, name, os.getpid(), worker))
        frame = next_frames(link, worker, time.monotonic() + patience)[0]
        if frame[0] == _wire.BYE:
            raise _errors.decode((frame[1][0], f"worker {worker!r} refused the connection: {frame[1][1]}"))
        if frame[0] != _wire.WELCOME or frame[1] < _wire.MIN_VERSION:
            raise Error(
                f"worker {worker!r} speaks protocol version {frame[1]}, and this client {_wire.VERSION}"
            )
        return Greeted(link, worker, frame[4])
    except BaseException:
        link.close()
        raise


def next_frames(link: Link, worker: str, deadline: float) -> list[_wire.Frame]:
    """Waits for frames on a link that no background thread reads."""
    poll = select.poll()
    while True:
        poll.register(link.socket, select.POLLIN | (0 if link.flush() else select.POLLOUT))
        seconds = min(max(deadline - time.monotonic(), 0.0), 3600.0)
        if not poll.poll(seconds * 1000) and time.monotonic() >= deadline:
            raise Timeout(f"worker {worker!r} does not answer")
        try:
            frames = [frame for frame, _ in link.read()]
        except EOFError:
            raise UnreachableError(f"worker {worker!r} went away before it answered") from None
        if frames:
            return frames


def find(
    directory: str,
    worker: str | None,
    gpu: str | None,
    name: str,
    wait: float,
    patience: float,
    check: Callable[[], None],
) -> Greeted:
    """Connects to the named worker, or to one on the given GPU, waiting until it is available.

    check raises if the wait should end.
    """
    deadline = time.monotonic() + wait
    while True:
        try:
            if worker is not None:
                return greet(directory, worker, name, max(deadline - time.monotonic(), patience))
            return _greet_on(directory, gpu or "", name)
        except (UnreachableError, UnavailableError):
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.02)
        check()


def _greet_on(directory: str, gpu: str, name: str) -> Greeted:
    seen = []
    for worker in _rundir.workers(directory):
        try:
            greeted = greet(directory, worker, name, 1.0)
        except UnavailableError as error:
            seen.append(str(error))
            continue
        except Error:
            continue
        if same_gpu(greeted.gpu, gpu):
            return greeted
        greeted.link.close()
        seen.append(f"{worker} is on {greeted.gpu or 'the CPU'}")
    raise UnreachableError("; ".join([f"no worker for {gpu} is running in {directory}", *seen]))
