"""Requests that have one answer."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from . import _errors, _wire
from ._connection import GRACE, Connection
from ._errors import Error

if TYPE_CHECKING:
    import asyncio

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
            if self._result:  # the answer came first, and the alarm would keep it alive
                self.connection.loop.clear_alarm(self.id)
        return self

    def then(self, callback: Callable[[], object]) -> Call[T]:
        """Before send: runs callback on the connection's thread, in place of waking a waiter."""
        self._notify = callback
        return self

    def run(self, timeout: float | None, kind: int, *fields: object) -> T:
        self.connection.check_may_wait()
        try:
            return self.send(timeout, kind, *fields).wait()
        except BaseException:
            self.abandon()
            raise

    async def run_async(self, timeout: float | None, kind: int, *fields: object) -> T:
        answered, notify = async_signal(self.abandon)
        try:
            self.then(notify).send(timeout, kind, *fields)
            await answered.wait()
            return self.take()
        except BaseException:
            self.abandon()
            raise

    def wait(self) -> T:
        """Waits for the answer to send. If that is interrupted, the caller must abandon it."""
        self._answered.acquire()
        return self.take()

    def error(self) -> Error | None:
        return self._result[0] if isinstance(self._result[0], Error) else None

    def take(self) -> T:
        """Returns the answer. It lives as long as the call, so abandon can still take it back."""
        if isinstance(result := self._result[0], Error):
            raise _errors.fresh(result)
        return result

    def abandon(self) -> None:
        """Withdraws the request. The worker takes back whatever it has answered with,
        before it reads a later request, so no pass is lost or overtaken."""
        self.connection.forget(self.id)
        if not any(isinstance(result, Error) for result in self._result):
            self.connection.link.post(_wire.encode(_wire.CANCEL, self.id, False, True))
        self._result.clear()

    def answer(self, frame: _wire.Frame) -> None:
        failure = None
        if frame[0] == _wire.REPLY:
            failure = frame[2]
        elif frame[0] == _wire.PROGRESS:
            failure = frame[3]
        self._end(_errors.decode(failure, self._cause) if failure else self._convert(self.connection, frame))

    def fail(self, error: Error) -> None:
        self._end(error)

    def _end(self, result: T | Error) -> None:
        self.connection.forget(self.id)
        self._result.append(result)
        notify, self._notify = self._notify, lambda: None  # it may refer to this call
        notify()

    def _expire(self, timeout: float) -> None:
        """Cancels, but waits a little: an answer may be on its way, or say what was lacking."""
        if self.id in self.connection.pending:
            self._cause = _errors.timed_out(timeout)
            self.connection.link.post(_wire.encode(_wire.CANCEL, self.id))
            self.connection.loop.set_alarm(self.id, GRACE, self._unanswered)

    def _unanswered(self) -> None:
        self.abandon()
        self._end(_errors.unanswered(self.connection.worker, self._cause))


def ask(connection: Connection) -> Call[_wire.Frame]:
    """Makes a call whose result is the answering frame."""
    return Call(connection, lambda _, frame: frame)


def async_signal(too_late: Callable[[], object] = lambda: None) -> tuple[asyncio.Event, Callable[[], None]]:
    """Returns an event of the running asyncio loop, and a function with which any thread sets it.
    Once that loop has closed, the function calls too_late instead."""
    import asyncio

    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def signal() -> None:
        try:
            loop.call_soon_threadsafe(event.set)
        except RuntimeError:
            too_late()

    return event, signal
