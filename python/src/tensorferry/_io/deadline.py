"""The deadline of a request or a job, which its worker keeps unless it has stopped."""

from __future__ import annotations

import contextlib
import time

from .._errors import Timeout
from .._native import Inbox
from . import aio
from .session import GRACE


class Deadline:
    def __init__(self, timeout: float | None, worker: str) -> None:
        self.timeout, self._worker, self._start = timeout, worker, time.monotonic()

    def max_silence(self) -> float | None:
        """Returns how long a silence from now on would show that the worker does not answer."""
        if self.timeout is None:
            return None
        return max(self._start + self.timeout - time.monotonic(), 0) + GRACE

    async def arrival(self, inbox: Inbox) -> bool:
        """Waits for a frame, and returns False if the worker does not answer."""
        import asyncio

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.max_silence()):
                await aio.arrival(inbox)
            return True
        return inbox.peek(0) is not None  # the loop may have been too busy to notice

    def error(self) -> Timeout:
        return Timeout(f"timed out after {self.timeout:g} s: worker {self._worker!r} does not answer")
