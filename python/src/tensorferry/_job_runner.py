"""Running the jobs of a channel."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, final

from . import _errors, _jobs, _wire
from ._connection import Connection
from ._errors import CancelledError, ClosedError, Error, InvalidError, UnavailableError, WorkerLostError
from ._inbox import Inbox
from ._pass import Pass
from ._session import Session
from ._values import Message

_log = logging.getLogger("tensorferry")
_NOTHING = ("", 0, 0)


@final
class Assignment:
    """One attempt at a job, as its runner's function gets it. Any thread may use it."""

    def __init__(self, connection: Connection, attempt: tuple[str, int], input: Pass) -> None:
        #: The job's id, and the number of the attempt, from 1.
        self.id, self.attempt = attempt
        #: The job's pass. It is released when the function returns; views stay valid.
        self.input = input
        #: Goes with the result.
        self.result_metadata: dict[str, str] = {}
        #: Set when the job has been cancelled by force or given up: its result is of no more use.
        self.aborted = threading.Event()
        self._connection, self._stopping = connection, False

    def __repr__(self) -> str:
        return f"<tensorferry.Assignment {self.id}, attempt {self.attempt}>"

    def log(self, text: str) -> None:
        """Sends a line to the job's submitter, if the rate allows."""
        self._report(logs=((_wire.reason(_wire.text("a log line", text)),),))

    def progress(self, done: int, total: int = 0) -> None:
        """Says how far the whole job has come."""
        self._report(progress=_fraction("job", done, total))

    def step(self, name: str, done: int = 0, total: int = 0) -> None:
        """Says which step the job is at, and how far that has come. If the job has been asked
        to stop, it raises CancelledError, which the function should let through."""
        if self._stopping:
            raise CancelledError(f"job {self.id} has been cancelled")
        self._report(step=_fraction(_wire.reason(_wire.text("a step's name", name)), done, total))

    def _report(
        self,
        phase: int = 0,
        error: tuple[str, str] | None = None,
        progress: tuple[str, int, int] = _NOTHING,
        step: tuple[str, int, int] = _NOTHING,
        logs: tuple[tuple[str], ...] = (),
    ) -> None:
        attempt = (self.id, self.attempt)
        self._connection.link.post(
            _wire.encode(_wire.JOB_REPORT, attempt, phase, error, progress, step, logs)
        )


def _fraction(name: str, done: int, total: int) -> tuple[str, int, int]:
    if not (0 <= done < 1 << 64 and 0 <= total < 1 << 64):
        raise InvalidError(f"progress must be two counts, not {done!r} of {total!r}")
    return name, int(done), int(total)


Function = Callable[[Assignment], Mapping[str, Any] | None]


class Enlistment(Inbox[int | Assignment]):
    """A runner of jobs. Its items are the worker's limit on them, and then the jobs.

    answer and fail run on the connection's thread, so that a job hears of its end while it runs.
    """

    def __init__(self, client: Session, connection: Connection, function: Function) -> None:
        self._client, self._function = client, function
        self._running: dict[tuple[str, int], Assignment] = {}
        super().__init__(connection)

    def answer(self, frame: _wire.Frame) -> None:
        if frame[0] == _wire.ASSIGN:
            given = Pass(self.connection, frame[4][0][0], self.connection)
            self._running[frame[2][:2]] = job = Assignment(self.connection, frame[2][:2], given)
            self.items.put(job)
        elif frame[0] == _wire.HALT:
            self._halt(self._running.get(frame[2][:2]), frame[3] == _wire.AT_ONCE)
        elif frame[2]:  # a Reply or a Detached
            self.fail(_errors.decode(frame[2]))
        else:
            self.items.put(frame[3])

    def fail(self, error: Error) -> None:
        for job in self._running.copy().values():
            self._halt(job, True)
        self.items.put(error)

    @staticmethod
    def _halt(job: Assignment | None, at_once: bool) -> None:
        if job is not None:
            job._stopping = True
            if at_once:
                job.aborted.set()

    def serve(self, channel: str, labels: list[str], mandatory: list[str], concurrency: int) -> None:
        threads, name = None, os.environ.get("TENSORFERRY_RUNNER", "")
        try:
            frame = _wire.encode(_wire.ENLIST, self.id, channel, labels, mandatory, concurrency, name)
            self.connection.check_may_wait()
            self.connection.link.post(frame)
            while not isinstance(item := self.items.get(), Error):
                if isinstance(item, int):
                    threads = ThreadPoolExecutor(item, "tensorferry-job") if item > 1 else None
                elif threads is None:
                    self._run(item)
                else:
                    threads.submit(self._run, item)
                del item
            if not isinstance(item, ClosedError):
                raise item
        finally:
            self.cancel()
            self.fail(ClosedError("the runner has stopped"))
            if threads is not None:
                threads.shutdown(cancel_futures=True)

    def _run(self, job: Assignment) -> None:
        phase, why = _wire.INTERRUPTED, "it was interrupted"
        try:
            result = None if job.aborted.is_set() else self._function(job)
            if result is not None or job.result_metadata:
                frame = _wire.encode(_wire.JOB_RESULT, (job.id, job.attempt))
                message = Message((), {} if result is None else result, job.result_metadata)
                _jobs.enclose(self._client, self.connection, frame, message, None, None)
            phase = _wire.COMPLETED
        except Exception as error:  # noqa: BLE001 - it fails the job, and not the runner
            why = f"{type(error).__name__}: {error}"
            if not isinstance(error, (WorkerLostError, UnavailableError, ClosedError)):
                phase = _wire.FAILED
            if not job._stopping:
                _log.exception("job %s failed", job.id)
        finally:
            del self._running[job.id, job.attempt]
            job.input.close()
            job._report(_wire.INTERRUPTED if job.aborted.is_set() else phase, ("rejected", _wire.reason(why)))
