"""Copying tensors out of the arena, into memory of the caller's own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from . import _hostcopy, _pieces, _table
from ._errors import InvalidError
from ._holds import ALL
from ._memory import HOST
from ._pieces import Pieces
from ._values import Blocks
from ._views import Views


class _Reading:
    """The copies out of one worker's arena. The bytes stay while it lives."""

    def __init__(self, first: Views) -> None:
        self.connection, self.segments = first._hold.connection, first._segments
        self.keep: list[object] = []
        self._by_device: dict[int, Pieces] = {}
        self._places: list[int] = []
        self._sizes: list[int] = []
        self._position = 0
        self._last, self._offered = id(None), False

    def add(self, source: Views, name: str, value: Any, stream: int | None) -> None:
        spec = source._spec(name)
        if id(source) != self._last:
            self._last, self._offered = id(source), source._hold.track(self, ALL)
        if not self._offered or spec.position in source._hold.withdrawn:
            raise source._released(name)
        try:
            target = _target(value, spec, stream)
        except InvalidError as error:
            raise _pieces.named(name, error) from None
        if spec.size:
            device = target.memory.device
            pieces = self._by_device.get(device) or self._by_device.setdefault(device, Pieces())
            pieces.add(self._position, target.addresses, target.size, target.pattern)
        self.keep.append(target.memory.owner)
        self._places += source._places[2 * spec.position : 2 * spec.position + 2]
        self._sizes.append(spec.size)
        self._position += spec.size

    def run(self, stream: int | None, wait: bool) -> None:
        places = np.array(self._places, np.int64).reshape(-1, 2)
        runs, used = _pieces.locate(places, self._sizes, self.segments)
        self.keep.append(used)
        for device, pieces in self._by_device.items():
            if device == HOST:
                _hostcopy.run(_hostcopy.plan(runs, pieces, to_arena=False), self)
            else:
                from ._upload import upload

                upload(self.connection, device, runs, used, pieces, stream, wait, self)


def copy_out(copies: Iterable[tuple[Views, str, Any]], stream: int | None, wait: bool) -> None:
    """Copies the named tensors of some passes into their targets, in one batch for each arena and device."""
    readings: dict[int, _Reading] = {}
    for source, name, target in copies:
        key = id(source._segments)
        (readings.get(key) or readings.setdefault(key, _Reading(source))).add(source, name, target, stream)
    for reading in readings.values():
        reading.run(stream, wait)


def _target(value: Any, spec: _table.Spec, stream: int | None) -> _pieces.Tensor:
    target = _pieces.inspect(value, stream)
    if (target.dtype, target.shape) != (spec.dtype, spec.shape):
        raise InvalidError(
            f"it is {spec.dtype.name}{list(spec.shape)}, and its target is {target.dtype.name}{list(target.shape)}"
        )
    if not target.memory.writable:
        raise InvalidError("its target is not a writable tensor")
    repeats = isinstance(value, Blocks) and len(set(target.addresses)) < len(target.addresses)
    if repeats or (spec.size and target.pattern is not None and 0 in target.pattern.strides):
        raise InvalidError("its target has the same memory more than once")
    return target
