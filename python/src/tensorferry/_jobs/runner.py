"""Running the jobs of a channel."""

from __future__ import annotations

import logging
import os
import queue
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, final

from .. import _errors, _native
from .._errors import CancelledError, ClosedError, Error, InvalidError, UnavailableError, WorkerLostError
from .._io.session import Session
from .._native import Connection
from .._pass import Pass
from .._protocol import checks, frames
from .secrets import Secrets, hide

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
        #: The id of its run, or "".
        self.run = ""
        #: The hashes that the job names. Client.weights gives each without a download.
        self.weights: tuple[str, ...] = ()
        #: The job's secrets by name. The worker hides them in whatever the runner reports.
        self.secrets: Mapping[str, str] = Secrets(())
        #: Goes with the result.
        self.result_metadata: dict[str, str] = {}
        #: Set when the job has been cancelled by force or given up: its result is of no more use.
        self.aborted = threading.Event()
        self._connection, self._stopping = connection, False
        self._stop_reason = ""

    def __repr__(self) -> str:
        return f"<tensorferry.Assignment {self.id}, attempt {self.attempt}>"

    def log(self, text: str, *, stream: str = "stdout") -> None:
        """Sends a line to the job's submitter, if the rate allows. stream is "stdout" or "stderr"."""
        if stream not in ("stdout", "stderr"):
            raise InvalidError(f'stream must be "stdout" or "stderr", not {stream!r}')
        set_by_workers = 0, "", 0  # its time, step and attempt
        self._report(logs=((checks.reason(checks.text("a log line", text)), *set_by_workers, stream),))

    def progress(self, done: int, total: int = 0) -> None:
        """Says how far the whole job has come."""
        self._report(progress=_fraction("job", done, total))

    def step(self, name: str, done: int = 0, total: int = 0) -> None:
        """Says which step the job is at, and how far that has come. If the job has been asked
        to stop, it raises CancelledError, which the function should let through."""
        if self._stopping:
            reason = f": {self._stop_reason}" if self._stop_reason else ""
            raise CancelledError(f"job {self.id} has been cancelled{reason}")
        self._report(step=_fraction(checks.reason(checks.text("a step's name", name)), done, total))

    def _report(
        self,
        phase: int = 0,
        error: tuple[str, str] | None = None,
        progress: tuple[str, int, int] = _NOTHING,
        step: tuple[str, int, int] = _NOTHING,
        logs: tuple[tuple[str, int, str, int, str], ...] = (),
    ) -> None:
        attempt = (self.id, self.attempt)
        self._connection.post(frames.JOB_REPORT, attempt, phase, error, progress, step, logs)


def _fraction(name: str, done: int, total: int) -> tuple[str, int, int]:
    return name, checks.count("progress", done), checks.count("the total", total)


Function = Callable[[Assignment], Mapping[str, Any] | None]


