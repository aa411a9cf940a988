"""A client's life: its connections, one after another, and its end."""

from __future__ import annotations

import atexit
import concurrent.futures
import sys
import weakref
from collections.abc import Iterable
from types import TracebackType
from typing import Any

from . import _calls, _fork, _greeting, _send, _torch, _wire
from ._batch import Batch
from ._connection import GRACE, Connection
from ._errors import ClosedError, InvalidError
from ._memory import HOST
from ._pass import verdict_after
from ._send import Send
from ._values import Message

# How long closing waits for sends that have not been accepted.
_LINGER = 30.0


class Session:
    """What all of a client's calls stand on. Once a connection has ended, the next call makes another."""

    def __init__(self, directory: str, worker: str | None, gpu: str | None, name: str, wait: float) -> None:
        self._directory, self._wanted, self._name, self._wait = directory, (worker, gpu), name, wait
        self._closed = False
        self._current = self._dial(None)
        _sessions.add(self)

    @property
    def worker(self) -> str:
        """The name of the worker."""
        return self._current.worker

    def _dial(self, timeout: float | None) -> Connection:
        wait, patience = self._wait, _greeting.PATIENCE
        if timeout is not None:
            wait, patience = min(wait, timeout), max(timeout, GRACE)
        greeted = _greeting.find(self._directory, *self._wanted, self._name, wait, patience, self._check)
        return Connection(greeted, self._directory, self._name)

    def _connection(self, timeout: float | None = None) -> Connection:
        if self._current.error is not None and not self._closed:
            connection = self._dial(timeout)
            with _fork.lock:
                if self._current.error is not None:
                    self._current = connection
                if self._current is not connection or self._closed:
                    connection.close(_wire.FINISH)
        self._check()
        return self._current

    def _check(self) -> None:
        if self._closed:
            raise ClosedError(f"the client of worker {self.worker!r} is closed")

    async def _connection_async(self, timeout: float | None) -> Connection:
        import asyncio

        if self._current.error is None:
            return self._connection()
        return await asyncio.to_thread(self._connection, timeout)

    def _ask(self, timeout: float | None, kind: int, *fields: object) -> _wire.Frame:
        timeout = _wire.seconds("the timeout", timeout)
        return _calls.ask(self._connection(timeout)).run(timeout, kind, *fields)

    def _begin(
        self,
        connection: Connection,
        messages: Iterable[Message],
        timeout: float | None,
        block: bool,
        stream: Any,
        enclosed: bytes = b"",
    ) -> Send:
        if block:
            connection.check_may_wait()
        if not isinstance(messages, Iterable):
            raise InvalidError(f"a batch is a list of Message, not a {type(messages).__name__}")
        batch = Batch(list(messages), connection.worker, _torch.stream_handle(stream))
        if enclosed:
            batch.enclose(enclosed)
        device = None
        if batch.gpu != HOST:
            from ._export import prepare

            device = prepare(connection, batch, timeout)
        send = Send(connection, connection.next_id(), batch.routes, self)
        _send.run(send, lambda: send.begin(batch, device, timeout, block), block)
        return send

    def close(self, *, timeout: float | None = _LINGER) -> None:
        """Waits up to timeout for sends to be accepted, finishes the passes that have no
        verdict, and makes blocked calls raise ClosedError. Views stay valid."""
        self._close(_wire.FINISH, _wire.seconds("the timeout", timeout))

    def _close(self, verdict: int, linger: float | None) -> None:
        self._closed = True
        connection = self._current
        if connection.in_callback():
            connection.close(verdict)
            return
        try:
            sends = [
                one for one in connection.pending.copy().values() if isinstance(one, Send) and one.lingers
            ]
            concurrent.futures.wait([send.transfer.accepted for send in sends], linger)
        finally:
            connection.close(verdict)
        connection.quiet.wait(GRACE)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        verdict = verdict_after(error)
        self._close(verdict, _LINGER if verdict == _wire.FINISH else 0)

    def __del__(self) -> None:
        if hasattr(self, "_current") and not self._closed:
            self._current.close(_wire.FINISH)


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


@atexit.register
def _close_sessions() -> None:
    """Closes as a with block around the whole program would have, except that any
    sys.exit is a clean end: Python does not tell its status."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for session in list(_sessions):
        session.__exit__(None, error, None)
