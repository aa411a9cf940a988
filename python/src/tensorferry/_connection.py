"""One connection to one life of a worker."""

from __future__ import annotations

import itertools
import select
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from . import _errors, _fork, _greeting, _hostcopy, _wire
from ._errors import ClosedError, Error, WorkerLostError
from ._holds import Hold
from ._leases import Leases
from ._link import Link
from ._loop import Loop
from ._segments import Segment, Source

if TYPE_CHECKING:
    from ._imports import Imports

#: How long a call that gave up waits for the worker to say what came of it.
GRACE = 0.5

_REHOME_PATIENCE = 10.0
_MEND_EVERY = 1.0
_MEND, _RETRY = -1, -2  # alarms that belong to no request
_ANSWERS = frozenset(
    [_wire.REPLY, _wire.RESERVED, _wire.PROGRESS, _wire.DELIVER]
    + [_wire.SUBMITTED, _wire.OUTPUT, _wire.TURN, _wire.TIMED]
    + [_wire.WORK, _wire.STAGE, _wire.FORGET, _wire.DETACHED]
    + [_wire.JOB_NEWS, _wire.ASSIGN, _wire.HALT]
)
# The field that has a frame's parcels.
_PARCELS = {_wire.OUTPUT: 7, _wire.WORK: 6, _wire.JOB_NEWS: 4, _wire.ASSIGN: 4}


class Pending(Protocol):
    """A request that awaits frames. Its methods run on the connection's thread."""

    def answer(self, frame: _wire.Frame) -> None: ...

    def fail(self, error: Error) -> None: ...


