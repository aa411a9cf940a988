"""The part of a send that is in GPU memory.

The worker copies large contiguous tensors straight from this process's
allocations. The rest is first packed into the export buffer, on the producer's own
stream: a kernel of the worker's would take turns with the model's. Either way the
worker waits for an event that is recorded on that stream, and the caller never
waits for the device.
"""

from __future__ import annotations

import array
import itertools
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from . import _calls, _gpu, _greeting, _packing, _wire
from ._batch import Batch
from ._connection import Connection
from ._errors import Error, InvalidError
from ._gpu import Gpu, Marker
from ._imports import Allocation, Imports
from ._packing import Part
from ._pieces import Runs

if TYPE_CHECKING:
    from ._send import Send

# Contiguous bytes from this size are worth an import of their own.
_DIRECT = 256 << 10
_LONGEST_PAUSE = 0.001  # between two looks at an event

#: Position, import, offset and size. Without IPC, the offset is the address.
Range = tuple[int, int, int, int]
#: Begins to copy ranges once a marker has fired, and returns how to wait for that.
Puller = Callable[[Marker, list[Range]], Callable[[], object]]


def prepare(connection: Connection, batch: Batch, timeout: float | None) -> Export:
    if connection.loop.is_current():
        raise Error("a callback runs on the client's background thread, and cannot send from a GPU")
    gpu = _gpu.get(batch.gpu)
    if connection.gpu and not _greeting.same_gpu(connection.gpu, gpu.uuid):
        raise InvalidError(
            f"tensor {batch.first_on_gpu!r} is on cuda:{gpu.ordinal} ({gpu.uuid}), "
            f"but worker {connection.worker!r} runs on {connection.gpu}"
        )
    if connection.imports is None:
        with _packing.making:
            connection.imports = connection.imports or Imports(connection)
    with gpu:
        stream = gpu.stream(batch.stream)
        export = Export(connection, connection.imports, gpu, timeout)
        try:
            export.queue(batch, stream)
        except BaseException:
            export.discard()
            raise
    return export


