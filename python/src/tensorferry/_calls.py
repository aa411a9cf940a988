"""Requests that have one answer."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar, cast

from . import _errors, _wire
from ._connection import GRACE, Connection
from ._errors import Error

T = TypeVar("T")


class Call(Generic[T]):
    """A request. Its answer is turned into a T on the connection's thread."""

    def __init__(self, connection: Connection, convert: Callable[[Connection, _wire.Frame], T]) -> None:
        self.connection = connection
        self.id = connection.next_id()
        self._convert = convert
        self._result: list[T | Error] = []
        self._cause: Error | None = None
        self._answered = threading.Lock()
        self._answered.acquire()
        self._notify: Callable[[], object] = self._answered.release

    def send(self, timeout: float | None, kind: int, *fields: object) -> Call[T]:
        frame = _wire.encode(kind, self.id, *fields)
        self.connection.expect(self.id, self)
        self.connection.link.post(frame)
        if timeout is not None:
            self.connection.loop.set_alarm(self.id, timeout, lambda: self._expire(timeout))
        return self

    def then(self, callback: Callable[[], object]) -> Call[T]:
        """Before send: runs callback on the connection's thread, in place of waking a waiter."""
        self._notify = callback
        return self

    def run(self, timeout: float | None, kind: int, *fields: object) -> T:
        if self.connection.loop.is_current():
            raise Error("a callback runs on the client's background thread, and cannot wait for the worker")
        try:
            self.send(timeout, kind, *fields)
            self._answered.acquire()
        except BaseException:
            self.abandon()
            raise
        return self.take()

    async def run_async(self, timeout: float | None, kind: int, *fields: object) -> T:
        import asyncio

        loop = asyncio.get_running_loop()
        answered = asyncio.Event()

        def notify() -> None:
            try:
                loop.call_soon_threadsafe(answered.set)
            except RuntimeError:  # the event loop has closed
                self.abandon()

        try:
            self.then(notify).send(timeout, kind, *fields)
            await answered.wait()
        except BaseException:
            self.abandon()
            raise
        return self.take()

    def wait(self) -> T:
        """Waits for the answer to send, on a thread that no signal interrupts."""
        self._answered.acquire()
        return self.take()

    def error(self) -> Error | None:
        return self._result[0] if isinstance(self._result[0], Error) else None

    def take(self) -> T:
        """Returns the answer, and keeps no reference to it."""
        if isinstance(self._result[0], Error):
            raise cast(Error, self._result.pop())
        return cast(T, self._result.pop())

    def abandon(self) -> None:
        """Withdraws the request. The worker takes back whatever it has answered with,
        before it reads a later request, so no pass is lost or overtaken."""
        self.connection.forget(self.id)
        self.connection.link.post(_wire.encode(_wire.CANCEL, self.id, False, True))
        self._result.clear()

    def answer(self, frame: _wire.Frame) -> None:
        failure = frame[2] if frame[0] == _wire.REPLY else frame[3] if frame[0] == _wire.PROGRESS else None
        self._end(_errors.decode(failure, self._cause) if failure else self._convert(self.connection, frame))

    def fail(self, error: Error) -> None:
        self._end(error)

    def _end(self, result: T | Error) -> None:
        self.connection.forget(self.id)
        self._result.append(result)
        self._notify()

    def _expire(self, timeout: float) -> None:
        """Cancels, but waits a little: an answer may be on its way, or say what was lacking."""
        if self.id in self.connection.pending:
            self._cause = _errors.timed_out(timeout)
            self.connection.link.post(_wire.encode(_wire.CANCEL, self.id))
            self.connection.loop.set_alarm(self.id, GRACE, self._unanswered)

    def _unanswered(self) -> None:
        self.abandon()
        self._end(
            _errors.decode(("cancelled", f"worker {self.connection.worker!r} does not answer"), self._cause)
        )


def ask(connection: Connection) -> Call[_wire.Frame]:
    """Makes a call whose result is the answering frame."""
    return Call(connection, lambda _, frame: frame)
