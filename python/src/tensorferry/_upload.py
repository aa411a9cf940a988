"""Copies from the arena to a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from . import _gpu, _wire
from ._connection import Connection
from ._gpu import Gpu, Jobs
from ._pieces import Pieces, Runs
from ._segments import Segment


def upload(
    connection: Connection,
    ordinal: int,
    runs: Runs,
    segments: Sequence[Segment],
    pieces: Pieces,
    stream: int | None,
    wait: bool,
    reading: object,
) -> None:
    """Fills pieces by one batch of copies, and keeps reading alive until they have landed.

    Strided pieces land in scratch memory, and one kernel scatters them.
    """
    gpu = _gpu.get(ordinal)
    sources, targets, sizes = runs.pair(pieces)
    with gpu:
        stream, marker = gpu.stream(stream), gpu.marker()
        marker.keep, landed = reading, False
        try:
            with _gpu.scratch(gpu, sum(_wire.align(pieces.sizes[i]) for i in pieces.patterns), stream) as at:
                jobs = Jobs()
                for i, pattern in pieces.patterns.items():
                    for offset, source, size in runs.cut(pieces.positions[i], pieces.sizes[i]):
                        sources.append(source)
                        targets.append(at + offset)
                        sizes.append(size)
                    jobs.add(at, pieces.addresses[i], 0, pieces.sizes[i], pattern)
                    at += _wire.align(pieces.sizes[i])
                _copy(connection, gpu, segments, sources, targets, sizes, stream)
                gpu.launch("tf_scatter", jobs, stream, marker)
        finally:
            # Even after a failure, some copies may be in flight.
            gpu.record(marker, stream)
            try:
                if wait:
                    gpu.wait(marker)
                    landed = True
            finally:
                if landed:
                    gpu.recycle(marker)
                else:
                    gpu.when_fired(marker, gpu.recycle)


def _copy(
    connection: Connection,
    gpu: Gpu,
    segments: Sequence[Segment],
    sources: list[int],
    targets: list[int],
    sizes: list[int],
    stream: int,
) -> None:
    """Queues the copies, and tells the worker of a slow path."""
    refusal = max(map(gpu.pin, segments), default="")
    sources, targets, sizes = _gpu.within_registrations(segments, sources, targets, sizes)
    looped = gpu.copy(_gpu.TO_DEVICE, targets, sources, sizes, stream, pinned=not refusal)
    if refusal:
        connection.note(f"it could not pin the arena, so its copies are slower: {refusal}")
    elif looped:
        connection.note(_gpu.LOOPED)
