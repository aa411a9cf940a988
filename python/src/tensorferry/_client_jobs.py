"""A client's calls about jobs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _jobs, _wire
from ._client_recv import RecvCalls
from ._errors import InvalidError
from ._job_runner import Assignment, Enlistment
from ._jobs import Job
from ._values import Message


class JobCalls(RecvCalls):
    def submit_job(
        self,
        tensors: Mapping[str, Any],
        *,
        channel: str = "",
        graph: str = "",
        labels: str | Iterable[str] | Iterable[Iterable[str]] = (),
        exclude: str | Iterable[str] = (),
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        patience: float = 0,
        queue: bool = True,
        attempts: int = 3,
        keep: float | None = None,
        on_log: Callable[[dict[str, Any]], object] | None = None,
        stream: Any = None,
    ) -> Job:
        """Hands this worker a pass for whichever runner of a channel, or graph, has the labels and room.

        labels is one set, or a list of alternative sets. timeout is the deadline of the whole job,
        and patience how long it may wait for something to match. Without queue, it fails if all
        are full. keep detaches it: it goes on without this client, and its result stays under a
        key for that long. on_log gets each of the runner's lines while Job.result waits.
        """
        timeout = _wire.seconds("the timeout", timeout)
        if not isinstance(attempts, int) or not 0 < attempts < 1 << 31 or keep == 0:
            raise InvalidError("attempts and keep must be more than zero")
        target = _wire.text("a channel", channel), _wire.text("a graph's name", graph)
        demand = *target, _jobs.alternatives(labels), _jobs.words("a label", exclude)
        times = _jobs.microseconds("patience", patience), _jobs.microseconds("keep", keep)
        job = Job(self, self._connection(timeout), on_log)
        job._begin(
            (demand, attempts, not queue, *times),
            Message((), tensors, metadata, timeout),
            timeout if queue else 0,
            stream,
        )
        return job

    def _query(self, timeout: float | None, job: str, logs: bool = False, urge: int = 0) -> Any:
        return json.loads(
            self._ask(timeout, _wire.JOB_QUERY, _wire.text("a job's id", job), logs, 0, urge)[4]
        )

    def jobs(self, worker: str | None = None, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """Returns the status of the latest 1,000 jobs that a worker owns, by default this one."""
        return list(self._query(timeout, f"{worker or self.worker}/*")["jobs"])

    def job_status(self, job: str, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns what `tensorferry job status --json` prints."""
        return dict(self._query(timeout, job)["jobs"][0])

    def job_logs(self, job: str, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """Returns the lines that the job's owner still has, each with text, step, attempt and unix_micros."""
        return list(self._query(timeout, job, logs=True).get("logs", ()))

    def cancel_job(self, job: str, *, force: bool = False, timeout: float | None = None) -> None:
        """Ends a job that has not begun. One that has is asked to stop after its current step,
        and may yet complete; with force, it is cancelled at once."""
        self._query(timeout, job, urge=_wire.AT_ONCE if force else _wire.GRACEFULLY)

    def serve_jobs(
        self,
        function: Callable[[Assignment], Mapping[str, Any] | None],
        channel: str = "",
        *,
        labels: str | Iterable[str] = (),
        mandatory_labels: str | Iterable[str] = (),
        concurrency: int = 1,
    ) -> None:
        """Runs the jobs of a channel until the client is closed, or the worker no longer needs it.

        function returns the result's tensors, or None. It runs on this thread, or with a
        concurrency, on that many. If it raises, the job fails, unless that is WorkerLostError or
        UnavailableError: then it is tried again. If the worker has started this process, its
        configuration gives all but the function.
        """
        if not isinstance(concurrency, int) or not 0 < concurrency < 1 << 31:
            raise InvalidError(f"cannot run {concurrency!r} jobs at once")
        profile = _jobs.words("a label", labels), _jobs.words("a label", mandatory_labels)
        channel = _wire.text("a channel", channel)
        Enlistment(self, self._connection(), function).serve(channel, *profile, concurrency)
