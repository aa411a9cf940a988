"""Queue and JoinableQueue."""

from __future__ import annotations

import math
import operator
import os
import time
from multiprocessing import context
from queue import Full
from typing import Any, ClassVar, Generic, TypeVar

from .._errors import FullError, Timeout
from .._io.session import Session
from .._protocol import frames
from . import items
from .handle import open_queue

_T = TypeVar("_T")
_Metadata = dict[str, str] | None

_MAX_CAPACITY = (1 << 31) - 1
#: Even a put that must not block waits this long for memory, since the arena may be growing for another thread.
_MEMORY_GRACE = 0.2
_MEMORY_RETRY = 0.02


def _seconds(block: bool, timeout: float | None) -> float | None:
    if not block:
        return 0
    return None if timeout is None else max(timeout, 0)


class Queue(Generic[_T]):
    """A multiprocessing.Queue whose tensors travel through a worker's shared memory.

    It carries anything that can be pickled. Give it to a child as an argument of its Process.
    Its items stay for as long as any process has the queue, whichever process put them there.
    """

    _joinable: ClassVar[bool] = False

    def __init__(self, maxsize: int = 0) -> None:
        self._maxsize = min(max(operator.index(maxsize), 0), _MAX_CAPACITY)
        self._handle = open_queue(self._maxsize, self._joinable)
        self._closed_in = 0  # a forked child has the queue open, whatever its parent did

    def __getstate__(self) -> dict[str, Any]:
        context.assert_spawning(self)
        return vars(self)

    def put(self, obj: _T, block: bool = True, timeout: float | None = None) -> None:
        """Copies an item into the queue, or raises queue.Full. obj may change as soon as this returns."""
        self._check_open()
        tensors, gpu = items.pack(obj)
        session = self._handle.session(gpu)
        if items.is_small(tensors):  # copying it in vain costs less than asking for room first
            try:
                return self._send(session, tensors, None, 0)
            except FullError:
                pass
        seconds = _seconds(block, timeout)
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        if not self._maxsize:
            return self._send_by(deadline, session, tensors, None)
        slot = os.urandom(12).hex()
        connection, channel = self._handle.session().connection(), self._handle.channel
        try:
            connection.call(seconds, frames.QUEUE_CALL, channel, frames.QUEUE_RESERVE, slot).reply()
            self._send_by(deadline, session, tensors, {"slot": slot})
        except BaseException as error:
            connection.post(frames.QUEUE_CALL, 0, channel, frames.QUEUE_GIVE_BACK, slot)
            if isinstance(error, Timeout):
                raise Full from None
            raise

    def _send(self, session: Session, tensors: Any, metadata: _Metadata, timeout: float | None) -> None:
        address = self._handle.address
        session.connection().send(session, timeout, True, None, address, tensors, metadata, None, None, None)

    def _send_by(self, deadline: float, session: Session, tensors: Any, metadata: _Metadata) -> None:
        # A send that runs out of time may yet arrive, whereas one that does not wait has a sure outcome.
        timeout = None if deadline == math.inf else 0
        deadline = max(deadline, time.monotonic() + _MEMORY_GRACE)
        while True:
            try:
                return self._send(session, tensors, metadata, timeout)
            except FullError as error:
                if time.monotonic() >= deadline:
                    raise Full(str(error)) from None
            time.sleep(_MEMORY_RETRY)

    def get(self, block: bool = True, timeout: float | None = None, *, device: Any = None) -> _T:
        """Takes the next item, or raises queue.Empty. Its tensors are the caller's own, and lie
        on device, by default each on the one that it left."""
        self._check_open()
        item: _T = items.take(self._handle.session(), self._handle.channel, _seconds(block, timeout), device)
        return item

    def put_nowait(self, obj: _T) -> None:
        self.put(obj, False)

    def get_nowait(self, *, device: Any = None) -> _T:
        return self.get(False, device=device)

    def qsize(self) -> int:
        """Returns how many items wait in the queue."""
        return self._ask(frames.QUEUE_SIZE)

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return 0 < self._maxsize <= self.qsize()

    def close(self) -> None:
        """Says that this process will put and get no more."""
        self._closed_in = os.getpid()

    def join_thread(self) -> None:
        """Returns at once, since put leaves nothing for a thread to do. The queue must be closed."""
        if self._closed_in != os.getpid():
            raise AssertionError(f"Queue {self!r} not closed")

    def cancel_join_thread(self) -> None:
        """Has no effect, since a process never waits for a queue when it exits."""

    def _check_open(self) -> None:
        if self._closed_in and self._closed_in == os.getpid():
            raise ValueError(f"Queue {self!r} is closed")

    def _ask(self, verb: int) -> int:
        return int(self._handle.session().ask(None, frames.QUEUE_CALL, self._handle.channel, verb)[3])


class JoinableQueue(Queue[_T]):
    """A Queue that counts its unfinished tasks. Those of a consumer that is killed count as done."""

    _joinable = True

    def task_done(self) -> None:
        """Says that the work on one item is done. It raises ValueError if no task is unfinished."""
        self._ask(frames.QUEUE_TASK_DONE)

    def join(self) -> None:
        """Waits until task_done has been called for every item that was put."""
        self._ask(frames.QUEUE_JOIN)
