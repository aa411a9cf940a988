"""The tensors of a graph, which travel one to a delivery, and in shards."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._pass import Pass
from .._protocol import frames
from .._tensors import dtypes
from .._tensors import torch as _torch
from .._tensors.dtypes import Array
from .ownership import read_only

Resident = tuple[int, int, int]  # the task, the output, and the position in its list


class Shards(NamedTuple):
    """One tensor in arenas. Its pieces join along their first axis, which belongs at axis."""

    pieces: list[Pass]
    axis: int


def receive(parcels: Sequence[frames.Frame]) -> list[Shards | Resident | None]:
    """Reads a frame's parcels. One that continues another gives None."""
    received: list[Shards | Resident | None] = []
    pieces: list[Pass] = []
    for delivered, resident, axis, continues, *_ in parcels:
        if delivered is None:
            received.append(resident[:3])
        elif continues:
            pieces.append(delivered)
            received.append(None)
        else:
            pieces = [delivered]
            received.append(Shards(pieces, max(axis - 1, 0)))
    return received


def to_numpy(shards: Shards) -> Array:
    """Returns a read-only view if the tensor came whole, and else a copy."""
    views = [piece[""] for piece in shards.pieces]
    whole = views[0] if len(views) == 1 else np.concatenate(views)
    return np.moveaxis(whole, 0, shards.axis) if shards.axis else whole


def to_input(shards: Shards) -> Array:
    """Is to_numpy for a node, whose inputs are read-only however they came."""
    return to_numpy(shards) if len(shards.pieces) == 1 else read_only(to_numpy(shards))


def as_received(kept: Any, device: Any) -> Any:
    """Gives a kept tensor the type that it would have if it had come from another process.
    Unless it is returned itself, no write to the result can reach it."""
    if device is None and type(kept) is np.ndarray:
        return kept.view()  # of an array that is read-only already
    if _torch.is_tensor(kept):
        if device is None:
            return read_only(_torch_to_numpy(kept))
        return kept if kept.device == device else kept.to(device)
    if not isinstance(kept, (np.ndarray, np.generic, bool, int, float)):
        return kept
    if device is None:
        return read_only(np.asarray(kept))
    array = np.array(kept, order="C")
    with contextlib.suppress(TypeError):
        return _torch.load().from_numpy(array).to(device)
    return _torch.from_array(array, dtypes.from_numpy(array.dtype)).to(device)


def _torch_to_numpy(tensor: Any) -> Any:
    with contextlib.suppress(TypeError):
        return tensor.numpy(force=True)
    torch, dtype = _torch.load(), dtypes.from_torch(tensor.dtype)
    bits = tensor.view(torch.int16 if dtype.bits == 16 else torch.uint8)
    return bits.numpy(force=True).view(dtypes.to_numpy(dtype.code))


class Upload:
    """Makes torch tensors of shards, with one batch of copies and no wait for a GPU."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._copies: list[tuple[Any, Mapping[str, Any]]] = []

    def add(self, shards: Shards) -> Any:
        """Returns a tensor that run will fill."""
        empty = _torch.load().empty
        if len(shards.pieces) == 1:
            whole = shards.pieces[0]._allocate(None, empty, self._device)[""]
            targets = [whole]
        else:
            parts = [piece._allocate(None, empty, "meta")[""] for piece in shards.pieces]
            rows = [len(part) for part in parts]
            whole = empty((sum(rows), *parts[0].shape[1:]), dtype=parts[0].dtype, device=self._device)
            targets = whole.split(rows)
        self._copies += [(piece, {"": target}) for piece, target in zip(shards.pieces, targets, strict=True)]
        return whole.movedim(0, shards.axis) if shards.axis else whole

    def run(self) -> None:
        copies, self._copies = self._copies, []
        _native.copy_out(copies, None, False, False)
