"""What a worker has imported of this process's GPU memory."""

from __future__ import annotations

import ctypes
import threading
import time
from dataclasses import dataclass, field

from . import _calls, _packing, _wire
from ._connection import Connection
from ._errors import DeviceError, InvalidError
from ._gpu import Gpu, Marker

_BUFFER_ID, _HAS_HANDLE = 7, 10  # pointer attributes
_KEPT = 128  # allocations; the worker allows 256
_IDLE = 5.0  # seconds after which one is closed, so that its owner can really free it


@dataclass(eq=False)
class Allocation:
    base: int
    size: int
    buffer: int  # the driver's id, which differs when an address is reused
    id: int = 0  # of its import; 0 if the worker cannot open it
    users: set[object] = field(default_factory=set)
    used: float = 0.0


class Imports:
    """One connection's imports. All of them close with it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()  # never waited for on the connection's thread
        self._allocations: dict[int, Allocation] = {}  # by base
        self._events: dict[Marker, int] = {}
        self._alarm = connection.next_id()
        self._buffer: int | None = None

    def buffer(self, gpu: Gpu, timeout: float | None) -> int:
        """Returns the import of the export buffer, or 0 if IPC is not possible."""
        if self._buffer is None:
            with self._lock:
                if self._buffer is None:
                    self._buffer = self._probe(gpu, timeout)
        return self._buffer

    def _probe(self, gpu: Gpu, timeout: float | None) -> int:
        marker = gpu.marker()
        try:
            if not self._connection.gpu:
                raise DeviceError("the worker runs in CPU mode")
            handle = gpu.driver.read("cuIpcGetMemHandle", 64, _packing.buffer_of(gpu).address)
            if not marker.handle:
                raise DeviceError("the driver has no events that processes can share")
            self._events[marker] = self._open(gpu, marker.handle, True, timeout)
            return self._open(gpu, handle, False, timeout)
        except DeviceError as error:
            self._connection.note(
                f"it copies its GPU tensors itself, since CUDA IPC is not possible: {error}"
            )
            return 0
        finally:
            gpu.recycle(marker)

    def _open(self, gpu: Gpu, handle: bytes, event: bool, timeout: float | None) -> int:
        call = _calls.ask(self._connection)
        try:
            call.run(timeout, _wire.IMPORT, handle, event, gpu.uuid)
        except BaseException:
            self._connection.link.post(_wire.encode(_wire.UNIMPORT, 0, call.id))
            raise
        return call.id

    def event(self, gpu: Gpu, marker: Marker, timeout: float | None) -> int:
        if marker not in self._events:
            self._events[marker] = self._open(gpu, marker.handle, True, timeout)
        return self._events[marker]

    def allocation(self, gpu: Gpu, address: int, user: object, timeout: float | None) -> Allocation:
        """Returns the allocation at address, imported if it can be. It stays so while user is among its users."""
        base, size = ctypes.c_uint64(), ctypes.c_size_t()
        if gpu.driver.raw["cuMemGetAddressRange_v2"](ctypes.byref(base), ctypes.byref(size), address):
            return self._unexportable(Allocation(address, 1 << 62, 0), "the driver cannot place it")
        buffer = gpu.driver.make("cuPointerGetAttribute", _BUFFER_ID, address)
        with self._lock:
            found = self._allocations.get(base.value)
            if found is None or (found.buffer, found.size) != (buffer, size.value):
                self._close([] if found is None else [found])
                found = self._import(gpu, Allocation(base.value, size.value, buffer), timeout)
            found.users.add(user)
            found.used = time.monotonic()
            return found

    def _import(self, gpu: Gpu, allocation: Allocation, timeout: float | None) -> Allocation:
        if len(self._allocations) >= _KEPT:
            self._close(sorted(self._idle(0), key=lambda old: old.used)[:1])
        try:
            if not gpu.driver.make("cuPointerGetAttribute", _HAS_HANDLE, allocation.base):
                raise DeviceError("it has no IPC handle, as with expandable_segments:True or cudaMallocAsync")
            handle = gpu.driver.read("cuIpcGetMemHandle", 64, allocation.base)
            allocation.id = self._open(gpu, handle, False, timeout)
        except (DeviceError, InvalidError) as error:
            self._unexportable(allocation, str(error))
        if not self._allocations:
            self._connection.loop.set_alarm(self._alarm, _IDLE, self._sweep)
        self._allocations[allocation.base] = allocation
        return allocation

    def _unexportable(self, allocation: Allocation, why: str) -> Allocation:
        self._connection.note(f"some of its GPU memory takes an extra copy, through its export buffer: {why}")
        return allocation

    def _idle(self, seconds: float) -> list[Allocation]:
        return [a for a in self._allocations.values() if not a.users and time.monotonic() - a.used >= seconds]

    def _close(self, allocations: list[Allocation]) -> None:
        for allocation in allocations:
            del self._allocations[allocation.base]
            if allocation.id:
                self._connection.link.post(_wire.encode(_wire.UNIMPORT, 0, allocation.id))

    def _sweep(self) -> None:
        if self._lock.acquire(blocking=False):
            self._close(self._idle(_IDLE))
            self._lock.release()
        if self._allocations:
            self._connection.loop.set_alarm(self._alarm, _IDLE / 2, self._sweep)

    def release_idle(self, timeout: float | None) -> None:
        """Closes the allocations that no send uses, and waits until the worker has."""
        with self._lock:
            for allocation in self._idle(0):
                del self._allocations[allocation.base]
                _calls.ask(self._connection).run(timeout, _wire.UNIMPORT, allocation.id)

    def close(self) -> None:
        """Closes them now, since the socket may stay open for views."""
        ids = [allocation.id for allocation in self._allocations.copy().values()]
        for ident in filter(None, [*ids, self._buffer, *self._events.copy().values()]):
            self._connection.link.post(_wire.encode(_wire.UNIMPORT, 0, ident))
        self._connection.loop.clear_alarm(self._alarm)
