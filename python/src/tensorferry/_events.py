"""Subscribing to a worker's events, and emitting an application's."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, final

from . import _errors
from ._errors import InvalidError, UnreachableError, WorkerLostError
from ._io import greeting
from ._io.session import GRACE
from ._native import Connection
from ._protocol import checks, frames


@final
class Events:
    """A worker's events, as the dicts that `tensorferry events --json` prints.

    It has a connection of its own. After a Timeout, iterating may go on.
    """

    def __init__(
        self, directory: str, worker: str, cursor: str | None, follow: bool, new: bool, timeout: float | None
    ) -> None:
        #: Resumes after the last event that was returned.
        self.cursor = cursor
        self._worker, self._timeout = worker, timeout
        self._lines: deque[bytes] = deque()
        start = "" if cursor is None else checks.text("a cursor", cursor)
        # It has no background thread, so a loop that does not read holds the worker's frames back.
        self._connection = greeting.dial(directory, worker)
        self._inbox = self._connection.greeting()
        self._connection.post(frames.SUBSCRIBE, frames.VERSION, worker, start, bool(follow), bool(new))
        self._open = True
        self._read(greeting.ANSWER_TIMEOUT if timeout is None else max(timeout, GRACE))

    def _read(self, timeout: float | None) -> None:
        try:
            frame = greeting.next_frame(self._inbox, self._worker, timeout)
        except UnreachableError:
            if not self._open:  # another thread has closed it
                return
            self.close()
            raise WorkerLostError(
                f"the events of worker {self._worker!r} broke off: "
                "it has died, or cut off a subscriber that did not read"
            ) from None
        if frame[0] == frames.EVENTS:
            self._lines.extend(frame[1].splitlines())
        elif frame[0] == frames.BYE:
            self.close()
            if frame[1]:
                raise _errors.decode(frame[1])

    def __iter__(self) -> Events:
        return self

    def __next__(self) -> dict[str, Any]:
        timeout, start = self._timeout, time.monotonic()
        while not self._lines:
            if not self._open:
                raise StopIteration
            try:
                self._read(timeout and max(start + timeout - time.monotonic(), 0))
            except _errors.FullError:
                raise
            except _errors.Timeout:
                raise _errors.Timeout(f"no event came within {self._timeout:g} s") from None
        event: dict[str, Any] = json.loads(self._lines.popleft())
        self.cursor = event["cursor"]
        return event

    def close(self) -> None:
        """Ends the subscription."""
        self._open = False
        self._lines.clear()
        self._connection.hang_up()

    def __enter__(self) -> Events:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@final
class Operation:
    """A piece of an application's work, such as one generation. It ends in exactly one
    terminal event: its own, or else operation.abandoned when it is closed."""

    def __init__(self, connection: Connection, parent: int) -> None:
        self._connection, self._id, self._open = connection, connection.next_id(), True
        connection.post(frames.BEGIN, 0, self._id, parent)

    def operation(self) -> Operation:
        """Opens a child of this operation, which must be a root."""
        return Operation(self._connection, self._id)

    def emit(
        self,
        kind: str,
        *,
        subjects: Mapping[str, str] | None = None,
        summary: str = "",
        reason: str = "",
        severity: str = "",
        done: int = 0,
        total: int = 0,
        timeout: float | None = None,
    ) -> str:
        """Submits an event of the families prefill, generation or kv, and returns what
        became of it, such as "accepted". It never waits for a subscriber."""
        return emit(
            self._connection, self._id, kind, subjects, summary, reason, severity, done, total, timeout
        )

    def close(self) -> None:
        """Ends the operation."""
        self._conclude(cancel=False)

    def cancel(self) -> None:
        """close, for work that never began: without an event or a child, nothing is emitted."""
        self._conclude(cancel=True)

    def _conclude(self, cancel: bool) -> None:
        if self._open and not self._connection.ended:
            self._open = False
            self._connection.post(frames.CONCLUDE, 0, self._id, cancel)

    __del__ = close

    def __enter__(self) -> Operation:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def emit(
    connection: Connection,
    operation: int,
    kind: str,
    subjects: Mapping[str, str] | None,
    summary: str,
    reason: str,
    severity: str,
    done: int,
    total: int,
    timeout: float | None,
) -> str:
    text = checks.text
    if not isinstance(subjects or {}, Mapping) or len(subjects or ()) > frames.MAX_PASSES:
        raise InvalidError("subjects must be a small dict of str to str")
    pairs = [(text("a subject's key", k), text("a subject", v)) for k, v in (subjects or {}).items()]
    reply = connection.call(
        timeout,
        frames.EMIT,
        operation,
        text("a kind", kind),
        text("a severity", severity),
        pairs,
        text("a summary", summary),
        text("a reason", reason),
        checks.count("done", done),
        checks.count("total", total),
    ).reply()
    return str(json.loads(reply[4])["result"])
