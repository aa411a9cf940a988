"""The client, and connecting."""

from __future__ import annotations

import atexit
import concurrent.futures
import json
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, final

from . import _calls, _events, _fork, _greeting, _jobs, _reservation, _rundir, _send, _torch, _weights, _wire
from ._batch import Batch
from ._connection import GRACE, Connection
from ._errors import ClosedError, InvalidError
from ._events import Events, Operation
from ._job_runner import Assignment, Enlistment
from ._jobs import Job
from ._memory import HOST
from ._pass import Pass, Receive, verdict_after
from ._request import Request, Walk
from ._reservation import Reservation, Reserve
from ._send import Send
from ._transfer import Transfer
from ._values import Message

# How long closing waits for sends that have not been accepted.
_LINGER = 30.0


def connect(
    worker: str | None = None,
    *,
    device: Any = None,
    wait: float | None = 2.0,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> Client:
    """Connects to the named worker, to the one that runs on a GPU, or else to $TENSORFERRY_WORKER.

    device is "cuda:N", a torch.device, an ordinal or a GPU's UUID. wait is how long
    to wait for a worker that is not running or not available, now and after a restart.
    name is how status and errors name this client. dir is the runtime directory.
    """
    if worker is None and device is None:
        worker = os.environ.get("TENSORFERRY_WORKER") or None
    if (worker is None) == (device is None):
        raise InvalidError("give either a worker's name or a device")
    gpu = None
    if worker is None:
        from ._driver import uuid_of

        gpu = uuid_of(device)
    else:
        _rundir.check_name(worker)
    if name is None:
        program = os.path.basename(sys.argv[0] if sys.argv else "")
        name = program[:60] if program.isprintable() and program[:1] not in ("", "-") else "python"
    seconds = _wire.seconds("wait", wait)
    return Client(
        _rundir.locate(dir), worker, gpu, _wire.text("name", name), math.inf if seconds is None else seconds
    )


@final
class Client:
    """A connection to a worker, made by connect. Threads may share it.

    When the worker restarts, calls in flight raise WorkerLostError, and the next
    one connects again. So does the first call in a forked child. Every timeout is
    in seconds, and None waits for ever.
    """

    def __init__(self, directory: str, worker: str | None, gpu: str | None, name: str, wait: float) -> None:
        self._directory, self._wanted, self._name, self._wait = directory, (worker, gpu), name, wait
        self._closed = False
        self._reconnecting = threading.Lock()
        self._current = self._dial(None)
        _fork.watch(self)
        _clients.add(self)

    @property
    def worker(self) -> str:
        """The name of the worker."""
        return self._current.worker

    def __repr__(self) -> str:
        return f"<tensorferry.Client of worker {self.worker!r}{', closed' * self._closed}>"

    def _dial(self, timeout: float | None) -> Connection:
        wait, patience = self._wait, _greeting.PATIENCE
        if timeout is not None:
            wait, patience = min(wait, timeout), max(timeout, GRACE)
        greeted = _greeting.find(self._directory, *self._wanted, self._name, wait, patience, self._check)
        return Connection(greeted, self._directory, self._name)

    def _connection(self, timeout: float | None = None) -> Connection:
        if self._current.error is not None and not self._closed:
            connection = self._dial(timeout)
            with self._reconnecting:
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

    def disown(self) -> None:
        self._reconnecting = threading.Lock()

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
    ) -> Transfer:
        """Sends one pass to "worker/channel", or the same bytes to several.

        If block, it returns once the pass is accepted, and the sources may change as
        soon as it returns or raises. Otherwise it returns at once, and they must not
        change until the transfer is staged.

        timeout bounds the time until it is accepted; with 0 it fails rather than wait
        for room. ttl fails the pass if it waits that long in its channel. Tensors on a
        GPU are read after the work queued so far on stream, by default the current one.
        """
        return self.send_batch(
            [Message(to, tensors, metadata, ttl)], timeout=timeout, block=block, stream=stream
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
    ) -> Transfer:
        """Publishes a pass as "worker/key", in place of any other, until it is dropped
        or its ttl ends. Otherwise it is like send."""
        return self.send_batch(
            [Message((), tensors, metadata, ttl, key)], timeout=timeout, block=block, stream=stream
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
        timeout = _wire.seconds("the timeout", timeout)
        return self._begin(self._connection(timeout), messages, timeout, block, stream).transfer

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

    async def asend(
        self,
        to: str | Sequence[str],
        tensors: Mapping[str, Any],
        *,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Transfer:
        """send, for asyncio. Cancelling it gives the send up."""
        return await self.asend_batch([Message(to, tensors, metadata, ttl)], timeout=timeout, stream=stream)

    async def asend_batch(
        self, messages: Iterable[Message], *, timeout: float | None = None, stream: Any = None
    ) -> Transfer:
        """send_batch, for asyncio."""
        timeout = _wire.seconds("the timeout", timeout)
        send = self._begin(await self._connection_async(timeout), messages, timeout, False, stream)
        try:
            await send.transfer.accepted
        except BaseException:
            send.interrupt()
            raise
        return send.transfer

    def reserve(
        self, tensors: Mapping[str, tuple[Sequence[int] | int, Any]], *, timeout: float | None = None
    ) -> Reservation:
        """Waits for space in which to build a pass. tensors maps names to (shape, dtype)."""
        timeout, table = _wire.seconds("the timeout", timeout), _reservation.describe(tensors)
        return Reserve(self._connection(timeout), table, self).run(timeout, _wire.RESERVE, *table)

    def recv(self, channel: str, *, timeout: float | None = None) -> Pass:
        """Waits for the next pass of a channel of this worker. Its consumers share its passes."""
        return self.recv_many(channel, 1, timeout=timeout)[0]

    def recv_many(self, channel: str, limit: int = 64, *, timeout: float | None = None) -> list[Pass]:
        """Waits for a pass, and returns it with those behind it, up to limit in all."""
        timeout = _wire.seconds("the timeout", timeout)
        return Receive(self._connection(timeout), self, True).run(timeout, *_recv(channel, limit))

    async def arecv(self, channel: str, *, timeout: float | None = None) -> Pass:
        """recv, for asyncio. Cancelling it loses no pass."""
        return (await self.arecv_many(channel, 1, timeout=timeout))[0]

    async def arecv_many(self, channel: str, limit: int = 64, *, timeout: float | None = None) -> list[Pass]:
        """recv_many, for asyncio."""
        timeout = _wire.seconds("the timeout", timeout)
        call = Receive(await self._connection_async(timeout), self, True)
        return await call.run_async(timeout, *_recv(channel, limit))

    def passes(self, channel: str, *, timeout: float | None = None) -> Passes:
        """Iterates over a channel, with for or async for. timeout bounds each wait."""
        return Passes(self, channel, timeout)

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
        timeout = _wire.seconds("the timeout", timeout)
        return Receive(self._connection(timeout), self, False).run(timeout, *_fetch(address, names, wait))[0]

    async def afetch(
        self,
        address: str,
        names: Iterable[str] | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Pass:
        """fetch, for asyncio."""
        timeout = _wire.seconds("the timeout", timeout)
        call = Receive(await self._connection_async(timeout), self, False)
        return (await call.run_async(timeout, *_fetch(address, names, wait)))[0]

    def put_weights(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> str:
        """Publishes a safetensors file until its key, "sha256/" and the hash, is dropped.
        Returns the hash, which is the file's SHA-256 in hexadecimal."""
        message, digest = _weights.describe(path)
        held = self.status(timeout=timeout)["cache"]["weights"]
        if not any(one["hash"] == digest and not one["from"] for one in held):
            self.send_batch([message], timeout=timeout)
        return digest

    def weights(self, hash: str, *, timeout: float | None = None) -> Pass:
        """Returns the tensors and metadata of the file with this SHA-256, from whichever
        worker has it. They are not evicted until the pass and its views have gone.

        It raises NotFoundError if no worker can give the file, TooLargeError if that exceeds
        the cache's budget or the arena, and FullError if what takes its room is held.
        """
        timeout = _wire.seconds("the timeout", timeout)
        return Receive(self._connection(timeout), self, False).run(timeout, *_weights.request(hash))[0]

    async def aweights(self, hash: str, *, timeout: float | None = None) -> Pass:
        """weights, for asyncio."""
        timeout = _wire.seconds("the timeout", timeout)
        call = Receive(await self._connection_async(timeout), self, False)
        return (await call.run_async(timeout, *_weights.request(hash)))[0]

    def _ask(self, timeout: float | None, kind: int, *fields: object) -> _wire.Frame:
        timeout = _wire.seconds("the timeout", timeout)
        return _calls.ask(self._connection(timeout)).run(timeout, kind, *fields)

    def drop(self, address: str, *, timeout: float | None = None) -> None:
        """Removes the key "worker/key". Those who fetched it keep their views."""
        self._ask(timeout, _wire.DROP, _wire.text("an address", address))

    def purge(self, address: str, *, timeout: float | None = None) -> int:
        """Fails the passes that wait in "worker/channel", and returns how many there were."""
        return int(self._ask(timeout, _wire.PURGE, _wire.text("an address", address))[3])

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns what `tensorferry status --json` prints."""
        return dict(json.loads(self._ask(timeout, _wire.INSPECT)[4]))

    def deploy(
        self, path: str | os.PathLike[str], *, replace: bool = False, timeout: float | None = None
    ) -> None:
        """Gives a graph file to this worker, which passes it on to the graph's others. Its commands
        are never run. With replace, a graph of that name serves until this one is ready."""
        with open(path, "rb") as file:
            self._ask(timeout, _wire.DEPLOY, file.read(_wire.MAX_DESCRIPTION), 0, bool(replace))

    def undeploy(self, graph: str, *, timeout: float | None = None) -> None:
        """Removes a graph from all its workers, and fails its requests."""
        self._ask(timeout, _wire.UNDEPLOY, _wire.text("a graph's name", graph))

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
    ) -> Request:
        """Hands a request to this worker, which conducts it, and returns once it is queued there.

        params reaches every node as it is. timeout is the deadline of the whole request.
        steer chooses the walks of the named partitions, in place of the file: each function
        gets None at the start and then the walk that has ended, and returns the next, or None.
        """
        timeout = _wire.seconds("the timeout", timeout)
        request = Request(self, self._connection(timeout), dict(steer or {}), timeout)
        request._begin(_wire.text("a graph's name", graph), inputs or {}, params, timings, stream)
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
        Enlistment(self, self._connection(), function).serve(
            _wire.text("a channel", channel), *profile, concurrency
        )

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
        self._check()
        return Events(
            self._directory, self.worker, cursor, follow, new, _wire.seconds("the timeout", timeout)
        )

    def operation(self) -> Operation:
        """Opens an operation, and reserves the slot for its terminal event. Use it in a with block."""
        return Operation(self._connection(), 0)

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
        connection = self._connection(_wire.seconds("the timeout", timeout))
        return _events.emit(connection, 0, kind, subjects, summary, reason, severity, done, total, timeout)

    def release_device_memory(self, *, timeout: float | None = None) -> None:
        """Makes the worker unmap the GPU memory that no send is using, as it does by itself
        after a few idle seconds. Call it before torch.cuda.empty_cache()."""
        if self._current.imports is not None and self._current.error is None:
            self._current.imports.release_idle(_wire.seconds("the timeout", timeout))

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

    def __enter__(self) -> Client:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        verdict = verdict_after(error)
        self._close(verdict, _LINGER if verdict == _wire.FINISH else 0)

    def __del__(self) -> None:
        if hasattr(self, "_current") and not self._closed:
            self._current.close(_wire.FINISH)


def _recv(channel: str, limit: int) -> tuple[int, str, int]:
    if not isinstance(limit, int) or limit < 1:
        raise InvalidError(f"cannot receive up to {limit!r} passes")
    return _wire.RECV, _wire.text("a channel", channel), min(limit, _wire.MAX_PASSES)


def _fetch(address: str, names: Iterable[str] | None, wait: bool) -> tuple[int, str, list[str], bool]:
    listed = (
        [names] if isinstance(names, str) else [_wire.text("a tensor's name", name) for name in names or ()]
    )
    if (names is not None and not listed) or len(listed) > _wire.MAX_TENSORS:
        raise InvalidError(f"cannot fetch {len(listed)} tensors; pass None for all")
    return _wire.FETCH, _wire.text("an address", address), listed, bool(wait)


class Passes:
    """The passes of a channel. Asking for the next closes the one before. It ends when
    the client is closed. Put the loop's body in `with p:` for an exception to put p back."""

    def __init__(self, client: Client, channel: str, timeout: float | None) -> None:
        self._client, self._channel, self._timeout = client, channel, timeout
        self._last: Pass | None = None

    def _close_last(self) -> None:
        if self._last is not None:
            self._last.close()
            self._last = None

    def __iter__(self) -> Passes:
        return self

    def __next__(self) -> Pass:
        self._close_last()
        try:
            self._last = self._client.recv(self._channel, timeout=self._timeout)
        except ClosedError:
            raise StopIteration from None
        return self._last

    def __aiter__(self) -> Passes:
        return self

    async def __anext__(self) -> Pass:
        self._close_last()
        try:
            self._last = await self._client.arecv(self._channel, timeout=self._timeout)
        except ClosedError:
            raise StopAsyncIteration from None
        return self._last


_clients: weakref.WeakSet[Client] = weakref.WeakSet()


@atexit.register
def _close_clients() -> None:
    """Closes as a with block around the whole program would have, except that any
    sys.exit is a clean end: Python does not tell its status."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for client in list(_clients):
        client.__exit__(None, error, None)
