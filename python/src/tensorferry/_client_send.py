"""A client's calls that send."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _reservation, _wire
from ._reservation import Reservation, Reserve
from ._session import Session
from ._transfer import Transfer
from ._values import Message


class SendCalls(Session):
    def send(
        self,
        to: str | Sequence[str],
        tensors: Mapping[str, Any],
        *,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        block: bool = True,
        stream: Any = None,
    ) -> Transfer:
        """Sends one pass to "worker/channel", or the same bytes to several.

        If block, it returns once the pass is accepted, and the sources may change as
        soon as it returns or raises. Otherwise it returns at once, and they must not
        change until the transfer is staged.

        timeout bounds the time until it is accepted; with 0 it fails rather than wait
        for room. ttl fails the pass if it waits that long in its channel. Tensors on a
        GPU are read after the work queued so far on stream, by default the current one.
        """
        return self.send_batch(
            [Message(to, tensors, metadata, ttl)], timeout=timeout, block=block, stream=stream
        )

    def publish(
        self,
        key: str,
        tensors: Mapping[str, Any],
        *,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        block: bool = True,
        stream: Any = None,
    ) -> Transfer:
        """Publishes a pass as "worker/key", in place of any other, until it is dropped
        or its ttl ends. Otherwise it is like send."""
        return self.send_batch(
            [Message((), tensors, metadata, ttl, key)], timeout=timeout, block=block, stream=stream
        )

    def send_batch(
        self,
        messages: Iterable[Message],
        *,
        timeout: float | None = None,
        block: bool = True,
        stream: Any = None,
    ) -> Transfer:
        """Sends several passes with one reservation and one device sync. See send."""
        timeout = _wire.seconds("the timeout", timeout)
        return self._begin(self._connection(timeout), messages, timeout, block, stream).transfer

    async def asend(
        self,
        to: str | Sequence[str],
        tensors: Mapping[str, Any],
        *,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Transfer:
        """send, for asyncio. Cancelling it gives the send up."""
        return await self.asend_batch([Message(to, tensors, metadata, ttl)], timeout=timeout, stream=stream)

    async def asend_batch(
        self, messages: Iterable[Message], *, timeout: float | None = None, stream: Any = None
    ) -> Transfer:
        """send_batch, for asyncio."""
        timeout = _wire.seconds("the timeout", timeout)
        send = self._begin(await self._connection_async(timeout), messages, timeout, False, stream)
        try:
            await send.transfer.accepted
        except BaseException:
            send.interrupt()
            raise
        return send.transfer

    def reserve(
        self, tensors: Mapping[str, tuple[Sequence[int] | int, Any]], *, timeout: float | None = None
    ) -> Reservation:
        """Waits for space in which to build a pass. tensors maps names to (shape, dtype)."""
        timeout, table = _wire.seconds("the timeout", timeout), _reservation.describe(tensors)
        return Reserve(self._connection(timeout), table, self).run(timeout, _wire.RESERVE, *table)

    def release_device_memory(self, *, timeout: float | None = None) -> None:
        """Makes the worker unmap the GPU memory that no send is using, as it does by itself
        after a few idle seconds. Call it before torch.cuda.empty_cache()."""
        if self._current.imports is not None and self._current.error is None:
            self._current.imports.release_idle(_wire.seconds("the timeout", timeout))
