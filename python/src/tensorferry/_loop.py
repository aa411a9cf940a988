"""The background thread of a connection.

It reads the worker's frames, so that the worker's death and its recalls are
noticed whatever the program is doing, and no signal handler ever interrupts them.
"""

from __future__ import annotations

import heapq
import math
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

from . import _fork


class Loop:
    """Work for one thread. Any thread, and any finalizer, may add to it."""

    def __init__(self) -> None:
        with _fork.lock:
            bell = _fork.File(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        self._bell: _fork.File | None = bell
        self._poll = select.poll()
        self._poll.register(bell.fd, select.POLLIN)
        self._soon: deque[Callable[[], object]] = deque()
        self._alarms: dict[int, tuple[float, Callable[[], object]]] = {}
        self._new_alarms: deque[tuple[float, int]] = deque()
        self._heap: list[tuple[float, int]] = []
        self._asleep_until = math.inf
        self._thread: threading.Thread | None = None

    def start(self, name: str, run: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=run, name=name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Runs last on the thread. The bell closes once no other thread is ringing it."""
        self._bell = None
        self._soon.clear()
        self._alarms.clear()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def wake(self) -> None:
        bell = self._bell
        if bell is not None and bell.fd >= 0:  # a forked child has closed it
            os.eventfd_write(bell.fd, 1)

    def soon(self, work: Callable[[], object]) -> None:
        if self._bell is not None:
            self._soon.append(work)
            self.wake()

    def set_alarm(self, key: int, delay: float, work: Callable[[], object]) -> None:
        """Runs work after delay, in place of what was set for key."""
        due = time.monotonic() + delay
        self._alarms[key] = due, work
        self._new_alarms.append((due, key))
        if due < self._asleep_until:
            self.wake()

    def clear_alarm(self, key: int) -> None:
        self._alarms.pop(key, None)

    def watch(self, fd: int, events: int) -> None:
        if events:
            self._poll.register(fd, events)
        else:
            self._poll.unregister(fd)

    def run_due(self) -> None:
        while self._soon:
            self._soon.popleft()()
        heap = self._heap
        while self._new_alarms:
            heapq.heappush(heap, self._new_alarms.popleft())
        if len(heap) > 2 * len(self._alarms) + 1024:
            heap[:] = sorted((due, key) for key, (due, _) in self._alarms.copy().items())
        # An alarm that was cleared stays until it is due. Sleeping until then
        # spares each call with the same time-out the cost of waking this thread.
        while heap and heap[0][0] <= time.monotonic():
            due, key = heapq.heappop(heap)
            alarm = self._alarms.get(key)
            if alarm is not None and alarm[0] == due:
                self.clear_alarm(key)
                alarm[1]()

    def sleep(self) -> int:
        """Waits for work, and returns the events of the watched descriptor."""
        self._asleep_until = due = self._heap[0][0] if self._heap else math.inf
        timeout = 0.0 if self._new_alarms else min(max(due - time.monotonic(), 0.0), 3600.0)
        found = 0
        for fd, events in self._poll.poll(timeout * 1000):
            if self._bell is not None and fd == self._bell.fd:
                os.eventfd_read(fd)
            else:
                found = events
        self._asleep_until = -math.inf
        return found
