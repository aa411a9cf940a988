"""Memory whose readers wait, for tests of what happens during a copy."""

import ctypes
import fcntl
import mmap
import os
import platform
import struct

import numpy as np
import pytest

USERFAULTFD = {"x86_64": 323, "aarch64": 282}
USER_MODE_ONLY, THREAD_IDS, MISSING_PAGES = 1, 1 << 8, 1
API, REGISTER = 0xC018AA3F, 0xC020AA00


class Stalled:
    """An array of zeros. A thread that reads it past its first bytes waits until release."""

    def __init__(self, size, readable=0):
        self.array = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.int64)
        self._readers = set()
        flags = os.O_CLOEXEC | os.O_NONBLOCK | USER_MODE_ONLY
        self._fd = ctypes.CDLL(None).syscall(USERFAULTFD[platform.machine()], flags)
        if self._fd < 0:
            pytest.skip("this process may not use userfaultfd")
        fcntl.ioctl(self._fd, API, struct.pack("3Q", 0xAA, THREAD_IDS, 0))
        span = self.array.ctypes.data + readable, size - readable
        fcntl.ioctl(self._fd, REGISTER, struct.pack("4Q", *span, MISSING_PAGES, 0))

    def readers(self):
        """Returns the native ids of the threads that wait."""
        try:
            self._readers.update(one for (one,) in struct.iter_unpack("24xI4x", os.read(self._fd, 32 * 64)))
        except BlockingIOError:
            pass
        return self._readers

    def release(self):
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()
