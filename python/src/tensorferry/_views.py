"""Tensors in the arena, as NumPy arrays that keep their bytes alive."""

from __future__ import annotations

import array
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from . import _dtypes, _pieces, _torch
from ._errors import ClosedError, InvalidError, NotFoundError
from ._holds import Hold
from ._memory import Array
from ._segments import Segment
from ._table import Spec


class Views(Mapping[str, Array]):
    """What a received pass and a reservation have in common."""

    def __init__(
        self, hold: Hold, table: dict[str, Spec], places: bytes, segments: dict[int, Segment]
    ) -> None:
        self._hold, self._table, self._segments = hold, table, segments
        self._places = array.array("q", places)

    # Comparing arrays gives no single answer, so these are compared by identity.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __contains__(self, name: object) -> bool:
        return name in self._table

    def __getitem__(self, name: str) -> Array:
        """Returns a view of the named tensor. Nothing is copied."""
        position, kind, shape, size, dtype = self._table.get(name) or self._spec(name)
        if dtype is None:
            try:
                dtype = _dtypes.to_numpy(kind)
            except InvalidError as error:
                raise _pieces.named(name, error) from None
        return self._view(name, position, size, shape, dtype)

    def raw(self, name: str) -> Array:
        """Returns a view of the named tensor's bytes, whatever its dtype."""
        spec = self._spec(name)
        return self._view(name, spec.position, spec.size, (spec.size,), np.uint8)

    def _spec(self, name: str) -> Spec:
        try:
            return self._table[name]
        except KeyError:
            names = ", ".join(map(repr, list(self._table)[:8])) + (", ..." if len(self._table) > 8 else "")
            raise NotFoundError(f"there is no tensor {name!r}; there are {names or 'none'}") from None

    def _view(self, name: str, position: int, size: int, shape: tuple[int, ...], dtype: Any) -> Array:
        at = 2 * position
        segment = self._segments.get(self._places[at])
        # NumPy makes each slice of this array refer to it, since its own base is no array.
        view: Array
        if segment is not None:
            view = np.ndarray(shape, dtype, segment.memory, self._places[at + 1])
        else:
            view = np.ndarray(shape if not size else 0, dtype, b"")
        if not self._hold.track(view, position) or (segment is None and size):
            del view
            raise self._released(name)
        return view

    def _torch_view(self, name: str) -> Any:
        spec = self._spec(name)
        raw = self.raw(name)
        try:
            return _torch.wrap(raw, spec.dtype, spec.shape)
        except InvalidError as error:
            raise _pieces.named(name, error) from None

    @staticmethod
    def _released(name: str) -> ClosedError:
        return ClosedError(f"tensor {name!r} has been released; take a view before leaving the with block")
