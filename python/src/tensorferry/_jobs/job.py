"""A job, as its submitter sees it."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, final

from .. import _errors, _native
from .._errors import Error, ExpiredError, InvalidError, Timeout, UnavailableError
from .._io import aio
from .._io.deadline import Deadline
from .._io.session import Session
from .._pass import Pass
from .._protocol import checks, frames, requests
from . import labels as _labels
from . import secrets as _secrets
from .labels import Labels


def query(
    session: Session,
    timeout: float | None,
    job: str,
    logs: bool = False,
    urge: int = 0,
    reason: str = "",
    run: str = "",
    everywhere: bool = False,
) -> Any:
    job, reason = checks.text("a job's id", job), checks.reason(checks.text("a reason", reason))
    return json.loads(session.ask(timeout, frames.JOB_QUERY, job, logs, 0, urge, reason, run, everywhere)[4])


def urge(force: bool) -> int:
    return frames.AT_ONCE if force else frames.GRACEFULLY


def query_run(
    session: Session, timeout: float | None, run: str, worker: str | None, urge: int = 0, reason: str = ""
) -> list[dict[str, Any]]:
    """Lists or cancels the jobs of a run that one worker owns, or with None, that any does."""
    if not checks.text("a run's id", run):
        raise InvalidError("a run's id is empty")
    jobs = f"{worker or session.current.worker}/*"
    answer = query(session, timeout, jobs, urge=urge, reason=reason, run=run, everywhere=not worker)
    if "unanswered" in answer:
        raise _incomplete(run, answer)
    return list(answer["jobs"])


def _incomplete(run: str, answer: Mapping[str, Any]) -> UnavailableError:
    silent = "; ".join(answer["unanswered"])
    error = UnavailableError(f"run {run!r} may have further jobs on workers that did not answer: {silent}")
    error.jobs = answer["jobs"]
    return error


def order(
    channel: str,
    graph: str,
    labels: Labels | Iterable[Iterable[str]],
    exclude: Labels,
    attempts: int,
    queue: bool,
    patience: float,
    keep: float | None,
    weights: str | Iterable[str],
    run: str,
    secrets: Mapping[str, str] | None,
) -> tuple[object, ...]:
    """Returns the fields of a Job frame after its id."""
    if keep == 0:
        raise InvalidError("keep must be more than zero")
    target = checks.text("a channel", channel), checks.text("a graph's name", graph)
    hashes = _labels.words(weights, "a hash of weights")
    demand = *target, _labels.alternatives(labels), _labels.words(exclude), hashes
    times = _microseconds("patience", patience), _microseconds("keep", keep)
    attempts = checks.count("attempts", attempts, 1, 1 << 31)
    return demand, attempts, not queue, *times, checks.text("a run's id", run), _secrets.pairs(secrets)


def _microseconds(what: str, seconds: float | None) -> int:
    return math.ceil(round((_native.seconds(what, seconds) or 0) * 1e6, 3))


@final
class Job:
    """A job that is under way, made by Client.submit_job. It is for one thread at a time.

    Unless it is detached, leaving a with block or dropping it cancels it gracefully.
    """

    def __init__(
        self, session: Session, timeout: float | None, on_log: Callable[[dict[str, Any]], object] | None
    ) -> None:
        self._session, self._on_log = session, on_log
        self._deadline = Deadline(timeout, session.current.worker)
        self._status: dict[str, Any] = {}
        self._end: list[Pass | Error | None] = []
        self._connection = session.connection(timeout)
        self._inbox = self._connection.inbox()

    def _begin(
        self,
        order: tuple[object, ...],
        tensors: Mapping[str, Any],
        metadata: Mapping[str, str] | None,
        timeout: float | None,
        queue: bool,
        stream: Any,
        traceparent: str | None,
    ) -> None:
        try:
            frame = _native.encode(frames.JOB, self._inbox.id, *order)
            # A send that must not wait for room has no deadline of its own.
            blocks = queue or timeout is None
            send = self._connection.send(
                self._session,
                timeout if queue else 0,
                blocks,
                stream,
                (),
                tensors,
                metadata,
                timeout,
                None,
                frame,
                traceparent,
            )
            self._await_acceptance(send)
            if not self._take(self._deadline.max_silence()):
                raise self._deadline.error()
        except BaseException as error:
            self.close()
            if isinstance(error, Error):
                raise _errors.fresh(_errors.underlying(error)) from None
            raise
        if not self._status:
            self._outcome()

    def _await_acceptance(self, send: _native.Send) -> None:
        try:
            if not send.wait(frames.ACCEPTED, self._deadline.max_silence()):
                raise self._deadline.error()
        finally:
            send.interrupt()
        if (error := send.error(frames.ACCEPTED)) is not None:
            raise error

    @property
    def id(self) -> str:
        """Names it to any client. It starts with the worker that owns it."""
        return str(self._status["id"])

    def __repr__(self) -> str:
        return f"<tensorferry.Job {self._status.get('id')}>"

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns what `tensorferry job status --json` prints."""
        return (
            self._status
            if "ended" in self._status
            else dict(query(self._session, timeout, self.id)["jobs"][0])
        )

    def cancel(self, *, force: bool = False, reason: str = "", timeout: float | None = None) -> None:
        """Client.cancel_job."""
        query(self._session, timeout, self.id, urge=urge(force), reason=reason)

    def _take(self, timeout: float | None) -> bool:
        """Handles the next frame, and reports whether one came. It stays in the inbox until
        it has had its effect, so that an interrupt loses nothing."""
        frame = self._inbox.peek(timeout)
        if frame is None:
            return False
        if frame[0] == frames.NO_ANSWER:
            self._end = self._end or [_errors.decode(frame[1])]
            return True
        _, _, body, last, parcels, *_ = frame
        answer = json.loads(body)
        status = self._status = answer["jobs"][0]
        if last and "code" in status:
            error = _errors.decode((status["code"], f"job {status['id']}: {status['reason']}"))
            self._end = [Timeout(str(error)) if isinstance(error, ExpiredError) else error]
        elif last:
            self._end = [parcels[0][0] if parcels else None]
        self._inbox.get(0)
        if self._on_log is not None:
            for line in answer.get("logs", ()):
                self._on_log(line)
        return True

    def _outcome(self) -> Pass | None:
        if isinstance(end := self._end[0], Error):
            raise _errors.fresh(end)
        return end

    def _is_kept(self) -> bool:
        return self._end[0] is None and "result" in self._status

    def _fetch(self, connection: _native.Connection, timeout: float | None) -> _native.Inbox:
        return connection.call(timeout, *requests.fetch(self._status["result"], None, False))

    def result(self, *, timeout: float | None = None) -> Pass | None:
        """Waits for the outcome, and returns the result, or None if the runner gave none.

        timeout bounds only this wait. The job's failure is NotFoundError if nothing matches,
        FullError if all were full, UnavailableError if all refused, RejectedError if its runner
        failed it, WorkerLostError if its attempts are used up, Timeout or CancelledError.
        """
        timeout, start = _native.seconds("the timeout", timeout), time.monotonic()
        while not self._end:
            left = math.inf if timeout is None else max(start + timeout - time.monotonic(), 0)
            silence = self._deadline.max_silence()
            if silence is not None and silence < left:
                if not self._take(silence):
                    raise self._deadline.error()
            elif not self._take(left):
                raise Timeout(f"timed out after {timeout:g} s: job {self.id} is {self._status['state']}")
        if self._is_kept():
            self._end = [self._fetch(self._session.connection(timeout), timeout).one_pass(self._session)]
        return self._outcome()

    async def aresult(self) -> Pass | None:
        """result, for asyncio. Cancelling it leaves the job running."""
        while not self._end:
            if not self._take(0) and not await self._deadline.arrival(self._inbox):
                raise self._deadline.error()
        if self._is_kept():
            call = self._fetch(await self._session.connection_async(None), None)
            self._end = [(await aio.answered(call)).one_pass(self._session)]
        return self._outcome()

    def close(self) -> None:
        """Gives up the outcome, and cancels the job gracefully unless it is detached or has ended."""
        if hasattr(self, "_inbox") and not self._end:  # else the connection had ended
            closed = "closed", "the job is closed"
            self._end = [_errors.decode(closed)]
            self._inbox.close()
            self._connection.post(frames.CANCEL, self._inbox.id)
            self._inbox.put((frames.NO_ANSWER, closed))  # for a thread that waits

    __del__ = close

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
