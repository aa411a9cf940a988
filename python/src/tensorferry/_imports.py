"""What a worker has imported of this process's GPU memory."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from . import _calls, _errors, _packing, _wire
from ._connection import GRACE, Connection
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
    used: float = field(default_factory=time.monotonic)


class Imports:
    """One connection's imports. All of them close with it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()  # never waited for on the connection's thread
        self._allocations: dict[int, Allocation] = {}  # by base
        self._events: dict[Marker, int] = {}
        self._alarm = connection.next_id()
        self._buffer: int | None = None

    @contextlib.contextmanager
    def _locked(self, timeout: float | None) -> Iterator[None]:
        """Takes the lock, whose holder may be waiting for the worker."""
        if not self._lock.acquire(timeout=-1 if timeout is None else min(timeout + GRACE, 1e9)):
            raise _errors.unanswered(self._connection.worker, _errors.timed_out(timeout or 0))
        try:
            yield
        finally:
            self._lock.release()

    def buffer(self, gpu: Gpu, timeout: float | None) -> int:
        """Returns the import of the export buffer, or 0 if IPC is not possible."""
        if self._buffer is None:
            with self._locked(timeout):
                if self._buffer is None:
                    self._buffer = self._probe(gpu, timeout)
        return self._buffer

    def _probe(self, gpu: Gpu, timeout: float | None) -> int:
        try:
            if not self._connection.gpu:
                raise DeviceError("the worker runs in CPU mode")
            handle = gpu.driver.read("cuIpcGetMemHandle", 64, _packing.buffer_of(gpu).address)
            marker = gpu.marker(shared=True)
            try:
                self.event(gpu, marker, timeout)
            finally:
                gpu.recycle(marker)
            return self._open(gpu, handle, False, timeout)
        except DeviceError as error:
            self._connection.note(
                f"it copies its GPU tensors itself, since CUDA IPC is not possible: {error}"
            )
            return 0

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

    def allocation(self, gpu: Gpu, address: int, user: object, timeout: float | None) -> Allocation | None:
        """Returns the imported allocation at address, if it can be imported. It stays so
        while user is among its users."""
        base, size, has_handle = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.c_uint64()
        gpu.driver.raw["cuPointerGetAttribute"](ctypes.byref(has_handle), _HAS_HANDLE, address)
        if not has_handle.value:
            self._note("it has no IPC handle, as with expandable_segments:True or cudaMallocAsync")
            return None
        gpu.driver.call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), address)
        buffer = gpu.driver.make("cuPointerGetAttribute", _BUFFER_ID, address)
        with self._locked(timeout):
            found = self._allocations.get(base.value)
            if found is None or (found.buffer, found.size) != (buffer, size.value):
                found = self._import(gpu, Allocation(base.value, size.value, buffer), timeout)
            if not found.id:
                return None  # it is tried again once it has been swept
            found.users.add(user)
            found.used = time.monotonic()
            return found

    def _import(self, gpu: Gpu, new: Allocation, timeout: float | None) -> Allocation:
        # What had any of these addresses has been freed. The worker's driver refuses
        # the new allocation for as long as that is open.
        known = self._allocations.values()
        self._close(
            [old for old in known if old.base < new.base + new.size and new.base < old.base + old.size]
        )
        idle = sorted(self._idle(0), key=lambda old: old.used)
        self._close(idle[: max(len(known) + 1 - _KEPT, 0)])
        try:
            new.id = self._open(gpu, gpu.driver.read("cuIpcGetMemHandle", 64, new.base), False, timeout)
        except (DeviceError, InvalidError) as error:
            self._note(str(error))
        if not known:
            self._connection.loop.set_alarm(self._alarm, _IDLE, self._sweep)
        self._allocations[new.base] = new
        return new

    def _note(self, why: str) -> None:
        self._connection.note(f"some of its GPU memory takes an extra copy, through its export buffer: {why}")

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
        with self._locked(timeout):
            for allocation in self._idle(0):
                del self._allocations[allocation.base]
                _calls.ask(self._connection).run(timeout, _wire.UNIMPORT, allocation.id)

    def close(self) -> None:
        """Closes them now, since the socket may stay open for views."""
        ids = [allocation.id for allocation in self._allocations.copy().values()]
        for ident in filter(None, [*ids, self._buffer, *self._events.copy().values()]):
            self._connection.link.post(_wire.encode(_wire.UNIMPORT, 0, ident))
        self._connection.loop.clear_alarm(self._alarm)
