"""Space in the arena in which to build a pass."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, final

from . import _native
from ._errors import InvalidError
from ._tensors import torch as _torch
from ._tensors.dtypes import Array
from ._transfer import Transfer

if TYPE_CHECKING:
    import torch  # type: ignore[import-not-found,unused-ignore]


@final
class Reservation(_native.Space, Mapping[str, Array]):
    """r[name] is a writable view of the arena, not zeroed. Sending it copies nothing.

    From then on its arrays are read-only, and a write to one of its torch views changes that
    view alone. They keep their bytes for as long as they live. Leaving a with block without
    sending gives the space back.
    """

    # Comparing arrays gives no single answer, so reservations are compared by identity.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    _torch_views: tuple[tuple[str, weakref.ref[Any]], ...] = ()

    def torch_view(self, name: str) -> torch.Tensor:
        """Returns a CPU tensor over the reserved space, to pass as out=."""
        like = self._allocate([name], _torch.load().empty, "meta")[name]
        view: torch.Tensor = _torch.wrap(self.raw(name), like)
        self._torch_views += ((name, weakref.ref(view)),)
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
        traceparent: str | None = None,
    ) -> Transfer:
        """Sends the tensors to channels, publishes them under key, or both. See Client.send."""
        # torch has no read-only tensors, so those that are still in use get pages of their own.
        live = [(name, view) for name, held in self._torch_views if (view := held()) is not None]
        moves = [(view, self._private_view(name)) for name, view in live]
        try:
            return Transfer(self._send(to, metadata, ttl, key, timeout, block, traceparent))
        except InvalidError:
            moves.clear()  # nothing was sent, and the caller may go on writing
            raise
        finally:
            for view, private in moves:
                view.data = private

    def _private_view(self, name: str) -> Any:
        like = self._allocate([name], _torch.load().empty, "meta")[name]
        return _torch.wrap(self._private_bytes(name), like)
