"""Iterating over a channel."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from . import _native
from ._errors import ClosedError
from ._pass import Pass


class Passes:
    """The passes of a channel. Asking for the next closes the one before, and an exception
    out of the loop puts it back. It ends when the client is closed."""

    def __init__(
        self, recv: Callable[[], Pass], arecv: Callable[[], Awaitable[Pass]], last: list[Pass]
    ) -> None:
        self._recv, self._arecv, self._last = recv, arecv, last
        self._guard = _native.Guard(last)

    def _close_last(self) -> None:
        for received in self._last:
            received.close()
        self._last.clear()

    def __iter__(self) -> Passes:
        # Each loop has an iterator that only it refers to, which an exception therefore drops.
        return Passes(self._recv, self._arecv, self._last)

    def __aiter__(self) -> Passes:
        return self.__iter__()

    def __next__(self) -> Pass:
        self._close_last()
        try:
            self._last += (self._recv(),)
        except ClosedError:
            raise StopIteration from None
        return self._last[0]

    async def __anext__(self) -> Pass:
        self._close_last()
        try:
            self._last += (await self._arecv(),)
        except ClosedError:
            raise StopAsyncIteration from None
        return self._last[0]
