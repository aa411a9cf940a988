"""What a send returns."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Generator
from typing import Any

from . import _errors


class Step(concurrent.futures.Future[None]):
    """A future that can also be awaited. Giving up on it does not affect the send.

    Its callbacks run on a background thread of the client, and must not block.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            return super().exception(timeout)
        except concurrent.futures.TimeoutError:
            raise _errors.timed_out(timeout or 0) from None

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

    def cancel(self) -> None:
        """Withdraws the passes that no consumer has, and drops the keys that the send
        published. It is a request: done tells what came of it."""
        self._cancel()
