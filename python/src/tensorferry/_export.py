"""The part of a send that is in GPU memory.

The worker copies large contiguous tensors straight from this process's
allocations. The rest is first packed into the export buffer, on the producer's own
stream: a kernel of the worker's would take turns with the model's. Either way the
worker waits for an event that is recorded on that stream, and nothing here waits
for the device.
"""

from __future__ import annotations

import array
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from . import _calls, _gpu, _greeting, _packing, _torch, _upload, _wire
from ._batch import Batch
from ._connection import Connection
from ._errors import Error, InvalidError
from ._gpu import Gpu, Marker
from ._imports import Allocation, Imports
from ._packing import Part
from ._pieces import Runs
from ._segments import Segment

if TYPE_CHECKING:
    from ._send import Send

# Contiguous bytes from this size are worth an import of their own.
_DIRECT = 256 << 10

Range = tuple[int, int, int, int]  # position, import, offset, size


def prepare(connection: Connection, batch: Batch, timeout: float | None) -> Export:
    gpu = _gpu.get(batch.gpu)
    if connection.gpu and not _greeting.same_gpu(connection.gpu, gpu.uuid):
        raise InvalidError(
            f"tensor {batch.first_on_gpu!r} is on cuda:{gpu.ordinal} ({gpu.uuid}), "
            f"but worker {connection.worker!r} runs on {connection.gpu}"
        )
    if connection.imports is None:
        with _packing.making:
            connection.imports = connection.imports or Imports(connection)
    export = Export(connection, connection.imports, gpu, batch, timeout)
    try:
        with gpu:
            export.queue(batch)
    except BaseException:
        export.discard()
        raise
    return export


