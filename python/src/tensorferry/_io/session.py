"""A client's life: its connections, one after another, and its end."""

from __future__ import annotations

from collections.abc import Callable

from .. import _native
from .._errors import ClosedError
from .._native import Connection, Inbox
from .._protocol.frames import Frame
from . import aio, background, failures, greeting, process, starting
from .process import LINGER

#: How long a call that gave up waits for the worker to say what came of it.
GRACE = 0.5


class Session:
    """What all of a client's calls stand on. Once a connection has ended, the next call makes another.

    Open passes and sends refer to it, so that it is not collected before they have ended.
    """

    def __init__(self, directory: str, target: greeting.Target, name: str, wait: float) -> None:
        self.directory, self._target, self._name, self._wait = directory, target, name, wait
        self.closed = False
        #: Each posts what the worker must know before the client leaves.
        self.before_close: set[Callable[[], None]] = set()
        self.current = self._dial(None if target.start else wait)

    def _dial(self, timeout: float | None) -> Connection:
        wait, answer_timeout = self._wait, greeting.ANSWER_TIMEOUT
        if timeout is not None:
            wait, answer_timeout = min(wait, timeout), max(timeout, GRACE)
        if self._target.start:
            connection = starting.find(self.directory, self._target, self._name, answer_timeout, self.check)
        else:
            connection = greeting.find(
                self.directory, self._target, self._name, wait, answer_timeout, self.check
            )
        try:
            background.start(connection, self.directory, self._name)
            _native.warm_up_gpus()
            process.close_at_exit(self)
        except BaseException:
            connection.close(False, 0)
            raise
        return connection

    def check(self) -> None:
        if self.closed:
            raise ClosedError(f"the client of worker {self.current.worker!r} is closed")

    def connection(self, timeout: float | None = None) -> Connection:
        if self.current.ended or self.closed:
            self._reconnect(timeout)
        return self.current

    def _reconnect(self, timeout: float | None) -> None:
        self.check()
        connection = self._dial(_native.seconds("the timeout", timeout))
        # No other thread runs between this test and its assignment, which call nothing.
        if self.current.ended and not self.closed:
            self.current = connection
        else:
            connection.close(False, 0)
        self.check()

    async def answer(self, timeout: float | None, kind: int, *fields: object) -> Inbox:
        """Makes a call for asyncio, and returns it once it has its answer."""
        return await aio.answered((await self.connection_async(timeout)).call(timeout, kind, *fields))

    async def connection_async(self, timeout: float | None) -> Connection:
        import asyncio

        if not self.current.ended:
            return self.connection()
        return await asyncio.to_thread(self.connection, timeout)

    def ask(self, timeout: float | None, kind: int, *fields: object) -> Frame:
        return self.connection(timeout).call(timeout, kind, *fields).reply()

    def close(self, failed: bool | None, linger: float | None) -> None:
        self.closed = True
        try:
            for callback in self.before_close.copy():
                callback()
            if not failed and self.current.has_open_passes():
                for value in failures.left_by_failures():
                    self.current.abandon(value)
        finally:
            self.current.close(failed, linger)

    def close_after(self, error: BaseException | None) -> None:
        """Closes at the end of a with block."""
        failed = failures.is_failure(error)
        self.close(failed, process.LINGER_AFTER_FAILURE if failed else LINGER)

    def __del__(self) -> None:
        if hasattr(self, "current"):
            self.current.close(False, 0)
