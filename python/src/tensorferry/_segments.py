"""Mappings of workers' shared memory."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable

import numpy as np

from . import _fork
from ._errors import Error

_POPULATE_READ = 22  # madvise, from Linux 5.14; on shared memory it gives writable pages too

_madvise = ctypes.CDLL(None).madvise  # unlike mmap.madvise, it lets other threads run
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Unforked(mmap.mmap):
    """A mapping that a forked child does not get. Views may keep it longer than its Segment."""

    def disown(self) -> None:
        # The child must never unmap what takes its address.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


class Segment:
    """One mapped segment. Its memory is unmapped with the last array that uses it."""

    def __init__(self, file: _fork.File, size: int, writable: bool) -> None:
        self.pins: list[Callable[[], None]] = []  # each undoes a registration with CUDA
        self.refusal: str | None = None  # why it is not pinned; empty if it is, and None until that is tried
        if os.fstat(file.fd).st_size < size:
            raise Error(f"a segment of {size} bytes came with a shorter file")
        self.size = size
        self.writable = writable
        with _fork.lock:
            self.memory: mmap.mmap
            if writable:
                self.memory = _Unforked(file.fd, size)
                self.memory.madvise(mmap.MADV_DONTFORK)
                _fork.watch(self.memory)
            else:
                self.memory = mmap.mmap(file.fd, size, access=mmap.ACCESS_READ)
            _fork.watch(self)
        self.address: int = np.frombuffer(self.memory, np.uint8).ctypes.data
        if writable:
            _madvise(self.address, size, _POPULATE_READ)

    def unpin(self) -> None:
        while self.pins:
            self.pins.pop()()

    __del__ = unpin

    def disown(self) -> None:
        self.pins.clear()


class Source:
    """A worker whose arena this process maps: the client's own, or a peer of that."""

    def __init__(
        self, ident: int = 0, name: str = "", generation: int = 0, pipe: _fork.File | None = None
    ) -> None:
        self.id, self.name, self.generation = ident, name, generation
        #: While it is open, the peer keeps what it lent the client's worker.
        self.pipe = pipe
        # These are replaced, never changed, so a reference to one is a snapshot.
        self.readable: dict[int, Segment] = {}
        self.writable: dict[int, Segment] = {}

    def add(self, ident: int, segment: Segment) -> None:
        if segment.writable:
            self.writable = {**self.writable, ident: segment}
        else:
            self.readable = {**self.readable, ident: segment}

    def retire(self, ident: int) -> None:
        for segments in self.readable, self.writable:
            if ident in segments:
                segments[ident].unpin()  # or the driver would keep its pages
        self.readable = {i: s for i, s in self.readable.items() if i != ident}
        self.writable = {i: s for i, s in self.writable.items() if i != ident}

    def forget_segments(self) -> None:
        self.readable, self.writable = {}, {}
