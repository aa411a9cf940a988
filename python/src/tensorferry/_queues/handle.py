"""What keeps a queue alive, and how a process reaches it."""

from __future__ import annotations

import os
import socket
import struct
import sys
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

from .. import _errors, _native
from .._connect import connect, program_name
from .._errors import ClosedError, Error, WorkerLostError
from .._io import greeting, rundir
from .._io.session import Session
from .._native import Connection
from .._protocol import frames

_HEADER = struct.Struct("<IB")
#: How long a call waits for a worker that is not running or not available, as with connect().
_WAIT = 2.0

# The queues of a process share its sessions, by runtime directory and by worker or GPU.
_sessions: weakref.WeakValueDictionary[tuple[str, str], Session] = weakref.WeakValueDictionary()


class _LastingSession(Session):
    """A session that stays open while its process exits, since exit handlers and daemon threads use queues."""

    def close(self, failed: bool | None, linger: float | None) -> None:
        """Only tells the worker that the EOF to come is no crash."""
        if not self.current.ended:
            self.current.post(frames.QUEUE_CALL, 0, "", frames.QUEUE_EXIT)

    def connection(self, timeout: float | None = None) -> Connection:
        if sys.is_finalizing():  # Python may have stopped the thread that was reading the answers
            raise ClosedError("a queue cannot be used after the program's exit handlers have run")
        return super().connection(timeout)


class Handle:
    """A process's share of a queue.

    It holds the socket on which the queue was opened, and children inherit that. The worker
    ends the queue at the socket's EOF, which comes when the last of those processes has gone.
    """

    def __init__(self, directory: str, worker: str, channel: str, fd: int) -> None:
        self.directory, self.worker, self.channel, self._fd = directory, worker, channel, fd
        self.address = f"{worker}/{channel}"
        self._sessions: dict[str, Session] = {}

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self._fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self.directory, self.worker, self.channel, reduction.DupFd(self._fd))

    def session(self, gpu: str | None = None) -> Session:
        """Returns this process's session with the queue's worker, or with the worker of a GPU."""
        place = gpu or self.worker
        if place not in self._sessions:
            session = _sessions.get((self.directory, place)) or self._connect(gpu)
            self._sessions.setdefault(place, _sessions.setdefault((self.directory, place), session))
        return self._sessions[place]

    def _connect(self, gpu: str | None) -> Session:
        if gpu:
            return connect(device=gpu, start=True, dir=self.directory)._session
        return _LastingSession(self.directory, greeting.Target(worker=self.worker), program_name(), _WAIT)


def _inherit(directory: str, worker: str, channel: str, duplicate: Any) -> Handle:
    fd = duplicate.detach()
    os.set_inheritable(fd, False)
    return Handle(directory, worker, channel, fd)


def open_queue(capacity: int, joinable: bool) -> Handle:
    """Makes a queue on the worker that connect() gives."""
    with connect() as client, socket.socket(socket.AF_UNIX) as keeper:
        directory, worker = client._session.directory, client.worker
        keeper.settimeout(greeting.ANSWER_TIMEOUT)
        try:
            with rundir.socket_path(directory, worker) as path:
                keeper.connect(path)
            _ask(keeper, frames.HELLO, frames.VERSION, "queue", os.getpid(), worker)
            channel = _ask(keeper, frames.OPEN_QUEUE, 1, capacity, joinable)[4].decode()
        except (TimeoutError, struct.error, ConnectionResetError, BrokenPipeError) as error:
            raise WorkerLostError(f"worker {worker!r} opened no queue; is it an older release?") from error
        except Error:
            raise
        except OSError as error:
            raise Error(f"open a queue on worker {worker!r}: {error}") from error
        return Handle(directory, worker, channel, keeper.detach())


def _ask(keeper: socket.socket, *fields: object) -> frames.Frame:
    body = _native.encode(*fields)
    keeper.sendall(_HEADER.pack(len(body), 0) + body)
    with keeper.makefile("rb") as answers:
        size, _ = _HEADER.unpack(answers.read(_HEADER.size))
        frame = _native.decode(answers.read(size))
    failure = frame[1] if frame[0] == frames.BYE else frame[2] if frame[0] == frames.REPLY else None
    if failure:
        raise _errors.decode(failure)
    return frame
