"""Queue and JoinableQueue."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import time
from collections.abc import Iterator
from multiprocessing import context
from queue import Empty, Full
from typing import Any, ClassVar, Generic, TypeVar

from .._client import Client
from .._errors import FullError, Timeout
from .._protocol import frames
from . import items
from .handle import open_queue

_T = TypeVar("_T")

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
        client, seconds = self._handle.client(gpu), _seconds(block, timeout)
        if items.is_small(tensors):  # copying it in vain costs less than asking for room first
            try:
                client.send(self._handle.address, tensors, timeout=0)
                return
            except FullError:
                pass
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        with self._slot(seconds) as metadata:
            self._send(client, tensors, metadata, deadline)

    @contextlib.contextmanager
    def _slot(self, seconds: float | None) -> Iterator[dict[str, str] | None]:
        """Waits for room in the queue, and gives the metadata of the pass that may take it."""
        if not self._maxsize:
            yield None
            return
        slot = os.urandom(12).hex()
        connection, channel = self._handle.client()._session.current, self._handle.channel
        try:
            connection.call(seconds, frames.QUEUE_CALL, channel, frames.QUEUE_RESERVE, slot).reply()
            yield {"slot": slot}
        except BaseException as error:
            connection.post(frames.QUEUE_CALL, 0, channel, frames.QUEUE_GIVE_BACK, slot)
            if isinstance(error, Timeout):
                raise Full from None
            raise

    def _send(self, client: Client, tensors: Any, metadata: dict[str, str] | None, deadline: float) -> None:
        # A send that runs out of time may yet arrive, whereas one that does not wait has a sure outcome.
        timeout = None if deadline == math.inf else 0
        deadline = max(deadline, time.monotonic() + _MEMORY_GRACE)
        while True:
            try:
                client.send(self._handle.address, tensors, metadata=metadata, timeout=timeout)
                return
            except FullError as error:
                if time.monotonic() >= deadline:
                    raise Full(str(error)) from None
            time.sleep(_MEMORY_RETRY)

    def get(self, block: bool = True, timeout: float | None = None, *, device: Any = None) -> _T:
        """Takes the next item, or raises queue.Empty. Its tensors are the caller's own, and lie
        on device, by default each on the one that it left."""
        self._check_open()
        client = self._handle.client()
        try:
            received = client.recv(self._handle.channel, timeout=_seconds(block, timeout))
        except Timeout:
            raise Empty from None
        item: _T = items.take(received, device)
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
        session = self._handle.client()._session
        return int(session.ask(None, frames.QUEUE_CALL, self._handle.channel, verb)[3])


class JoinableQueue(Queue[_T]):
    """A Queue that counts its unfinished tasks. Those of a consumer that is killed count as done."""

    _joinable = True

    def task_done(self) -> None:
        """Says that the work on one item is done. It raises ValueError if no task is unfinished."""
        self._ask(frames.QUEUE_TASK_DONE)

    def join(self) -> None:
        """Waits until task_done has been called for every item that was put."""
        self._ask(frames.QUEUE_JOIN)
