"""Space in the arena in which to build a pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, final

from . import _native
from ._tensors import torch as _torch
from ._tensors.dtypes import Array
from ._transfer import Transfer

if TYPE_CHECKING:
    import torch  # type: ignore[import-not-found,unused-ignore]


@final
class Reservation(_native.Space, Mapping[str, Array]):
    """r[name] is a writable view of the arena, not zeroed. Sending it copies nothing.

    From then on the views are what consumers see, so they must not be written.
    They may still be read, and keep their bytes for as long as they live. Leaving
    a with block without sending gives the space back.
    """

    # Comparing arrays gives no single answer, so reservations are compared by identity.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def torch_view(self, name: str) -> torch.Tensor:
        """Returns a CPU tensor over the reserved space, to pass as out=."""
        like = self._allocate([name], _torch.load().empty, "meta")[name]
        view: torch.Tensor = _torch.wrap(self.raw(name), like)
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
        return Transfer(self._send(to, metadata, ttl, key, timeout, block))
