"""Iterating over a channel."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from . import _native
from ._errors import ClosedError
from ._pass import Pass


class Passes:
    """The passes of a channel. Asking for the next closes the one before, and an exception
    out of the loop puts it back. It ends when the client is closed."""

    def __init__(self, recv: Callable[[], Pass], arecv: Callable[[], Awaitable[Pass]]) -> None:
        self._recv, self._arecv = recv, arecv
        self._guard = _native.Guard()

    def _close_last(self) -> None:
        if self._guard.current is not None:
            self._guard.current.close()
            self._guard.current = None

    def __iter__(self) -> Passes:
        return self

    def __next__(self) -> Pass:
        self._close_last()
        try:
            self._guard.current = received = self._recv()
        except ClosedError:
            raise StopIteration from None
        return received

    def __aiter__(self) -> Passes:
        return self

    async def __anext__(self) -> Pass:
        self._close_last()
        try:
            self._guard.current = received = await self._arecv()
        except ClosedError:
            raise StopAsyncIteration from None
        return received
