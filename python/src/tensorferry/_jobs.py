"""A job, as its submitter sees it."""

from __future__ import annotations

import json
import math
import queue
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, final

from . import _errors, _wire
from ._connection import Connection
from ._errors import Error, ExpiredError, InvalidError, Timeout
from ._inbox import Inbox
from ._pass import Pass
from ._session import Session
from ._values import Message

if TYPE_CHECKING:
    from ._client_jobs import JobCalls

Labels = str | Iterable[str]
_News = tuple[dict[str, Any], bool, Pass | None]


def words(what: str, labels: Labels) -> list[str]:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        return [_wire.text(what, labels)]
    return [_wire.text(what, label) for label in labels]


def alternatives(labels: Labels | Iterable[Iterable[str]]) -> list[list[str]]:
    """Takes one label, one set of them, or a list of sets."""
    listed: list[Any] = (
        list(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
    )
    if all(isinstance(one, str) for one in listed):
        return [listed] if listed else []
    if any(isinstance(one, str) for one in listed):
        raise InvalidError(
            "labels must be a list of labels, or a list of alternative lists, and not a mixture"
        )
    return [words("a label", one) for one in listed]


def microseconds(what: str, seconds: float | None) -> int:
    return math.ceil((_wire.seconds(what, seconds) or 0) * 1e6)


def enclose(
    client: Session,
    connection: Connection,
    frame: bytes,
    message: Message,
    timeout: float | None,
    stream: Any,
) -> None:
    """Sends a pass with a frame about a job, and raises its failure as the job's own."""
    try:
        client._begin(connection, [message], timeout, True, stream, frame)
    except Error as error:
        raise _errors.fresh(_errors.underlying(error)) from None


class _Inbox(Inbox[_News]):
    def answer(self, frame: _wire.Frame) -> None:
        _, _, body, last, parcels, *_ = frame
        if last:
            self.connection.forget(self.id)
        result = Pass(self.connection, parcels[0][0], self.connection) if parcels else None
        self.put((json.loads(body), last, result))


@final
class Job:
    """A job that is under way, made by Client.submit_job. It is for one thread at a time.

    Unless it is detached, leaving a with block or dropping it cancels it gracefully.
    """

    def __init__(
        self, client: JobCalls, connection: Connection, on_log: Callable[[dict[str, Any]], object] | None
    ) -> None:
        self._client, self._on_log = client, on_log
        self._status: dict[str, Any] = {}
        self._end: list[Pass | Error | None] = []
        self._inbox = _Inbox(connection)

    def _begin(self, order: tuple[object, ...], message: Message, timeout: float | None, stream: Any) -> None:
        inbox = self._inbox
        try:
            frame = _wire.encode(_wire.JOB, inbox.id, *order)
            enclose(self._client, inbox.connection, frame, message, timeout, stream)
            self._take(inbox.items.get())
        except BaseException:
            self.close()
            raise
        if not self._status:
            self._outcome()

    @property
    def id(self) -> str:
        """Names it to any client. It starts with the worker that owns it."""
        return str(self._status["id"])

    def __repr__(self) -> str:
        return f"<tensorferry.Job {self._status.get('id')}>"

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns what `tensorferry job status --json` prints."""
        return self._status if "ended" in self._status else self._client.job_status(self.id, timeout=timeout)

    def cancel(self, *, force: bool = False, timeout: float | None = None) -> None:
        """Client.cancel_job."""
        self._client.cancel_job(self.id, force=force, timeout=timeout)

    def _take(self, item: _News | Error) -> None:
        if isinstance(item, Error):
            self._end = self._end or [item]
            return
        answer, last, result = item
        status = self._status = answer["jobs"][0]
        if last and "code" in status:
            error = _errors.decode((status["code"], f"job {status['id']}: {status['reason']}"))
            self._end = [Timeout(str(error)) if isinstance(error, ExpiredError) else error]
        elif last:
            self._end = [result]
        if self._on_log is not None:
            for line in answer.get("logs", ()):
                self._on_log(line)

    def _outcome(self) -> Pass | None:
        if isinstance(end := self._end[0], Error):
            raise _errors.fresh(end)
        return end

    def _is_kept(self) -> bool:
        return self._end[0] is None and "result" in self._status

    def result(self, *, timeout: float | None = None) -> Pass | None:
        """Waits for the outcome, and returns the result, or None if the runner gave none.

        timeout bounds only this wait. The job's failure is NotFoundError if nothing matches,
        FullError if all were full, UnavailableError if all refused, RejectedError if its runner
        failed it, WorkerLostError if its attempts are used up, Timeout or CancelledError.
        """
        timeout, start = _wire.seconds("the timeout", timeout), time.monotonic()
        while not self._end:
            try:
                left = None if timeout is None else max(start + timeout - time.monotonic(), 0)
                item = self._inbox.items.get(timeout=left)
            except queue.Empty:
                raise Timeout(
                    f"timed out after {timeout:g} s: job {self.id} is {self._status['state']}"
                ) from None
            self._take(item)
        if self._is_kept():
            self._end = [self._client.fetch(self._status["result"], timeout=timeout)]
        return self._outcome()

    async def aresult(self) -> Pass | None:
        """result, for asyncio. Cancelling it leaves the job running."""
        inbox = self._inbox
        while not self._end:
            if inbox.items.empty():
                await inbox.arrival()
            else:
                self._take(inbox.items.get())
        if self._is_kept():
            self._end = [await self._client.afetch(self._status["result"])]
        return self._outcome()

    def close(self) -> None:
        """Gives up the outcome, and cancels the job gracefully unless it is detached or has ended."""
        if hasattr(self, "_inbox") and not self._end:  # else the connection had ended
            closed = _errors.ClosedError("the job is closed")
            self._end = [closed]
            self._inbox.cancel()
            self._inbox.put(closed)  # for a thread that waits

    __del__ = close

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
