"""The client."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, final

from . import _errors, _events, _native, _weights
from ._cache import Cache
from ._events import Events, Operation
from ._graphs.request import Request, Walk
from ._io import failures
from ._io.process import LINGER
from ._io.session import Session
from ._jobs import job as _job
from ._jobs.job import Job
from ._jobs.labels import words
from ._jobs.runner import Assignment, JobRunner
from ._objects.sending import tensors_of
from ._pass import Pass
from ._passes import Passes
from ._protocol import checks, frames, requests
from ._reservation import Reservation
from ._transfer import Transfer
from ._values import Message
from ._weights import Weights


@final
class Client:
    """A connection to a worker, made by connect. Threads may share it.

    When the worker restarts, calls in flight raise WorkerLostError, and the next
    one connects again. So does the first call in a forked child. Every timeout is
    in seconds, and None waits for ever. An address with no slash is a channel or
    a key of this client's worker.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    def __repr__(self) -> str:
        return f"<tensorferry.Client of worker {self.worker!r}{', closed' * self._session.closed}>"

    @property
    def worker(self) -> str:
        """The name of the worker."""
        return self._session.current.worker

    def send(
        self,
        to: str | Sequence[str],
        tensors: Mapping[str, Any],
        *,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        block: bool = True,
        stream: Any = None,
        traceparent: str | None = None,
    ) -> Transfer:
        """Sends one pass to "worker/channel", or the same bytes to several.

        If block, it returns once the pass is accepted, and the sources may change as
        soon as it returns or raises. Otherwise it returns at once, and those in host
        memory must not change until the transfer is staged.

        timeout bounds the time until it is accepted; with 0 it fails rather than wait
        for room. ttl fails the pass if it waits that long in its channel. Tensors on a
        GPU are read in the order of stream, by default the current one: after the work
        queued so far, and before any that is queued later. traceparent is the W3C
        traceparent of the trace that the pass belongs to.
        """
        session = self._session
        connection = session.connection(timeout)
        return Transfer(
            connection.send(
                session, timeout, block, stream, to, tensors, metadata, ttl, None, None, traceparent
            )
        )

    def publish(
        self,
        key: str,
        tensors: Mapping[str, Any],
        *,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        block: bool = True,
        stream: Any = None,
        traceparent: str | None = None,
    ) -> Transfer:
        """Publishes a pass under a key of this worker, in place of any other, until it is dropped
        or its ttl ends. Its address is then "worker/key". Otherwise it is like send."""
        session = self._session
        connection = session.connection(timeout)
        return Transfer(
            connection.send(
                session, timeout, block, stream, (), tensors, metadata, ttl, key, None, traceparent
            )
        )

    def send_object(
        self,
        to: str | Sequence[str],
        obj: object,
        *,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        block: bool = True,
        traceparent: str | None = None,
    ) -> Transfer:
        """Sends anything picklable, with all the tensors in it, as one pass for Pass.to_object.
        Tensors on a GPU are read on the current stream. Otherwise it is like send."""
        tensors = tensors_of(obj, self._session.connection(timeout).gpu)
        return self.send(
            to, tensors, metadata=metadata, ttl=ttl, timeout=timeout, block=block, traceparent=traceparent
        )

    def publish_object(
        self,
        key: str,
        obj: object,
        *,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        block: bool = True,
        traceparent: str | None = None,
    ) -> Transfer:
        """publish, for what send_object takes."""
        tensors = tensors_of(obj, self._session.connection(timeout).gpu)
        return self.publish(
            key, tensors, metadata=metadata, ttl=ttl, timeout=timeout, block=block, traceparent=traceparent
        )

    def send_batch(
        self,
        messages: Iterable[Message],
        *,
        timeout: float | None = None,
        block: bool = True,
        stream: Any = None,
    ) -> Transfer:
        """Sends several passes with one reservation and one device sync. See send."""
        session = self._session
        return Transfer(session.connection(timeout).send_batch(session, timeout, block, stream, messages))

    async def asend(
        self,
        to: str | Sequence[str],
        tensors: Mapping[str, Any],
        *,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        stream: Any = None,
        traceparent: str | None = None,
    ) -> Transfer:
        """send, for asyncio. Cancelling it gives the send up."""
        return await self.asend_batch(
            [Message(to, tensors, metadata, ttl, traceparent=traceparent)], timeout=timeout, stream=stream
        )

    async def asend_object(
        self,
        to: str | Sequence[str],
        obj: object,
        *,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        traceparent: str | None = None,
    ) -> Transfer:
        """send_object, for asyncio."""
        tensors = tensors_of(obj, (await self._session.connection_async(timeout)).gpu)
        return await self.asend(
            to, tensors, metadata=metadata, ttl=ttl, timeout=timeout, traceparent=traceparent
        )

    async def asend_batch(
        self, messages: Iterable[Message], *, timeout: float | None = None, stream: Any = None
    ) -> Transfer:
        """send_batch, for asyncio."""
        connection = await self._session.connection_async(timeout)
        send = connection.send_batch(self._session, timeout, False, stream, messages)
        try:
            transfer = Transfer(send)
            await transfer.accepted
        except BaseException:
            send.interrupt()
            raise
        return transfer

    def reserve(
        self, tensors: Mapping[str, tuple[Sequence[int] | int, Any]], *, timeout: float | None = None
    ) -> Reservation:
        """Waits for space in which to build a pass. tensors maps names to (shape, dtype)."""
        session = self._session
        return session.connection(timeout).reserve(timeout, tensors).reservation(session)

    def release_device_memory(self, *, timeout: float | None = None) -> None:
        """Waits until the GPU has made the copies that sends and copy_into have queued so far.
        The client keeps their tensors until then, and lets go of them by itself afterwards."""
        if not self._session.current.await_gpu(timeout):
            raise _errors.timed_out(timeout or 0)

    def recv(self, channel: str, *, timeout: float | None = None) -> Pass:
        """Waits for the next pass of a channel of this worker. Its consumers share its passes."""
        session = self._session
        return (
            session.connection(timeout)
            .call(timeout, frames.RECV, checks.text("a channel", channel), 1)
            .one_pass(session)
        )

    def recv_many(self, channel: str, limit: int = 64, *, timeout: float | None = None) -> list[Pass]:
        """Waits for a pass, and returns it with those behind it, up to limit in all."""
        session = self._session
        return session.connection(timeout).call(timeout, *requests.recv(channel, limit)).passes(session)

    async def arecv(self, channel: str, *, timeout: float | None = None) -> Pass:
        """recv, for asyncio. Cancelling it loses no pass."""
        return (await self._session.answer(timeout, *requests.recv(channel, 1))).one_pass(self._session)

    async def arecv_many(self, channel: str, limit: int = 64, *, timeout: float | None = None) -> list[Pass]:
        """recv_many, for asyncio."""
        return (await self._session.answer(timeout, *requests.recv(channel, limit))).passes(self._session)

    def passes(self, channel: str, *, timeout: float | None = None) -> Passes:
        """Iterates over a channel, with for or async for. timeout bounds each wait."""
        return Passes(
            lambda: self.recv(channel, timeout=timeout), lambda: self.arecv(channel, timeout=timeout), []
        )

    def fetch(
        self,
        address: str,
        names: Iterable[str] | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Pass:
        """Returns the pass published as "worker/key", or only the named tensors of it.

        If there is none, it raises NotFoundError, or with wait, waits for it.
        """
        session = self._session
        return (
            session.connection(timeout).call(timeout, *requests.fetch(address, names, wait)).one_pass(session)
        )

    async def afetch(
        self,
        address: str,
        names: Iterable[str] | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Pass:
        """fetch, for asyncio."""
        return (await self._session.answer(timeout, *requests.fetch(address, names, wait))).one_pass(
            self._session
        )

    def cache(self, name: str) -> Cache:
        """Returns this host's cache of that name. Every worker of the host gives the same one."""
        return Cache(self._session, name)

    def weights(self, hash: str, *, timeout: float | None = None) -> Weights:
        """Returns the tensors and metadata of the file or checkpoint with this hash, from
        whichever worker has it. They are not evicted until the pass and its views have gone.

        It raises NotFoundError if no worker can give the file, TooLargeError if that exceeds
        the cache's budget or the arena, and FullError if what takes its room is held.
        """
        session = self._session
        received = session.connection(timeout).call(timeout, *_weights.request(hash)).one_pass(session)
        return _weights.from_pass(received)

    async def aweights(self, hash: str, *, timeout: float | None = None) -> Weights:
        """weights, for asyncio."""
        received = (await self._session.answer(timeout, *_weights.request(hash))).one_pass(self._session)
        return _weights.from_pass(received)

    def put_weights(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> str:
        """Publishes a safetensors file, or a checkpoint's folder or index, until its key, "sha256/"
        and the hash, is dropped. Returns the hash, which for a file is its SHA-256 in hexadecimal."""
        upload = _weights.describe(Path(os.fsdecode(path)))
        if not upload.was_put(self.status(timeout=timeout)):
            with self.reserve(upload.specs(), timeout=timeout) as space:
                upload.publish(space, timeout)
        return upload.digest

    def exists(self, address: str, *, timeout: float | None = None) -> bool:
        """Returns whether a pass is published as "worker/key". It copies and holds nothing.
        As with fetch, a worker that cannot be reached is an error."""
        return bool(self._session.ask(timeout, frames.EXISTS, checks.text("an address", address))[3])

    def keys(self, prefix: str = "", *, timeout: float | None = None) -> list[str]:
        """Returns, in order, this worker's keys that start with prefix, named as they were published.
        timeout bounds each answer, of which a list of more than 16 MiB takes several."""
        size = len(checks.text("a prefix", prefix).encode(errors="replace"))
        if size > frames.MAX_NAME:
            raise _errors.InvalidError(f"the prefix has {size} bytes; the limit is {frames.MAX_NAME}")
        names: list[str] = []
        while True:
            reply = self._session.ask(timeout, frames.LIST_KEYS, prefix, names[-1] if names else "")
            names += (reply[4] or b"").decode().split("\n")[:-1]
            if not reply[3]:
                return names

    def drop(self, address: str, *, timeout: float | None = None) -> None:
        """Removes the key "worker/key". Those who fetched it keep their views."""
        self._session.ask(timeout, frames.DROP, checks.text("an address", address))

    def purge(self, address: str, *, timeout: float | None = None) -> int:
        """Fails the passes that wait in "worker/channel", and returns how many there were."""
        return int(self._session.ask(timeout, frames.PURGE, checks.text("an address", address))[3])

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns what `tensorferry status --json` prints."""
        return dict(json.loads(self._session.ask(timeout, frames.INSPECT)[4]))

    def deploy(
        self, path: str | os.PathLike[str], *, replace: bool = False, timeout: float | None = None
    ) -> None:
        """Gives a graph file to this worker, which passes it on to the graph's others. Its commands
        are never run. With replace, a graph of that name serves until this one is ready."""
        with open(path, "rb") as file:
            self._session.ask(timeout, frames.DEPLOY, file.read(frames.MAX_DESCRIPTION), 0, bool(replace))

    def undeploy(self, graph: str, *, timeout: float | None = None) -> None:
        """Removes a graph from all its workers, and fails its requests."""
        self._session.ask(timeout, frames.UNDEPLOY, checks.text("a graph's name", graph))

    def submit(
        self,
        graph: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        params: bytes | str = b"",
        timeout: float | None = None,
        timings: bool = False,
        steer: Mapping[str, Callable[[str | None], str | Walk | None]] | None = None,
        stream: Any = None,
        traceparent: str | None = None,
    ) -> Request:
        """Hands a request to this worker, which conducts it, and returns once it is queued there.

        params reaches every node as it is. timeout is the deadline of the whole request.
        steer chooses the walks of the named partitions, in place of the file: each function
        gets None at the start and then the walk that has ended, and returns the next, or None.
        """
        request = Request(self._session, dict(steer or {}), _native.seconds("the timeout", timeout))
        request._begin(
            checks.text("a graph's name", graph), inputs or {}, params, timings, stream, traceparent
        )
        return request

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
        weights: str | Iterable[str] = (),
        run: str = "",
        secrets: Mapping[str, str] | None = None,
        on_log: Callable[[dict[str, Any]], object] | None = None,
        stream: Any = None,
        traceparent: str | None = None,
    ) -> Job:
        """Hands this worker a pass for whichever runner of a channel, or graph, has the labels and room.

        labels is one set, or a list of alternative sets. timeout is the deadline of the whole job,
        and patience how long it may wait for something to match. Without queue, it fails if all
        are full. keep detaches it: it goes on without this client, and its result stays under a
        key for that long. on_log gets each of the runner's lines while Job.result waits.

        weights has hashes: a worker that has them is preferred, and any other gets them before the
        job begins. run is an id for jobs and cancel_run. secrets reach only the runner that takes it.
        """
        timeout = _native.seconds("the timeout", timeout)
        order = _job.order(
            channel, graph, labels, exclude, attempts, queue, patience, keep, weights, run, secrets
        )
        job = Job(self._session, timeout, on_log)
        job._begin(order, tensors, metadata, timeout, queue, stream, traceparent)
        return job

    def jobs(
        self, worker: str | None = None, *, run: str | None = None, timeout: float | None = None
    ) -> list[dict[str, Any]]:
        """Returns the status of the latest 1,000 jobs that a worker owns, by default this one.

        With run, it returns all the jobs of that run, and by default asks every worker of the host
        and the pool. It raises UnavailableError if one does not answer.
        """
        if run is not None:
            return _job.query_run(self._session, timeout, run, worker)
        return list(_job.query(self._session, timeout, f"{worker or self.worker}/*")["jobs"])

    def job_status(self, job: str, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns what `tensorferry job status --json` prints."""
        return dict(_job.query(self._session, timeout, job)["jobs"][0])

    def job_logs(self, job: str, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """Returns the lines that its owner still has, each with text, step, stream, attempt and unix_micros."""
        return list(_job.query(self._session, timeout, job, logs=True).get("logs", ()))

    def cancel_job(
        self, job: str, *, force: bool = False, reason: str = "", timeout: float | None = None
    ) -> None:
        """Ends a job that has not begun. One that has is asked to stop after its current step,
        and may yet complete; with force, it is cancelled at once. Its status keeps the reason."""
        _job.query(self._session, timeout, job, urge=_job.urge(force), reason=reason)

    def cancel_run(
        self,
        run: str,
        *,
        worker: str | None = None,
        force: bool = False,
        reason: str = "",
        timeout: float | None = None,
    ) -> list[dict[str, Any]]:
        """Cancels the unfinished jobs of a run, as cancel_job does, and returns their status.

        It reaches those that worker owns, and by default those of every worker of the host and the
        pool. If one does not answer, it cancels the others' jobs and raises UnavailableError.
        """
        return _job.query_run(self._session, timeout, run, worker, _job.urge(force), reason)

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
        configuration gives all but the function. When it stops, the jobs that it has not finished
        are tried again, and those that never reached the function lose no attempt.
        """
        limit = checks.count("concurrency", concurrency, 1, 1 << 31)
        profile = checks.text("a channel", channel), words(labels), words(mandatory_labels)
        JobRunner(self._session, function).serve(*profile, limit)

    def events(
        self,
        *,
        follow: bool = False,
        cursor: str | None = None,
        new: bool = False,
        timeout: float | None = None,
    ) -> Events:
        """Iterates over the events that the worker remembers, or those after cursor.

        follow goes on until the worker stops, and new leaves out what is remembered.
        timeout bounds each wait. A loop that falls too far behind is cut off with
        FullError or WorkerLostError, and may resume from its cursor.
        """
        self._session.check()
        return Events(
            self._session.directory, self.worker, cursor, follow, new, _native.seconds("the timeout", timeout)
        )

    def operation(self) -> Operation:
        """Opens an operation, and reserves the slot for its terminal event. Use it in a with block."""
        return Operation(self._session.connection(), 0)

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
        """Operation.emit, for a state event that belongs to no operation."""
        connection = self._session.connection(timeout)
        return _events.emit(connection, 0, kind, subjects, summary, reason, severity, done, total, timeout)

    def close(self, *, timeout: float | None = LINGER) -> None:
        """Waits up to timeout for sends to be accepted, finishes the passes that have no
        verdict, and makes blocked calls raise ClosedError. Views stay valid."""
        # In a finally block, the exception on its way may have cut the work on a pass short.
        error = sys.exc_info()[1]
        failed = failures.is_failure(error) and not isinstance(error, _errors.Error)
        self._session.close(failed, _native.seconds("the timeout", timeout))

    def __enter__(self) -> Client:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._session.close_after(error)
