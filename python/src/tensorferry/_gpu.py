"""One GPU of this process: its context, events, copies and kernels."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import itertools
import math
import os
import queue
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import final

from . import _driver, _torch
from ._errors import DeviceError, InvalidError, TooLargeError
from ._memory import Pattern
from ._segments import Segment

_MAX_BATCH = 1024  # drivers have crashed on batches of tens of thousands of copies
_STREAM_ORDER = struct.pack("6i", 1, 0, 0, 0, 0, 0)  # any other may read a source too early
_REGISTRATION = 1 << 30  # some kernels cannot pin 2 GiB at once
_PORTABLE, _DEVICE_MAP, _READ_ONLY = 1, 2, 8
_NO_TIMING, _INTERPROCESS = 2, 4
_HOST_POINTERS = 91  # the attribute that batches of registered memory need
_KERNEL_DIMENSIONS = 5
_RELAXED = 2  # the capture mode of a thread that has nothing to do with any CUDA graph
_MAX_SHARED = 1024  # events; a worker imports no more from one client
_FIRST_POLL, _LAST_POLL = 0.001, 0.01

TO_HOST, TO_DEVICE, ON_DEVICE = "cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoDAsync_v2"
LOOPED = "its driver or GPU cannot batch copies, so it makes them one by one"


class Marker:
    """An event, and what must last until it has fired. Each pass in flight has its
    own, since a wait follows only the latest record."""

    def __init__(self, event: int, handle: bytes) -> None:
        self.event = event
        self.handle = handle  # by which another process opens it; empty if it is not shared
        self.tables: list[tuple[int, int, int]] = []  # of kernels: (size, host address, device address)
        self.keep: object = None


class Jobs:
    """A table for the gather and scatter kernels; native/kernel gives its layout."""

    def __init__(self) -> None:
        self.words = array.array("q")
        self.largest = 0

    def add(self, packed: int, spread: int, skip: int, size: int, pattern: Pattern | None) -> None:
        """Pairs size bytes at packed with those from skip on of the piece at spread."""
        if pattern is not None and len(pattern.counts) > _KERNEL_DIMENSIONS:
            inner = Pattern(pattern.run, pattern.counts[:-1], pattern.strides[:-1])
            whole = inner.run * math.prod(inner.counts)
            for i in range(skip // whole, (skip + size - 1) // whole + 1):
                start, end = max(skip, i * whole), min(skip + size, (i + 1) * whole)
                self.add(
                    packed + start - skip,
                    spread + i * pattern.strides[-1],
                    start - i * whole,
                    end - start,
                    inner,
                )
            return
        run, counts, strides = pattern or (skip + size, (), ())
        unused = (0,) * (_KERNEL_DIMENSIONS - len(counts))
        self.words.extend((packed, spread, skip, size, run, 0, *counts, *unused, *strides, *unused))
        self.largest = max(self.largest, size)


_Chore = tuple[Marker | None, Callable[[], object]]  # what to wait for, and what to do then


@final
class Gpu:
    """Use it inside `with gpu:`, which makes its primary context current on this thread.

    What it takes from the driver is pooled and never given back, since freeing
    would wait for all of the GPU's work.
    """

    def __init__(self, ordinal: int) -> None:
        self.driver = driver = _driver.load()
        self.ordinal, self.uuid = ordinal, driver.uuid(ordinal)
        device = driver.make("cuDeviceGet", ordinal)
        self._context = driver.make("cuDevicePrimaryCtxRetain", device)
        self._host_pointers = bool(driver.make("cuDeviceGetAttribute", _HOST_POINTERS, device))
        self._batch = next(
            (name for name in ("cuMemcpyBatchAsync_v2", "cuMemcpyBatchAsync") if name in driver.raw), ""
        )
        self._markers: dict[bool, list[Marker]] = {False: [], True: []}  # by whether they are shared
        self._shared = 0
        self._sharing = threading.Lock()
        self._chores: queue.SimpleQueue[_Chore] = queue.SimpleQueue()
        self._tables: dict[int, list[tuple[int, int, int]]] = {}
        with self:
            # Batches refuse the legacy default stream. A blocking stream is ordered with it both ways.
            self._beside_legacy = driver.make("cuStreamCreate", 0)
        threading.Thread(target=self._do_chores, name=f"tensorferry-cuda:{ordinal}", daemon=True).start()

    def __enter__(self) -> Gpu:
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        return self

    def __exit__(self, *_: object) -> None:
        self.driver.raw["cuCtxPopCurrent_v2"](ctypes.byref(ctypes.c_void_p()))

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Enters on a thread of our own. Its calls would otherwise fail, and ruin the
        capture, whenever the program is capturing a CUDA graph."""
        with self:
            self.driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED)))
            yield

    def stream(self, given: int | None) -> int:
        """Returns the stream that a call works on."""
        stream = _torch.current_stream(self.ordinal) if given is None else given
        capturing = ctypes.c_int()
        self.driver.call("cuStreamIsCapturing", stream, ctypes.byref(capturing))
        if capturing.value:
            raise InvalidError("the stream is being captured, and a CUDA graph cannot replay a transfer")
        return stream

    def marker(self, shared: bool = False) -> Marker:
        with contextlib.suppress(IndexError):
            return self._markers[shared].pop()
        if not shared:
            return Marker(self.driver.make("cuEventCreate", _NO_TIMING), b"")
        with self._sharing:
            if self._shared == _MAX_SHARED:
                raise TooLargeError(
                    f"{_MAX_SHARED} sends from cuda:{self.ordinal} are not staged yet, which is the limit"
                )
            event = self.driver.make("cuEventCreate", _NO_TIMING | _INTERPROCESS)
            marker = Marker(event, self.driver.read("cuIpcGetEventHandle", 64, event))
            self._shared += 1
            return marker

    def record(self, marker: Marker, stream: int) -> None:
        self.driver.call("cuEventRecord", marker.event, stream)

    def has_fired(self, marker: Marker) -> bool:
        """Reports whether the work before the marker has ended, well or with the context."""
        return self.driver.raw["cuEventQuery"](marker.event) != _driver.NOT_READY

    def wait(self, marker: Marker) -> None:
        self.driver.call("cuEventSynchronize", marker.event)

    def recycle(self, marker: Marker) -> None:
        """Takes back a marker that has fired. It needs no context."""
        while marker.tables:
            table = marker.tables.pop()
            self._tables[table[0]].append(table)
        marker.keep = None
        self._markers[bool(marker.handle)].append(marker)

    def when_fired(self, marker: Marker, then: Callable[[Marker], None]) -> None:
        """Has another thread call then once the marker has fired. A finalizer may call it."""
        self._chores.put((marker, functools.partial(then, marker)))

    def _do_chores(self) -> None:
        with self.aside():
            while True:
                waiting, pause = [self._chores.get()], _FIRST_POLL
                while waiting:
                    time.sleep(pause)
                    fresh = self._chores.qsize()
                    waiting = self._do_those_due(waiting + [self._chores.get() for _ in range(fresh)])
                    pause = _FIRST_POLL if fresh else min(2 * pause, _LAST_POLL)

    def _do_those_due(self, chores: list[_Chore]) -> list[_Chore]:
        waiting: list[_Chore] = []
        for marker, work in chores:
            if marker is None or self.has_fired(marker):
                work()
            else:
                waiting.append((marker, work))
        return waiting

    def copy(
        self,
        kind: str,
        targets: Sequence[int],
        sources: Sequence[int],
        sizes: Sequence[int],
        stream: int,
        pinned: bool = True,
    ) -> bool:
        """Queues copies on a stream. Reports whether that took the slow loop."""
        done = 0
        if len(sizes) > 1 and self._batch and pinned and (kind == ON_DEVICE or self._host_pointers):
            done = self._copy_batched(targets, sources, sizes, stream if stream > 1 else self._beside_legacy)
        for i in range(done, len(sizes)):
            self.driver.call(kind, targets[i], sources[i], sizes[i], stream)
        return len(sizes) - done > 1

    def _copy_batched(
        self, targets: Sequence[int], sources: Sequence[int], sizes: Sequence[int], stream: int
    ) -> int:
        columns = [array.array("Q", column) for column in (targets, sources, sizes)]
        name, first, failed = self._batch, ctypes.c_size_t(0), ctypes.c_size_t(0)
        last = (stream,) if name.endswith("_v2") else (ctypes.byref(failed), stream)
        for start in range(0, len(sizes), _MAX_BATCH):
            lists = [column.buffer_info()[0] + 8 * start for column in columns]
            count = min(len(sizes) - start, _MAX_BATCH)
            code = self.driver.raw[name](*lists, count, _STREAM_ORDER, ctypes.byref(first), 1, *last)
            if code == _driver.NOT_SUPPORTED:
                self._batch = ""
                return start
            if code:
                raise self.driver.error(name, code)
        return len(sizes)

    @functools.cached_property
    def _kernels(self) -> dict[str, int]:
        module = self.driver.make("cuModuleLoadData", Path(__file__).with_name("_kernel.ptx").read_bytes())
        return {
            name: self.driver.make("cuModuleGetFunction", module, name.encode())
            for name in ("tf_gather", "tf_scatter")
        }

    def launch(self, kernel: str, jobs: Jobs, stream: int, marker: Marker) -> None:
        """Queues a kernel. Its table lasts until the marker, recorded later, is recycled."""
        address, words = jobs.words.buffer_info()
        if not words:
            return
        size = max(1 << (8 * words - 1).bit_length(), 4096)
        try:
            table = self._tables.setdefault(size, []).pop()
        except IndexError:
            host = self.driver.make("cuMemHostAlloc", size, _PORTABLE | _DEVICE_MAP)
            table = size, host, self.driver.make("cuMemHostGetDevicePointer_v2", host, 0)
        marker.tables.append(table)
        ctypes.memmove(table[1], address, 8 * words)
        count, argument = words // 16, ctypes.c_uint64(table[2])
        slices = max(min(jobs.largest >> 14, 1024 // count), 1)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        self.driver.call(
            "cuLaunchKernel", self._kernels[kernel], count, slices, 1, 256, 1, 1, 0, stream, parameters, None
        )

    def pin(self, segment: Segment) -> str:
        """Registers a segment to be read, once for all GPUs. If the driver refuses, returns why."""
        with _pinning:
            if segment.refusal is None:
                segment.refusal = ""
                try:
                    for start in range(0, segment.size, _REGISTRATION):
                        address, size = segment.address + start, min(segment.size - start, _REGISTRATION)
                        self.driver.call("cuMemHostRegister_v2", address, size, _PORTABLE | _READ_ONLY)
                        # Undoing it waits for all of the GPU's work, which no caller should.
                        unpin = functools.partial(self._unpin, address, segment.memory)
                        segment.pins.append(functools.partial(self._chores.put, (None, unpin)))
                except DeviceError as error:
                    segment.refusal = str(error)
            return segment.refusal

    def _unpin(self, address: int, _mapping: object) -> None:
        self.driver.raw["cuMemHostUnregister"](address)  # it fails only if the context is lost


def within_registrations(
    segments: Sequence[Segment], arena: list[int], own: list[int], sizes: list[int]
) -> tuple[list[int], list[int], list[int]]:
    """Cuts copies where two registrations meet, which none may span."""
    edges = [s.address + start for s in segments for start in range(_REGISTRATION, s.size, _REGISTRATION)]
    if not edges:
        return arena, own, sizes
    cut: list[tuple[int, int, int]] = []
    for at, other, size in zip(arena, own, sizes, strict=True):
        marks = [at, *(edge for edge in edges if at < edge < at + size), at + size]
        cut += [(start, other + start - at, end - start) for start, end in itertools.pairwise(marks)]
    return [c[0] for c in cut], [c[1] for c in cut], [c[2] for c in cut]


@contextlib.contextmanager
def scratch(gpu: Gpu, size: int, stream: int) -> Iterator[int]:
    """Lends device memory to the work that is queued on stream meanwhile."""
    address = gpu.driver.make("cuMemAllocAsync", size, stream) if size else 0
    try:
        yield address
    finally:
        if size:
            gpu.driver.call("cuMemFreeAsync", address, stream)


_pinning, _making = threading.Lock(), threading.Lock()
_gpus: dict[int, Gpu] = {}


def get(ordinal: int) -> Gpu:
    if ordinal not in _gpus:
        _driver.load().make("cuDeviceGet", ordinal)  # a forked child fails here, before any lock
        with _making:
            _gpus[ordinal] = _gpus.get(ordinal) or Gpu(ordinal)
    return _gpus[ordinal]


os.register_at_fork(after_in_child=_gpus.clear)
