"""A socket that carries frames and file descriptors."""

from __future__ import annotations

import array
import resource
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator

from . import _fork, _wire
from ._errors import Error

_FILE_SPACE = socket.CMSG_SPACE(4 * _wire.MAX_FILES)
_TRUNCATED, _CLOEXEC, _NO_SIGNAL = (
    int(socket.MSG_CTRUNC),
    int(socket.MSG_CMSG_CLOEXEC),
    int(socket.MSG_NOSIGNAL),
)


class Link:
    """A connection to a worker. One thread reads it; any may write.

    The worker takes its EOF as proof that this process neither reads nor writes
    the arena. So whatever does is among its users, and it closes after the last.

    Writing never blocks, and may happen in a finalizer or be cut short by
    KeyboardInterrupt: it waits for no lock, and each of its steps can be redone.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.users: set[object] = set()
        #: Called when the reading thread must finish a write, or close the link.
        self.wake: Callable[[], None] = lambda: None
        self._unsent: deque[tuple[bytes, list[int]]] = deque()  # each with the sizes of its writes
        self._writing = threading.Lock()
        self._unread = bytearray()
        self._files: deque[_fork.File] = deque()
        _fork.watch(self)

    def post(self, frames: bytes) -> None:
        flushed = False
        try:
            self._unsent.append((frames, []))
            flushed = self.flush()
        finally:
            if not flushed:
                self.wake()

    @property
    def drained(self) -> bool:
        return not self._unsent

    def flush(self) -> bool:
        """Writes what it can, and reports whether that was all, or another thread will."""
        while self._unsent:
            # Taking the lock and noting so is one step, as is writing and noting how much.
            taken: list[bool] = []
            try:
                taken.extend(map(self._writing.acquire, (False,)))
                if not taken[0]:
                    return True
                while self._unsent:
                    frames, written = self._unsent[0]
                    rest = memoryview(frames)[sum(written) :] if written else frames
                    if rest:
                        written.extend(map(self.socket.send, (rest,), (_NO_SIGNAL,)))
                    if sum(written) == len(frames):
                        self._unsent.popleft()
            except BlockingIOError:
                return False
            except OSError:
                self._unsent.clear()  # the reader will find out why
            finally:
                if taken == [True]:
                    self._writing.release()
        return True

    def leave(self, user: object) -> None:
        self.users.discard(user)
        if not self.users:
            self.wake()

    def read(self) -> Iterator[tuple[_wire.Frame, list[_fork.File]]]:
        """Yields the frames that have come, with their files. Raises EOFError at the end."""
        unread = self._unread
        self._receive()
        while len(unread) >= _wire.HEADER.size:
            size, files = _wire.HEADER.unpack_from(unread)
            if size > _wire.MAX_FRAME:
                raise Error(f"a frame of {size} bytes is above the limit of {_wire.MAX_FRAME}")
            end = _wire.HEADER.size + size
            if len(unread) < end:
                return
            frame = _wire.decode(unread[_wire.HEADER.size : end])
            del unread[:end]
            yield frame, [self._files.popleft() for _ in range(files)] if files else []

    def _receive(self) -> None:
        with _fork.lock:
            try:
                data, controls, flags, _ = self.socket.recvmsg(1 << 16, _FILE_SPACE, _CLOEXEC)
            except BlockingIOError:
                return
            except ConnectionResetError:
                raise EOFError from None
            for _, _, fds in controls:
                self._files.extend(map(_fork.File, array.array("i", fds[: len(fds) & -4])))
        if flags & _TRUNCATED:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            raise Error(f"file descriptors were lost on their way in: the limit, ulimit -n, is {limit}")
        if not data:
            raise EOFError
        self._unread += data

    def close(self) -> None:
        with _fork.lock:  # or a child could get a descriptor that the socket no longer knows
            self.socket.close()
        self._files.clear()

    def disown(self) -> None:
        self._writing = threading.Lock()
        self.close()
