"""The tensors of a graph, which travel one to a delivery, and in shards."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _dtypes, _torch, _wire
from ._connection import Connection
from ._copyout import copy_out
from ._memory import Array
from ._pass import Pass

Resident = tuple[int, int, int]  # the task, the output, and the position in its list


class Shards(NamedTuple):
    """One tensor in arenas. Its pieces join along their first axis, which belongs at axis."""

    pieces: list[Pass]
    axis: int


def receive(connection: Connection, parcels: Sequence[_wire.Frame]) -> list[Shards | Resident | None]:
    """Takes hold of parcels, on the connection's thread. One that continues another gives None."""
    received: list[Shards | Resident | None] = []
    pieces: list[Pass] = []
    for delivery, resident, axis, continues, *_ in parcels:
        if not delivery[0]:
            received.append(resident[:3])
        elif continues:
            pieces.append(Pass(connection, delivery, connection))
            received.append(None)
        else:
            pieces = [Pass(connection, delivery, connection)]
            received.append(Shards(pieces, max(axis - 1, 0)))
    return received


def to_numpy(shards: Shards) -> Array:
    """Returns a read-only view if the tensor came whole, and else a copy."""
    views = [piece[""] for piece in shards.pieces]
    whole = views[0] if len(views) == 1 else np.concatenate(views)
    return np.moveaxis(whole, 0, shards.axis) if shards.axis else whole


def as_received(kept: Any, device: Any) -> Any:
    """Gives a kept tensor the type that it would have if it had come from another process."""
    torch = _torch.loaded()
    if torch is not None and isinstance(kept, torch.Tensor):
        if device is not None:
            return kept.detach().to(device) if kept.requires_grad or kept.device != device else kept
        with contextlib.suppress(TypeError):
            return kept.numpy(force=True)
        dtype = _dtypes.from_torch(kept.dtype)
        bits = kept.detach().view(torch.int16 if dtype.bits == 16 else torch.uint8)
        return bits.numpy(force=True).view(_dtypes.to_numpy(dtype))
    if not isinstance(kept, (np.ndarray, np.generic, bool, int, float)):
        return kept
    if device is None:
        return np.asarray(kept)
    array = np.array(kept, order="C")
    with contextlib.suppress(TypeError):
        return _torch.load().from_numpy(array).to(device)
    raw = array.reshape(-1).view(np.uint8)
    return _torch.wrap(raw, _dtypes.from_numpy(array.dtype), array.shape).to(device)


class Upload:
    """Makes torch tensors of shards, with one batch of copies and no wait for a GPU."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._copies: list[tuple[Pass, str, Any]] = []

    def add(self, shards: Shards) -> Any:
        """Returns a tensor that run will fill."""
        specs = [piece._spec("") for piece in shards.pieces]
        dtype, shape = _torch.describe(specs[0].dtype, specs[0].shape)
        if len(specs) == 1:
            whole = _torch.load().empty(shape, dtype=dtype, device=self._device)
            targets = [whole]
        else:
            rows = [_torch.describe(spec.dtype, spec.shape)[1][0] for spec in specs]
            whole = _torch.load().empty((sum(rows), *shape[1:]), dtype=dtype, device=self._device)
            targets = whole.split(rows)
        self._copies += [(piece, "", target) for piece, target in zip(shards.pieces, targets, strict=True)]
        return whole.movedim(0, shards.axis) if shards.axis else whole

    def run(self) -> None:
        copies, self._copies = self._copies, []
        copy_out(copies, None, wait=False)
