"""The export buffer, into which a producer packs what the worker cannot read in place."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from . import _gpu, _wire
from ._errors import DeviceError, InvalidError
from ._gpu import Gpu, Jobs, Marker
from ._memory import Pattern

#: The first half of the buffer is for sends that fit it when they begin. Others
#: pass through the second half, a quarter of the buffer at a time.
SIZE = 64 << 20
REFILL = SIZE // 4

_NON_BLOCKING = 1


class Part(NamedTuple):
    """Bytes to pack: those from skip on of the piece at address."""

    position: int
    address: int
    size: int
    pattern: Pattern | None = None
    skip: int = 0


def span(parts: Iterable[Part]) -> int:
    return sum(_wire.align(part.size) for part in parts)


def refills(parts: Iterable[Part]) -> Iterator[list[Part]]:
    """Cuts parts into lists that each span at most REFILL."""
    taken: list[Part] = []
    room = REFILL
    for part in parts:
        done = 0
        while done < part.size:
            size = min(part.size - done, room)
            taken.append(Part(part.position + done, part.address, size, part.pattern, done))
            done, room = done + size, room - _wire.align(size)
            if not room:
                yield taken
                taken, room = [], REFILL
    if taken:
        yield taken


class ExportBuffer:
    """It lasts as long as the process, and all of its clients share it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        how = os.environ.get("TENSORFERRY_PACK", "copy")
        if how not in ("copy", "kernel"):
            raise InvalidError(f"TENSORFERRY_PACK is {how!r}, not copy or kernel")
        self._always_kernel = how == "kernel"
        try:
            self.address = gpu.driver.make("cuMemAlloc_v2", SIZE)
        except DeviceError as error:
            raise DeviceError(
                f"sending from cuda:{gpu.ordinal} needs an export buffer of {SIZE >> 20} MiB there: {error}"
            ) from None
        #: For work that begins after a send's event has fired. On the producer's stream it
        #: would wait for all that was queued since, which may itself be waiting for the send.
        self.stream = gpu.driver.make("cuStreamCreate", _NON_BLOCKING)
        #: Held by the one send that is using the second half.
        self.refilling = threading.Lock()
        self._lock = threading.Lock()
        self._taken: dict[Marker, tuple[int, int]] = {}

    def take(self, marker: Marker, size: int) -> int | None:
        """Returns the offset of size bytes in the first half, for as long as the marker is in use."""
        if not size:
            return 0
        with self._lock:
            start = 0
            for begin, end in sorted(self._taken.copy().values()):
                if begin - start >= size:
                    break
                start = end
            if start + size > SIZE // 2:
                return None
            self._taken[marker] = start, start + size
            return start

    def give_back(self, marker: Marker) -> None:
        """Takes back a marker that has fired, and its bytes."""
        self._taken.pop(marker, None)
        self.gpu.recycle(marker)

    def pack(
        self, parts: Iterable[Part], offset: int, stream: int, marker: Marker, note: Callable[[str], None]
    ) -> list[tuple[int, int, int]]:
        """Queues the packing on stream. Returns each part's position, offset in the buffer and size."""
        jobs, ranges = Jobs(), []
        targets, sources, sizes = [], [], []
        for position, address, size, pattern, skip in parts:
            if pattern is not None or self._always_kernel:
                jobs.add(self.address + offset, address, skip, size, pattern)
            else:
                targets.append(self.address + offset)
                sources.append(address + skip)
                sizes.append(size)
            ranges.append((position, offset, size))
            offset += _wire.align(size)
        if self.gpu.copy(_gpu.ON_DEVICE, targets, sources, sizes, stream):
            note(_gpu.LOOPED)
        self.gpu.launch("tf_gather", jobs, stream, marker)
        return ranges


_buffers: dict[Gpu, ExportBuffer] = {}
making = threading.Lock()


def buffer_of(gpu: Gpu) -> ExportBuffer:
    with making:
        if gpu not in _buffers:
            _buffers[gpu] = ExportBuffer(gpu)
        return _buffers[gpu]