class JobRunner:
    """A runner of jobs. Its frames are handled on the connection's background thread, so that
    a job learns of its end while it runs."""

    def __init__(self, session: Session, function: Function) -> None:
        self._session, self._function = session, function
        self._connection = session.connection()
        self._inbox = self._connection.inbox()
        self._running: dict[tuple[str, int], Assignment] = {}
        # The worker's limit on jobs, then the jobs, and last why there are no more.
        self._items: queue.SimpleQueue[int | Assignment | Error] = queue.SimpleQueue()
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a signal's handler may close the client while its thread has this
        self._begun: set[Assignment] = set()  # given to the function, and not yet reported as ended
        self._resigned = False

    def _begin(self, job: Assignment) -> bool:
        """Reports whether the job may be given to the function."""
        with self._lock:
            if self._resigned:
                return False
            self._begun.add(job)
            return True

    def _resign(self) -> None:
        """Tells the worker, once, which jobs are interrupted. It takes the others back as never begun."""
        if os.getpid() != self._pid:
            return  # the jobs are those of the process that forked this one
        with self._lock:
            if self._resigned:
                return
            self._resigned = True
            for job in self._begun.copy():
                job._report(frames.INTERRUPTED, ("cancelled", "it has stopped serving"))
            unless_accepted, undo = False, True
            self._connection.post(frames.CANCEL, self._inbox.id, unless_accepted, undo)

    def _handle_frames(self) -> None:
        while not self._inbox.watch(self._handle_frames):
            frame = self._inbox.get(0)
            if frame is not None and (error := self._handle(frame)) is not None:
                self._stop(error)
                return

    def _handle(self, frame: frames.Frame) -> Error | None:
        if frame[0] == frames.NO_ANSWER:
            return _errors.decode(frame[1])
        if frame[0] == frames.ASSIGN:
            self._running[frame[2][:2]] = job = Assignment(self._connection, frame[2][:2], frame[4][0][0])
            if len(frame) > 7:  # a frame may end early
                job.run, job.weights, job.secrets = frame[5], tuple(frame[6]), Secrets(frame[7])
            self._items.put(job)
        elif frame[0] == frames.HALT:
            self._halt(self._running.get(frame[2][:2]), frame[3] == frames.AT_ONCE, *frame[4:5])
        elif frame[2]:  # a Reply or a Detached
            return _errors.decode(frame[2])
        else:
            self._items.put(frame[3])
        return None

    def _stop(self, error: Error) -> None:
        for job in self._running.copy().values():
            self._halt(job, True)
        self._items.put(error)

    @staticmethod
    def _halt(job: Assignment | None, at_once: bool, reason: str = "") -> None:
        if job is not None:
            job._stop_reason = job._stop_reason or reason
            job._stopping = True
            if at_once:
                job.aborted.set()

    def serve(self, channel: str, labels: list[str], mandatory: list[str], concurrency: int) -> None:
        threads, name = None, os.environ.get("TENSORFERRY_RUNNER", "")
        try:
            self._connection.check_may_wait()
            self._session.before_close.add(self._resign)
            self._handle_frames()
            self._connection.post(
                frames.ENLIST, self._inbox.id, channel, labels, mandatory, concurrency, name
            )
            while not isinstance(item := self._items.get(), Error):
                if isinstance(item, int):
                    threads = ThreadPoolExecutor(item, "tensorferry-job") if item > 1 else None
                elif threads is None:
                    self._run(item)
                else:
                    threads.submit(self._run, item)
                del item
            if not isinstance(item, ClosedError) and not self._resigned:  # else the client is closing
                raise item
        finally:
            stopped = "closed", "the runner has stopped"
            self._resign()
            self._session.before_close.discard(self._resign)
            self._inbox.close()
            self._inbox.put((frames.NO_ANSWER, stopped))  # which ends the watch
            self._stop(_errors.decode(stopped))
            if threads is not None:
                threads.shutdown(cancel_futures=True)
            for job in self._running.copy().values():
                job.input.close()

    def _send_result(self, job: Assignment, result: Mapping[str, Any]) -> None:
        frame = _native.encode(frames.JOB_RESULT, (job.id, job.attempt))
        try:
            self._connection.send(
                self._session, None, True, None, (), result, job.result_metadata, None, None, frame
            )
        except Error as error:
            raise _errors.fresh(_errors.underlying(error)) from None

    def _run(self, job: Assignment) -> None:
        if not self._begin(job):
            return
        phase, why = frames.INTERRUPTED, "it was interrupted"
        try:
            result = None if job.aborted.is_set() else self._function(job)
            if result is not None or job.result_metadata:
                self._send_result(job, {} if result is None else result)
            phase = frames.COMPLETED
        except Exception as error:  # noqa: BLE001 - it fails the job, and not the runner
            why = f"{type(error).__name__}: {error}"
            if not isinstance(error, (WorkerLostError, UnavailableError, ClosedError)):
                phase = frames.FAILED
            if job.secrets and not job._stopping:
                _log.error("job %s failed\n%s", job.id, hide(traceback.format_exc(), job.secrets))
            elif not job._stopping:
                _log.exception("job %s failed", job.id)
        finally:
            del self._running[job.id, job.attempt]
            job.input.close()
            job._report(
                frames.INTERRUPTED if job.aborted.is_set() else phase, ("rejected", checks.reason(why))
            )
            self._begun.discard(job)
