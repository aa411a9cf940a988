"""Copies from the arena to a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from . import _gpu, _torch, _wire
from ._connection import Connection
from ._gpu import Gpu, Jobs, Marker
from ._pieces import Pieces, Runs
from ._segments import Segment

_FIRST_POLL, _LAST_POLL = 0.001, 0.01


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
    stream = _torch.current_stream(ordinal) if stream is None else stream
    sources, targets, sizes = runs.pair(pieces)
    with gpu:
        marker = gpu.marker()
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
                transfer(connection, gpu, _gpu.TO_DEVICE, segments, sources, targets, sizes, stream)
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
                    _poll(connection, gpu, marker, _FIRST_POLL)


def transfer(
    connection: Connection,
    gpu: Gpu,
    kind: str,
    segments: Sequence[Segment],
    arena: list[int],
    device: list[int],
    sizes: list[int],
    stream: int,
) -> None:
    """Queues copies between the arena and a GPU, and tells the worker of a slow path."""
    refusal = max(map(gpu.pin, segments), default="")
    arena, device, sizes = _gpu.within_registrations(segments, arena, device, sizes)
    targets, sources = (device, arena) if kind == _gpu.TO_DEVICE else (arena, device)
    looped = gpu.copy(kind, targets, sources, sizes, stream, pinned=not refusal)
    if refusal:
        connection.note(f"it could not pin the arena, so its copies are slower: {refusal}")
    elif looped:
        connection.note("its driver or GPU cannot batch copies, so it makes them one by one")


def _poll(connection: Connection, gpu: Gpu, marker: Marker, delay: float) -> None:
    def check() -> None:
        with gpu:
            fired = gpu.has_fired(marker)
        if fired:
            gpu.recycle(marker)
        else:
            _poll(connection, gpu, marker, min(2 * delay, _LAST_POLL))

    connection.loop.set_alarm(connection.next_id(), delay, check)
