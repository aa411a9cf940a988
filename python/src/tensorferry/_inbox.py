"""What a request with many answers has received, and waiting for it."""

from __future__ import annotations

import abc
import queue
from collections.abc import Callable
from typing import Generic, TypeVar

from . import _wire
from ._calls import async_signal
from ._connection import Connection
from ._errors import Error

T = TypeVar("T")


class Inbox(abc.ABC, Generic[T]):
    """Takes a request's frames on the connection's thread, and queues what answer makes of them.

    The connection refers to it and not to its owner, so that dropping the owner can end the request.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection, self.id = connection, connection.next_id()
        self.items: queue.SimpleQueue[T | Error] = queue.SimpleQueue()
        self._wakers: set[Callable[[], None]] = set()  # of the tasks in arrival
        connection.expect(self.id, self)

    @abc.abstractmethod
    def answer(self, frame: _wire.Frame) -> None: ...

    def fail(self, error: Error) -> None:
        self.put(error)

    def put(self, item: T | Error) -> None:
        self.items.put(item)
        if self._wakers:
            for wake in self._wakers.copy():
                wake()

    async def arrival(self) -> None:
        """Waits until an item has come. Another task may take it first."""
        arrived, wake = async_signal()
        try:
            self._wakers.add(wake)
            if self.items.empty():
                await arrived.wait()
        finally:
            self._wakers.discard(wake)

    def cancel(self) -> None:
        """Takes no more frames, and withdraws the request."""
        self.connection.forget(self.id)
        self.connection.link.post(_wire.encode(_wire.CANCEL, self.id))
