"""What a send returns."""

from __future__ import annotations

import _thread
import concurrent.futures
import threading
from collections.abc import Callable, Generator
from typing import Any

from . import _errors


class _Guard(_thread.RLock):  # type: ignore[misc]
    """Stands in for a future's Condition, which KeyboardInterrupt can leave locked: the
    connection's thread would then wait for it for ever. This is entered and left in one step."""

    def __init__(self) -> None:
        self.sleepers: set[threading.Lock] = set()

    def notify_all(self) -> None:
        for sleeper in self.sleepers.copy():
            sleeper.release()


class Step(concurrent.futures.Future[None]):
    """A future that can also be awaited. Giving up on it does not affect the send.

    Its callbacks run on a background thread of the client, and must not block.
    """

    def __init__(self) -> None:
        super().__init__()
        self._guard = self._condition = _Guard()  # type: ignore[assignment]
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        if isinstance(error := self.exception(timeout), _errors.Error):
            raise _errors.fresh(error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        sleeper = threading.Lock()
        sleeper.acquire()
        try:
            self._guard.sleepers.add(sleeper)
            if not self.done() and not sleeper.acquire(timeout=seconds):
                raise _errors.timed_out(seconds)
        finally:
            self._guard.sleepers.discard(sleeper)
        return super().exception()

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


class Transfer:
    """A send on its way. A step that is not ok at every destination raises an Error,
    whose outcomes say what became of each."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        #: The sources may change. It also ends on failure, but only when no copy is in flight.
        self.staged = Step()
        #: Every destination has queued its pass. The program may exit.
        self.accepted = Step()
        #: Consumers have finished every pass. A published pass is done when its key goes.
        self.done = Step()
        self._cancel = cancel
        self._size = 0
        self._copied: list[int] = []

    def copied(self) -> tuple[int, int]:
        """Returns how many of the send's bytes are known to be in the arena, and how many it has."""
        if self.staged.done() and self.staged.exception() is None:
            return self._size, self._size
        return sum(self._copied), self._size

    def cancel(self) -> None:
        """Withdraws the passes that no consumer has, and drops the keys that the send
        published. It is a request: done tells what came of it."""
        self._cancel()
