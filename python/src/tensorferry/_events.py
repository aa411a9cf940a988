"""Subscribing to a worker's events, and emitting an application's."""

from __future__ import annotations

import json
import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, final

from . import _calls, _errors, _greeting, _rundir, _wire
from ._connection import Connection
from ._errors import InvalidError, UnreachableError, WorkerLostError
from ._link import Link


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
        self._link: Link | None = None
        self._worker, self._timeout = worker, math.inf if timeout is None else timeout
        self._frames: deque[_wire.Frame] = deque()
        self._lines: deque[bytes] = deque()
        start = "" if cursor is None else _wire.text("a cursor", cursor)
        request = _wire.encode(_wire.SUBSCRIBE, _wire.VERSION, worker, start, bool(follow), bool(new))
        self._link = link = _rundir.dial(directory, worker)
        link.post(request)
        self._read(link, time.monotonic() + _greeting.PATIENCE)

    def _read(self, link: Link, deadline: float) -> None:
        try:
            while not self._frames:
                self._frames.extend(_greeting.next_frames(link, self._worker, deadline))
        except UnreachableError:
            self.close()
            raise WorkerLostError(
                f"the events of worker {self._worker!r} broke off: "
                "it has died, or cut off a subscriber that did not read"
            ) from None
        frame = self._frames.popleft()
        if frame[0] == _wire.EVENTS:
            self._lines.extend(frame[1].splitlines())
        elif frame[0] == _wire.BYE:
            self.close()
            if frame[1]:
                raise _errors.decode(frame[1])

    def __iter__(self) -> Events:
        return self

    def __next__(self) -> dict[str, Any]:
        deadline = time.monotonic() + self._timeout
        while not self._lines:
            if self._link is None:
                raise StopIteration
            try:
                self._read(self._link, deadline)
            except _errors.FullError:
                raise
            except _errors.Timeout:
                raise _errors.Timeout(f"no event came within {self._timeout:g} s") from None
        event: dict[str, Any] = json.loads(self._lines.popleft())
        self.cursor = event["cursor"]
        return event

    def close(self) -> None:
        """Ends the subscription."""
        link, self._link = self._link, None
        self._lines.clear()
        if link is not None:
            link.close()

    __del__ = close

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
        connection.link.post(_wire.encode(_wire.BEGIN, 0, self._id, parent))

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
        if self._open and self._connection.error is None:
            self._open = False
            self._connection.link.post(_wire.encode(_wire.CONCLUDE, 0, self._id, cancel))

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
    text = _wire.text
    if not isinstance(subjects or {}, Mapping) or len(subjects or ()) > _wire.MAX_PASSES:
        raise InvalidError("subjects must be a small dict of str to str")
    if not all(type(count) is int and 0 <= count < 1 << 64 for count in (done, total)):
        raise InvalidError(f"done and total must be ints that are not negative, not {done!r} and {total!r}")
    pairs = [(text("a subject's key", k), text("a subject", v)) for k, v in (subjects or {}).items()]
    reply = _calls.ask(connection).run(
        _wire.seconds("the timeout", timeout),
        _wire.EMIT,
        operation,
        text("a kind", kind),
        text("a severity", severity),
        pairs,
        text("a summary", summary),
        text("a reason", reason),
        done,
        total,
    )
    return str(json.loads(reply[4])["result"])
