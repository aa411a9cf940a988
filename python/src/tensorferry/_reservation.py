"""Space in the arena in which to build a pass."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, final

from . import _batch, _dtypes, _memory, _pieces, _table, _wire
from ._calls import Call
from ._connection import Connection
from ._errors import ClosedError, InvalidError
from ._holds import Hold
from ._memory import Array
from ._send import Send, run
from ._transfer import Transfer
from ._values import Message
from ._views import Views

if TYPE_CHECKING:
    import torch  # type: ignore[import-not-found,unused-ignore]


# Cancelling spoils even a reservation that was granted, so the worker gets this long to answer.
_LEAST_TIMEOUT = 0.1


def describe(tensors: Mapping[str, tuple[Sequence[int] | int, Any]]) -> tuple[bytes, bytes]:
    if not isinstance(tensors, Mapping):
        raise InvalidError(f"the tensors must be a mapping from names, not a {type(tensors).__name__}")
    specs = []
    for name, wanted in tensors.items():
        try:
            try:
                shape: Any
                shape, dtype = wanted
                shape = list(map(operator.index, shape if hasattr(shape, "__len__") else [shape]))
            except (TypeError, ValueError):
                raise InvalidError(f"{wanted!r} is not a pair of a shape and a dtype") from None
            _memory.byte_size(known := _dtypes.parse(dtype), shape)
            specs.append(_table.encode_spec(known, shape))
        except InvalidError as error:
            raise _pieces.named(name, error) from None
    return _table.encode_names(tensors), b"".join(specs)


@final
class Reservation(Views):
    """r[name] is a writable view of the arena, not zeroed. Sending it copies nothing.

    From then on the views are what consumers see, so they must not be written.
    They may still be read, and keep their bytes for as long as they live. Leaving
    a with block without sending gives the space back.
    """

    def __init__(
        self, connection: Connection, frame: _wire.Frame, table: tuple[bytes, bytes], client: object
    ) -> None:
        _, self._id, places, delivery, *_ = frame
        tensors = _table.decode(*table)
        hold = Hold(connection, delivery, len(tensors), connection.own, 0)
        hold.last_word = _wire.encode(_wire.ABORT, self._id) + _wire.encode(_wire.RELEASE, delivery)
        super().__init__(hold, tensors, places, connection.own.writable)
        self._encoded = table
        self._handed: list[weakref.ref[Array]] = []
        self._client = [client]  # until it is sent or aborted

    def _view(self, name: str, position: int, size: int, shape: tuple[int, ...], dtype: Any) -> Array:
        view = super()._view(name, position, size, shape, dtype)
        self._handed.append(weakref.ref(view))
        return view

    def torch_view(self, name: str) -> torch.Tensor:
        """Returns a CPU tensor over the reserved space, to pass as out=."""
        view: torch.Tensor = self._torch_view(name)
        return view

    def send(
        self,
        to: str | Sequence[str] = (),
        *,
        key: str | None = None,
        metadata: Mapping[str, str] | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
        block: bool = True,
    ) -> Transfer:
        """Sends the tensors to channels, publishes them under key, or both. See Client.send."""
        connection, timeout = self._hold.connection, _wire.seconds("the timeout", timeout)
        fields, routes = _batch.address(Message(to, {}, metadata, ttl, key), connection.worker)
        passes = [(*fields[:3], *self._encoded, fields[3])]
        frame = _wire.encode(_wire.SEND, self._id, passes, timeout == 0, True, 0, 0, 0, False, True)
        connection.check()
        if block:
            connection.check_may_wait()
        try:
            client = self._client.pop()
        except IndexError:
            raise ClosedError("the reservation has been sent or aborted") from None
        for ref in self._handed:
            if (view := ref()) is not None:
                view.flags.writeable = False
        send = Send(connection, self._id, [(0, route) for route in routes], client)
        send.transfer._size = sum(spec.size for spec in self._table.values())

        def begin() -> None:
            try:
                send.post_written(frame, timeout)
                self._hold.last_word = None
            finally:
                self._let_go()

        return run(send, begin, block)

    def abort(self) -> None:
        """Gives the space back, once its views have gone. After send it does nothing."""
        self._client.clear()
        self._let_go()

    def _let_go(self) -> None:
        self._hold.withdraw(None)
        self._segments = {}

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def __del__(self) -> None:
        if hasattr(self, "_client"):
            self.abort()


class Reserve(Call[Reservation]):
    """A call for a reservation."""

    def __init__(self, connection: Connection, table: tuple[bytes, bytes], client: object) -> None:
        super().__init__(connection, lambda on, frame: Reservation(on, frame, table, client))

    def send(self, timeout: float | None, kind: int, *fields: object) -> Call[Reservation]:
        return super().send(None if timeout is None else max(timeout, _LEAST_TIMEOUT), kind, *fields)

    def answer(self, frame: _wire.Frame) -> None:
        if frame[0] != _wire.RESERVED or self._cause is None:  # else the failure follows
            super().answer(frame)

    def abandon(self) -> None:
        super().abandon()
        self.connection.link.post(_wire.encode(_wire.ABORT, self.id))