class Connection:
    """Routes the worker's frames, and outlives its client until the last view goes."""

    def __init__(self, greeted: _greeting.Greeted, directory: str, name: str) -> None:
        self.link, self.worker, self.gpu = greeted
        self._directory, self._name = directory, name
        self.loop = Loop()
        self.next_id: Callable[[], int] = itertools.count(1).__next__
        self.error: Error | None = None  # why nothing new may begin
        self.pending: dict[int, Pending] = {}
        self.holds: dict[int, Hold] = {}
        self.unended: set[int] = set()  # deliveries that a caller has, and that await a verdict
        self.own = Source()
        self.sources = {0: self.own}
        self.leases = Leases(self.link)
        self.imports: Imports | None = None  # made at the first send from a GPU
        self.quiet = threading.Event()  # it has been shut, and has written all it had to
        self._notes: set[str] = set()
        self._reading = True
        self._rehomed: list[Link] = []
        self.link.users.add(self)
        self.link.wake = self.loop.wake
        _fork.watch(self)
        self.loop.start(f"tensorferry-{self.worker}", self._run)

    def check(self) -> None:
        if self.error is not None:
            raise _errors.fresh(self.error)

    def in_callback(self) -> bool:
        """Reports whether the worker's answers would have to wait for this thread."""
        return self.loop.is_current() or _hostcopy.is_copying_thread()

    def check_may_wait(self) -> None:
        if self.in_callback():
            raise Error(
                "a callback runs on a background thread of the client, and cannot wait for the worker"
            )

    def expect(self, ident: int, request: Pending) -> None:
        """Routes the answers with this id to request, until it is forgotten."""
        self.pending[ident] = request
        if self.error is not None and self.pending.pop(ident, None) is not None:
            self.check()

    def forget(self, ident: int) -> None:
        self.pending.pop(ident, None)
        self.loop.clear_alarm(ident)

    def note(self, warning: str) -> None:
        """Puts a slow path of this client into the worker's status."""
        if warning not in self._notes:
            self._notes.add(warning)
            self.link.post(_wire.encode(_wire.NOTE, warning))

    def close(self, verdict: int) -> None:
        """Begins to close, giving the verdict on the passes that have none."""
        self.loop.soon(
            lambda: self._shut(ClosedError(f"the client of worker {self.worker!r} is closed"), verdict)
        )

    def disown(self) -> None:
        self.error = ClosedError("this belongs to the process that forked")
        self.pending, self.unended = {}, set()
        self.quiet = threading.Event()
        self.quiet.set()

    def _run(self) -> None:
        link, fd, watched = self.link, self.link.socket.fileno(), 0
        try:
            self._mend()
            while True:
                try:
                    self.loop.run_due()
                except Exception as error:  # noqa: BLE001 - without this thread every call would hang
                    self._shut(
                        WorkerLostError(f"the connection to worker {self.worker!r} failed: {error!r}"), 0
                    )
                    continue
                flushed = link.flush()
                if self.error is not None:
                    flushed = link.drained  # closing cannot be left to race another thread's write
                    self._tend_rehomed()
                    if flushed and not link.users and not self._rehomed:
                        return
                    if flushed:
                        self.quiet.set()
                events = (select.POLLIN if self._reading else 0) | (0 if flushed else select.POLLOUT)
                if events != watched:
                    self.loop.watch(fd, watched := events)
                if self.loop.sleep() & ~select.POLLOUT and self._reading:
                    self._read()
        finally:
            if not link.users:
                link.close()
            self.loop.stop()
            self.quiet.set()

    def _mend(self) -> None:
        self.loop.set_alarm(_MEND, _MEND_EVERY, self._mend)
        for hold in self.holds.copy().values():
            hold.mend()

    def _read(self) -> None:
        try:
            for frame, files in self.link.read():
                self._handle(frame, files)
        except Exception as error:  # noqa: BLE001 - whatever it is, this stream is of no more use
            self._reading = False
            why = "it has stopped" if isinstance(error, EOFError) else error
            self._shut(WorkerLostError(f"worker {self.worker!r} was lost: {why}"), 0)
            self._rehome()

    def _handle(self, frame: _wire.Frame, files: list[_fork.File]) -> None:
        kind = frame[0]
        if kind in _ANSWERS:
            request = self.pending.get(frame[1])
            if request is not None:
                request.answer(frame)
            elif kind == _wire.DELIVER:
                self.link.post(_wire.encode(_wire.CANCEL, frame[1], False, True))
            elif kind in _PARCELS:
                unwanted = [parcel[0][0] for parcel in frame[_PARCELS[kind]]]
                self.link.post(b"".join(_wire.encode(_wire.RELEASE, delivery) for delivery in unwanted))
        elif kind == _wire.LEND:
            self.leases.add(frame, self.own.writable.get(frame[2]))
        elif kind == _wire.RECALL:
            self.leases.give_back()
        elif kind == _wire.BYE:
            raise _errors.decode(frame[1])
        elif self.error is not None:
            pass
        elif kind == _wire.SEGMENT:
            self.sources[frame[1]].add(frame[2], Segment(files[0], frame[3], frame[4]))
        elif kind == _wire.RETIRE:
            self.sources[frame[1]].retire(frame[2])
        elif kind == _wire.SOURCE:
            self.sources[frame[1]] = Source(frame[1], frame[2], frame[3], files[0])
        elif kind == _wire.SOURCE_GONE:
            self.sources.pop(frame[1]).forget_segments()

    def _shut(self, error: Error, verdict: int) -> None:
        if self.error is not None:
            return
        self.error = error
        if verdict:
            for delivery in sorted(self.unended):
                self.link.post(_wire.encode(_wire.END, delivery, verdict))
        self.link.post(_wire.encode(_wire.LEAVE))
        for ident in list(self.pending):
            request = self.pending.pop(ident, None)
            self.loop.clear_alarm(ident)
            if request is not None:
                request.fail(_errors.fresh(error))
        self.leases.give_back()
        if self.imports is not None:
            self.imports.close()
        while self.sources:
            self.sources.popitem()[1].forget_segments()
        self.link.users.discard(self)

    def _rehome(self) -> None:
        """Moves the views of other workers' arenas to connections with those workers.

        They were held through the worker that has gone, and are now safe only
        because the owner's pipe is open here, which also keeps all else that it
        held. If moving fails, the pipe stays open until the last view goes.
        """
        by_source: dict[Source, list[Hold]] = {}
        for hold in self.holds.copy().values():
            if (source := hold.source) is not None and source.pipe is not None:
                holds = by_source.setdefault(source, [])
                if len(hold.released) < hold.count:  # else the owner has forgotten it
                    holds.append(hold)
        for source, holds in by_source.items():
            try:
                link = _greeting.greet(self._directory, source.name, self._name, _REHOME_PATIENCE).link
                link.wake = self.loop.wake
                self._rehomed.append(link)
                for hold in holds:
                    hold.move(link, source)
                replies: list[_wire.Frame] = []
                while len(replies) < len(holds):
                    frames = _greeting.next_frames(link, source.name, time.monotonic() + _REHOME_PATIENCE)
                    replies += [frame for frame in frames if frame[0] == _wire.REPLY]
                if not any(reply[2] for reply in replies):
                    source.pipe = None
            except Error:
                continue

    def _tend_rehomed(self) -> None:
        for link in list(self._rehomed):
            if not link.users:
                link.close()
                self._rehomed.remove(link)
            elif not link.flush():
                self.loop.set_alarm(_RETRY, 0.01, lambda: None)