class Export:
    def __init__(
        self, connection: Connection, imports: Imports, gpu: Gpu, batch: Batch, timeout: float | None
    ) -> None:
        self._connection, self._imports, self._gpu, self._timeout = connection, imports, gpu, timeout
        self._stream = _torch.current_stream(gpu.ordinal) if batch.stream is None else batch.stream
        self._allocations: list[Allocation] = []
        self._ranges: list[Range] = []  # of the first pull
        self._rest: list[Part] = []  # what did not fit the buffer then
        self._marker: list[Marker] = []
        with gpu:
            self._buffer = _packing.buffer_of(gpu)
            self._buffer_id = imports.buffer(gpu, timeout)
        #: Without IPC this process copies into the reservation itself.
        self.needs_places = not self._buffer_id

    def queue(self, batch: Batch) -> None:
        """Queues the packing and the event, on the caller's thread."""
        marker = self._gpu.marker()
        marker.keep = batch.owners
        self._marker.append(marker)
        try:
            parts = self._classify(batch)
            offset = None if self.needs_places else self._buffer.take(marker, _packing.span(parts))
            if offset is None:
                self._rest = parts
            elif parts:
                self._ranges = sorted(self._ranges + self._pack(parts, offset, marker))
        finally:
            self._gpu.record(marker, self._stream)
        self._event = self._event_of(marker)

    def _event_of(self, marker: Marker) -> int:
        return 0 if self.needs_places else self._imports.event(self._gpu, marker, self._timeout)

    def _pack(self, parts: Iterable[Part], offset: int, marker: Marker) -> list[Range]:
        packed = self._buffer.pack(parts, offset, self._stream, marker)
        return [(position, self._buffer_id, at, size) for position, at, size in packed]

    def _classify(self, batch: Batch) -> list[Part]:
        """Notes the ranges that can be copied in place, and returns the others."""
        parts: list[Part] = []
        for neighbours in _runs(batch):
            if self.needs_places and neighbours[0].pattern is None:
                self._ranges += [(part.position, 0, part.address, part.size) for part in neighbours]
            elif (
                neighbours[0].pattern
                or neighbours[-1].address + neighbours[-1].size - neighbours[0].address < _DIRECT
            ):
                parts += neighbours
            else:
                parts += itertools.filterfalse(self._take_directly, neighbours)
        return parts

    def _take_directly(self, part: Part) -> bool:
        home = self._allocations[-1] if self._allocations else None
        if home is None or not home.base <= part.address < home.base + home.size:
            home = self._imports.allocation(self._gpu, part.address, self, self._timeout)
            self._allocations.append(home)
        if home.id:
            self._ranges.append((part.position, home.id, part.address - home.base, part.size))
        return bool(home.id)

    def discard(self, fired: bool = False) -> None:
        """Gives back what the send used, once the worker no longer reads it."""
        for allocation in self._allocations:
            allocation.users.discard(self)
        if self._marker:
            self._buffer.give_back(self._marker.pop(), fired)

    def start(self, send: Send) -> None:
        """Asks the worker for its copies, right after the Send frame."""
        if self._rest:
            self._spawn(send, lambda event, ranges, _: self._pull(send, event, ranges))
            return
        call = _calls.ask(self._connection)

        def answered() -> None:
            error = call.error()
            self.discard(fired=error is None)
            send.copied(error)

        try:
            call.then(answered).send(None, _wire.PULL, send.id, self._event, _encode(self._ranges))
        except Error as error:  # the connection has ended
            self.discard()
            send.copied(error)

    def _pull(self, send: Send, event: int, ranges: list[Range]) -> Callable[[], object]:
        return _calls.ask(self._connection).send(None, _wire.PULL, send.id, event, _encode(ranges)).wait

    def start_local(self, send: Send, runs: Runs, segments: list[Segment]) -> None:
        """Copies into the reservation from this process."""
        gpu = self._gpu

        def copy(_: int, ranges: list[Range], base: int) -> Callable[[], object]:
            cuts = [
                (at, base + own + done, n)
                for place, _, own, size in ranges
                for done, at, n in runs.cut(place, size)
            ]
            arena, device, sizes = ([cut[i] for cut in cuts] for i in range(3))
            marker = gpu.marker()
            try:
                _upload.transfer(
                    self._connection, gpu, _gpu.TO_HOST, segments, arena, device, sizes, self._stream
                )
            finally:
                gpu.record(marker, self._stream)
                gpu.wait(marker)
                gpu.recycle(marker)
            return lambda: None

        self._spawn(send, copy)

    def _spawn(self, send: Send, pull: Puller) -> None:
        def run() -> None:
            error = None
            try:
                with self._gpu:
                    pull(self._event, self._ranges, 0)()
                    if self._rest:
                        with self._buffer.refilling:
                            self._refill(send, pull)
            except Exception as caught:  # noqa: BLE001 - the send reports it
                error = caught
            self.discard(fired=error is None)
            (send.wrote if self.needs_places else send.copied)(error)

        threading.Thread(target=run, name="tensorferry-export", daemon=True).start()

    def _refill(self, send: Send, pull: Puller) -> None:
        """Passes the rest through the buffer's second half, packing one quarter while the
        other is copied. The send has its space by now, so it never waits for room."""
        gpu = self._gpu
        in_flight: list[Callable[[], object]] = []
        used = [gpu.marker(), gpu.marker()]
        try:
            for i, parts in enumerate(_packing.refills(self._rest)):
                if len(in_flight) == 2:
                    in_flight.pop(0)()
                if send.stopped:
                    break
                marker = used[i % 2]
                try:
                    ranges = self._pack(parts, _packing.SIZE - _packing.REFILL * (1 + i % 2), marker)
                finally:
                    gpu.record(marker, self._stream)
                in_flight.append(pull(self._event_of(marker), ranges, self._buffer.address))
            while in_flight:
                in_flight.pop(0)()
        finally:
            for wait in in_flight:
                with contextlib.suppress(Error):
                    wait()
            for marker in used:
                gpu.wait(marker)  # or the next send's packing could meet this one's
                gpu.recycle(marker)


#: Begins to copy ranges after an event, and returns how to wait for that. Without
#: IPC, the ranges' offsets count from the address in its last argument.
Puller = Callable[[int, list[Range], int], Callable[[], object]]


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
