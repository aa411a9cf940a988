"""A client's calls that receive: from channels, keys and weights."""

from __future__ import annotations

from collections.abc import Iterable

from . import _weights, _wire
from ._errors import ClosedError, InvalidError
from ._pass import Pass, Receive
from ._session import Session


class RecvCalls(Session):
    def recv(self, channel: str, *, timeout: float | None = None) -> Pass:
        """Waits for the next pass of a channel of this worker. Its consumers share its passes."""
        return self.recv_many(channel, 1, timeout=timeout)[0]

    def recv_many(self, channel: str, limit: int = 64, *, timeout: float | None = None) -> list[Pass]:
        """Waits for a pass, and returns it with those behind it, up to limit in all."""
        timeout = _wire.seconds("the timeout", timeout)
        return Receive(self._connection(timeout), self, True).run(timeout, *_recv(channel, limit))

    async def arecv(self, channel: str, *, timeout: float | None = None) -> Pass:
        """recv, for asyncio. Cancelling it loses no pass."""
        return (await self.arecv_many(channel, 1, timeout=timeout))[0]

    async def arecv_many(self, channel: str, limit: int = 64, *, timeout: float | None = None) -> list[Pass]:
        """recv_many, for asyncio."""
        timeout = _wire.seconds("the timeout", timeout)
        call = Receive(await self._connection_async(timeout), self, True)
        return await call.run_async(timeout, *_recv(channel, limit))

    def passes(self, channel: str, *, timeout: float | None = None) -> Passes:
        """Iterates over a channel, with for or async for. timeout bounds each wait."""
        return Passes(self, channel, timeout)

    def fetch(
        self,
        address: str,
        names: Iterable[str] | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Pass:
        """Returns the pass published as "worker/key", or only the named tensors of it.

        If there is none, it raises NotFoundError, or with wait, waits for it.
        """
        timeout = _wire.seconds("the timeout", timeout)
        return Receive(self._connection(timeout), self, False).run(timeout, *_fetch(address, names, wait))[0]

    async def afetch(
        self,
        address: str,
        names: Iterable[str] | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Pass:
        """fetch, for asyncio."""
        timeout = _wire.seconds("the timeout", timeout)
        call = Receive(await self._connection_async(timeout), self, False)
        return (await call.run_async(timeout, *_fetch(address, names, wait)))[0]

    def weights(self, hash: str, *, timeout: float | None = None) -> Pass:
        """Returns the tensors and metadata of the file with this SHA-256, from whichever
        worker has it. They are not evicted until the pass and its views have gone.

        It raises NotFoundError if no worker can give the file, TooLargeError if that exceeds
        the cache's budget or the arena, and FullError if what takes its room is held.
        """
        timeout = _wire.seconds("the timeout", timeout)
        return Receive(self._connection(timeout), self, False).run(timeout, *_weights.request(hash))[0]

    async def aweights(self, hash: str, *, timeout: float | None = None) -> Pass:
        """weights, for asyncio."""
        timeout = _wire.seconds("the timeout", timeout)
        call = Receive(await self._connection_async(timeout), self, False)
        return (await call.run_async(timeout, *_weights.request(hash)))[0]


def _recv(channel: str, limit: int) -> tuple[int, str, int]:
    if not isinstance(limit, int) or limit < 1:
        raise InvalidError(f"cannot receive up to {limit!r} passes")
    return _wire.RECV, _wire.text("a channel", channel), min(limit, _wire.MAX_PASSES)


def _fetch(address: str, names: Iterable[str] | None, wait: bool) -> tuple[int, str, list[str], bool]:
    if isinstance(names, str):
        names = [names]
    listed = [_wire.text("a tensor's name", name) for name in names or ()]
    if (names is not None and not listed) or len(listed) > _wire.MAX_TENSORS:
        raise InvalidError(f"cannot fetch {len(listed)} tensors; pass None for all")
    return _wire.FETCH, _wire.text("an address", address), listed, bool(wait)


class Passes:
    """The passes of a channel. Asking for the next closes the one before. It ends when
    the client is closed. Put the loop's body in `with p:` for an exception to put p back."""

    def __init__(self, client: RecvCalls, channel: str, timeout: float | None) -> None:
        self._client, self._channel, self._timeout = client, channel, timeout
        self._last: Pass | None = None

    def _close_last(self) -> None:
        if self._last is not None:
            self._last.close()
            self._last = None

    def __iter__(self) -> Passes:
        return self

    def __next__(self) -> Pass:
        self._close_last()
        try:
            self._last = self._client.recv(self._channel, timeout=self._timeout)
        except ClosedError:
            raise StopIteration from None
        return self._last

    def __aiter__(self) -> Passes:
        return self

    async def __anext__(self) -> Pass:
        self._close_last()
        try:
            self._last = await self._client.arecv(self._channel, timeout=self._timeout)
        except ClosedError:
            raise StopAsyncIteration from None
        return self._last