class Export:
    def __init__(self, connection: Connection, imports: Imports, gpu: Gpu, timeout: float | None) -> None:
        self._connection, self._imports, self._gpu, self._timeout = connection, imports, gpu, timeout
        self._allocations: list[Allocation] = []
        self._ranges: list[Range] = []  # of the first pull
        self._rest: list[Part] = []  # what did not fit the buffer then
        self._marker: list[Marker] = []
        self._buffer = _packing.buffer_of(gpu)
        self._buffer_id = imports.buffer(gpu, timeout)
        #: Without IPC this process copies into the reservation itself.
        self.needs_places = not self._buffer_id

    def queue(self, batch: Batch, stream: int) -> None:
        """Queues the packing and the event, on the caller's thread."""
        parts = self._classify(batch)
        marker = self._gpu.marker(shared=not self.needs_places)
        marker.keep = batch.owners
        self._marker.append(marker)
        try:
            offset = self._buffer.take(marker, _packing.span(parts))
            if offset is None:
                self._rest = parts
            elif parts:
                self._ranges = sorted(self._ranges + self._pack(parts, offset, stream, marker))
        finally:
            self._gpu.record(marker, stream)
        if not self.needs_places:
            self._event = self._imports.event(self._gpu, marker, self._timeout)

    def _pack(self, parts: Iterable[Part], offset: int, stream: int, marker: Marker) -> list[Range]:
        packed = self._buffer.pack(parts, offset, stream, marker, self._connection.note)
        base = self._buffer.address if self.needs_places else 0
        return [(position, self._buffer_id, base + at, size) for position, at, size in packed]

    def _classify(self, batch: Batch) -> list[Part]:
        """Notes the ranges that can be copied in place, and returns the others."""
        parts: list[Part] = []
        for neighbours in _runs(batch):
            first, last = neighbours[0], neighbours[-1]
            if first.pattern or last.address + last.size - first.address < _DIRECT:
                parts += neighbours
            elif self.needs_places:
                self._ranges += [(part.position, 0, part.address, part.size) for part in neighbours]
            else:
                parts += itertools.filterfalse(self._take_directly, neighbours)
        return parts

    def _take_directly(self, part: Part) -> bool:
        home = self._allocations[-1] if self._allocations else None
        if home is None or not home.base <= part.address < home.base + home.size:
            home = self._imports.allocation(self._gpu, part.address, id(self), self._timeout)
            if home is None:
                return False
            self._allocations.append(home)
        self._ranges.append((part.position, home.id, part.address - home.base, part.size))
        return True

    def discard(self, fired: bool = False) -> None:
        """Gives back what the send used, once the worker no longer reads it."""
        for allocation in self._allocations:
            allocation.users.discard(id(self))
        if self._marker and fired:
            self._buffer.give_back(self._marker.pop())
        elif self._marker:
            self._gpu.when_fired(self._marker.pop(), self._buffer.give_back)

    __del__ = discard  # an interrupt, or the end of the connection, can keep a send from beginning

    def start(self, send: Send) -> None:
        """Asks the worker for its copies, right after the Send frame."""
        if self._rest:
            self._spawn(send, lambda marker, ranges: self._pull(send, marker, ranges))
            return
        call = _calls.ask(self._connection)

        def answered() -> None:
            call.then(lambda: None)  # or the two would keep each other, and the send, alive
            error = call.error()
            self.discard(fired=error is None)
            send.copied(error)

        try:
            call.then(answered).send(None, _wire.PULL, send.id, self._event, _encode(self._ranges))
        except Error as error:  # the connection has ended
            self.discard()
            send.copied(error)
        except BaseException:
            self._connection.forget(call.id)  # the worker may never hear of it
            raise

    def _pull(self, send: Send, marker: Marker, ranges: list[Range]) -> Callable[[], object]:
        event = self._imports.event(self._gpu, marker, self._timeout)
        return _calls.ask(self._connection).send(None, _wire.PULL, send.id, event, _encode(ranges)).wait

    def start_local(self, send: Send, runs: Runs) -> None:
        """Copies into the reservation from this process.

        The arena is not pinned for that, so it is this thread that writes it. A GPU
        could go on writing after the process had died and its space had been reused.
        """
        gpu, stream = self._gpu, self._buffer.stream

        def copy(marker: Marker, ranges: list[Range]) -> Callable[[], object]:
            began = time.monotonic()
            while not gpu.has_fired(marker):
                _check(send)
                time.sleep(min((time.monotonic() - began) / 8, _LONGEST_PAUSE))
            try:
                for target, source, size in _copies(runs, ranges, self._buffer.address):
                    gpu.driver.call(_gpu.TO_HOST, target, source, size, stream)
            finally:
                gpu.driver.call("cuStreamSynchronize", stream)
            return lambda: None

        self._spawn(send, copy)

    def _spawn(self, send: Send, pull: Puller) -> None:
        def run() -> None:
            error = None
            try:
                with self._gpu.aside():
                    pull(self._marker[0], self._ranges)()
                    if self._rest:
                        self._refill(send, pull)
            except Exception as caught:  # noqa: BLE001 - the send reports it
                error = caught
            self.discard(fired=error is None)
            (send.wrote if self.needs_places else send.copied)(error)

        try:
            threading.Thread(target=run, name="tensorferry-export", daemon=True).start()
        except RuntimeError:  # some versions of Python start no thread while they exit
            run()

    def _refill(self, send: Send, pull: Puller) -> None:
        """Passes the rest through the buffer's second half, packing one quarter while the
        other is copied. By now the send has its space, and its sources are final."""
        gpu, buffer = self._gpu, self._buffer
        markers: list[Marker] = []
        waits: list[Callable[[], object]] = []

        def finish_oldest() -> None:
            waits.pop(0)()
            gpu.recycle(markers.pop(0))

        while not buffer.refilling.acquire(timeout=0.05):
            _check(send)
        try:
            for i, parts in enumerate(_packing.refills(self._rest)):
                if len(waits) == 2:
                    finish_oldest()
                _check(send)
                markers.append(marker := gpu.marker(shared=not self.needs_places))
                marker.keep = self._marker[0].keep
                try:
                    offset = _packing.SIZE - _packing.REFILL * (1 + i % 2)
                    ranges = self._pack(parts, offset, buffer.stream, marker)
                finally:
                    gpu.record(marker, buffer.stream)
                waits.append(pull(marker, ranges))
            while waits:
                finish_oldest()
        finally:
            # After a failure the worker may still be reading, but for a send that is never committed.
            buffer.refilling.release()
            for marker in markers:
                gpu.when_fired(marker, gpu.recycle)


def _check(send: Send) -> None:
    if send.stopped:
        raise Error("the send has ended")


def _copies(runs: Runs, ranges: list[Range], buffer: int) -> list[list[int]]:
    """Returns the arena's address, the GPU's and the size of each copy. Only neighbours
    in the export buffer merge: no copy may span two allocations."""
    copies: list[list[int]] = []
    for position, _, address, size in ranges:
        for done, target, length in runs.cut(position, size):
            source, last = address + done, copies[-1] if copies else (0, 0, 0)
            follows = (last[0] + last[2], last[1] + last[2]) == (target, source)
            if follows and buffer < source < buffer + _packing.SIZE:
                copies[-1][2] += length
            else:
                copies.append([target, source, length])
    return copies


def _runs(batch: Batch) -> Iterable[list[Part]]:
    """Groups the device pieces into runs of contiguous neighbours, such as row ranges of one tensor."""
    run: list[Part] = []
    for part in itertools.starmap(Part, batch.device.rows()):
        if run and (part.pattern or run[-1].pattern or run[-1].address + run[-1].size != part.address):
            yield run
            run = []
        run.append(part)
    yield run


def _encode(ranges: list[Range]) -> bytes:
    return array.array("q", itertools.chain.from_iterable(ranges)).tobytes()
