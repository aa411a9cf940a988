"""One send, from its description to its outcome."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import InvalidStateError
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _errors, _hostcopy, _pieces, _wire
from ._batch import Batch
from ._connection import GRACE, Connection
from ._errors import CancelledError, Error, Outcome
from ._pieces import Runs
from ._transfer import Step, Transfer

if TYPE_CHECKING:
    from ._export import Export

# A send that does not block copies at most this much on the caller's thread.
_INLINE = 256 << 10


class Send:
    """Space is committed only after every copy into it has ended well, and never once
    the send has been given up. So whatever happens to a source after that, no
    consumer sees it.

    The caller's thread only begins a send. The connection's thread and the
    copying threads take it from there, under its lock.
    """

    def __init__(
        self, connection: Connection, ident: int, routes: list[tuple[int, str]], client: object
    ) -> None:
        self.connection, self.id, self._routes = connection, ident, routes
        self._client: object = client  # which must not be collected before the send is accepted
        self.transfer = Transfer(functools.partial(connection.link.post, _wire.encode(_wire.CANCEL, ident)))
        self._lock = threading.RLock()
        self._batch: Batch | None = None
        self._writers = 0  # parts of this process that may be writing the arena
        self._copies = 0  # those, and parts that the worker is reading for
        self._job: _hostcopy.Job | None = None
        self._device: Export | None = None
        self._unreserved = False
        self._committed = self._aborted = False
        self._cause: Error | None = None  # why this side gave up
        #: Whether closing the client waits for it. One that blocks a thread is woken instead.
        self.lingers = True
        self._failure: Error | None = None  # of the step accepted
        self._failed: dict[int, Sequence[Any]] = {}

    @property
    def stopped(self) -> bool:
        return self._cause is not None or self.transfer.accepted.done()

    def begin(self, batch: Batch, device: Export | None, timeout: float | None, block: bool) -> None:
        """Posts the send. device is its part in GPU memory, if it has one."""
        leases = self.connection.leases
        self.transfer._size = batch.size
        _hostcopy.prepare()
        with leases.lock:
            if device is None and (block or batch.size <= _INLINE) and self._begin_in_lease(batch, timeout):
                return
            remote = device is not None and not device.needs_places
            pulled = remote and not batch.host.sizes
            self._batch, self._device, self._unreserved = batch, device, not pulled
            frame = _wire.encode(_wire.SEND, self.id, batch.passes, timeout == 0, True, 0, 0, 0, pulled)
            try:
                self._copies = int(remote)
                leases.unplaced.add(self)
                self.post(frame, timeout)
            except BaseException:
                self._cause = CancelledError("the call was interrupted")
                if remote:
                    self.connection.loop.soon(lambda: self.copied(None))  # the pull will not begin
                raise
        if device is not None and remote:
            device.start(self)

    def _begin_in_lease(self, batch: Batch, timeout: float | None) -> bool:
        connection = self.connection
        runs, span = batch.lay_out()
        lease = connection.leases.find(span)
        if lease is None:
            return False
        start = lease.next
        frame = _wire.encode(
            _wire.SEND, self.id, batch.passes, timeout == 0, True, lease.id, start, start + span
        )
        try:
            lease.next += span
            runs = Runs(runs.starts, list(map((lease.segment.address + start).__add__, runs.addresses)))
            for task in _hostcopy.plan(runs, batch.host, to_arena=True):
                task()
            self.post_written(frame, timeout)
        except BaseException:
            connection.leases.give_back()  # the worker may not know how much was used
            raise
        return True

    def post_written(self, frame: bytes, timeout: float | None) -> None:
        """Posts a send whose bytes are in place."""
        self._committed = True
        self.post(frame, timeout)
        self._resolve(self.transfer.staged, None)

    def post(self, frame: bytes, timeout: float | None) -> None:
        self.connection.expect(self.id, self)
        self.connection.link.post(frame)
        if timeout:
            self.connection.loop.set_alarm(self.id, timeout, lambda: self.give_up(_errors.timed_out(timeout)))
            if self.transfer.accepted.done():
                self.connection.loop.clear_alarm(self.id)

    def interrupt(self) -> None:
        """Gives up from the caller's thread."""
        self._cause = self._cause or CancelledError("the call was interrupted")
        self.connection.loop.soon(self._withdraw)

    def give_up(self, cause: Error) -> None:
        with self._lock:
            if not self.stopped:
                self._cause = cause
                self._withdraw()

    def _withdraw(self) -> None:
        with self._lock:
            if self.transfer.accepted.done():
                return
            if self._committed:
                self.connection.link.post(_wire.encode(_wire.CANCEL, self.id, True))
            self._proceed()
        self.connection.loop.set_alarm(self.id, GRACE, self._unanswered)

    def _unanswered(self) -> None:
        with self._lock:
            if self._writers:  # so the worker has not been asked yet
                self.connection.loop.set_alarm(self.id, GRACE, self._unanswered)
            elif not self.transfer.accepted.done():
                error = _errors.unanswered(self.connection.worker, self._cause)
                self._assume(error, final=not self._committed)

    def answer(self, frame: _wire.Frame) -> None:
        with self._lock:
            if frame[0] == _wire.RESERVED:
                self._write(frame[2])
                return
            _, _, step, whole, failures, *_ = frame
            self._failed = {failure[0]: failure for failure in failures}
            self._conclude(self._report(whole) if whole or failures else None, final=step == _wire.DONE)

    def fail(self, error: Error) -> None:
        with self._lock:
            self._assume(error, final=True)

    def _write(self, places: bytes) -> None:
        self._unreserved = False
        self.connection.leases.unplaced.discard(self)
        batch = self._batch
        if batch is not None and not self.stopped:
            table = np.frombuffer(places, np.int64).reshape(-1, 2)
            runs, segments = _pieces.locate(table, batch.sizes, self.connection.own.writable)
            batch.owners.append(segments)
            local = self._device if self._device is not None and self._device.needs_places else None
            self._writers += 2 if local else 1
            self._copies += 2 if local else 1
            self.connection.link.users.add(self)
            self._job = _hostcopy.Job(_hostcopy.plan(runs, batch.host, to_arena=True), self.wrote)
            self.transfer._copied = self._job.copied
            self._job.start()
            if local:
                local.start_local(self, runs)

    def wrote(self, error: Exception | None) -> None:
        """Says that one of this process's writers has ended."""
        with self._lock:
            self._writers -= 1
            self.copied(error)
            if not self._writers:
                self.connection.link.leave(self)

    def copied(self, error: Exception | None) -> None:
        """Says that a part's copies have ended."""
        with self._lock:
            self._copies -= 1
            if error is not None:
                self.give_up(error if isinstance(error, Error) else Error(f"a copy failed: {error!r}"))
            self._proceed()

    def _proceed(self) -> None:
        """Commits or aborts, if it is time to, and says when the sources may change."""
        if self._committed:
            return
        if self.stopped:
            if self._job is not None:
                self._job.stop()
            if not self._writers and not self._aborted:
                self._aborted = True
                self.connection.link.post(_wire.encode(_wire.ABORT, self.id))
            if self._copies or not self.transfer.accepted.done():
                return
        elif self._copies or self._unreserved:
            return
        else:
            self._committed = True
            self.connection.link.post(_wire.encode(_wire.COMMIT, self.id))
        self.connection.leases.unplaced.discard(self)
        if self._device is not None:
            self._device.discard()  # if it never began
        self._batch = self._job = self._device = None
        self._resolve(self.transfer.staged, self._failure)

    def _assume(self, error: Error, final: bool) -> None:
        """Stands in for an answer that will not come."""
        outcomes = []
        for i, (message, to) in enumerate(self._routes):
            if i in self._failed and not self._failed[i][1]:
                outcomes.append(
                    Outcome(message, to, "failed", _errors.decode(self._failed[i][2], self._cause))
                )
            else:
                outcomes.append(Outcome(message, to, "unknown" if self._committed else "failed", error))
        self._conclude(_summarise(outcomes) or error, final)

    def _report(self, whole: Sequence[str] | None) -> Error | None:
        outcomes = []
        for i, (message, to) in enumerate(self._routes):
            _, unknown, failure, *_ = self._failed.get(i, (i, False, whole))
            if failure is None:
                outcomes.append(Outcome(message, to, "ok", None))
            else:
                error = _errors.decode(failure, self._cause)
                outcomes.append(Outcome(message, to, "unknown" if unknown else "failed", error))
        return _summarise(outcomes) or (None if whole is None else _errors.decode(whole, self._cause))

    def _conclude(self, error: Error | None, final: bool) -> None:
        self.connection.loop.clear_alarm(self.id)
        self._client = None
        if final:
            self.connection.forget(self.id)
        if not self.transfer.accepted.done():
            self._failure = error
            if self._committed:
                self._resolve(self.transfer.staged, None)
            self._resolve(self.transfer.accepted, error)
            self._proceed()
        if final:
            self._resolve(self.transfer.done, error)

    @staticmethod
    def _resolve(step: Step, error: Error | None) -> None:
        try:
            if error is not None:
                step.set_exception(error)
            elif not step.done():
                step.set_result(None)
        except InvalidStateError:
            pass  # another thread was first


def run(send: Send, begin: Callable[[], None], block: bool) -> Transfer:
    """Begins a send on the caller's thread and, if block, waits until it is accepted."""
    send.lingers = not block
    try:
        begin()
        if block:
            send.transfer.accepted.result()
    except BaseException:
        send.interrupt()
        raise
    return send.transfer


def _summarise(outcomes: list[Outcome]) -> Error | None:
    """Makes one error, of the first one's kind, for all destinations that are not ok."""
    bad = [outcome for outcome in outcomes if outcome.error is not None]
    if not bad:
        return None
    lines: dict[str, str] = {}
    for outcome in bad:
        verb = "has an unknown outcome" if outcome.result == "unknown" else "failed"
        lines.setdefault(str(outcome.error), f"send to {outcome.to} {verb}: {outcome.error}")
    text = "; ".join(list(lines.values())[:4])
    if len(outcomes) > 1:
        text += f" ({len(bad)} of {len(outcomes)} destinations are not ok)"
    error = type(bad[0].error or Error())(text)
    error.outcomes = outcomes
    return error
