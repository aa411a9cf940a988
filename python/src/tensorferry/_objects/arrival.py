"""Copying an object's tensors out of its pass."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _native
from .._errors import InvalidError
from .._tensors import dtypes
from .._tensors import torch as _torch
from . import places, rebuild


class Arrival:
    """The receiver's own copies of a pass's tensors. They are made in one batch, before the
    pickle is read, since a class may look at its tensors while it is being built."""

    def __init__(self, received: _native.Delivery, device: Any) -> None:
        self._device = device
        self._moved: dict[str, Any] = {}  # where the tensors of each of the sender's devices are now
        self._tensors: dict[str, Any] = {}
        by_place = collections.defaultdict(list)
        for name in received:
            by_place[places.place_of(name)].append(name)
        del by_place[places.PICKLE]
        for place, names in by_place.items():
            if place == places.NUMPY:
                self._tensors |= {name: np.empty_like(received[name]) for name in names}
            else:
                self._tensors |= received._allocate(names, _torch.load().empty, self._target(place))
        _native.copy_out([(received, self._tensors)], None, True, False)

    def _target(self, place: str) -> Any:
        if place != places.CPU and not places.source_gpu(place):
            raise InvalidError(f"the pass has a tensor {place!r}, which send_object did not put there")
        target = _torch.load().device(places.local_device(place) if self._device is None else self._device)
        if target.type == "cuda" and target.index is None:
            target = _torch.load().empty(0, device=target).device
        self._moved[places.source_device(place)] = target
        return target

    def replacement(self, module: str, name: str) -> Callable[..., Any] | None:
        """Returns the method that stands in for a function of rebuild, if there is one."""
        if module != rebuild.__name__:
            return None
        methods: dict[str, Callable[..., Any]] = {
            "tensor": self._tensors.__getitem__,
            "inline": self._inline,
            "device": self._moved_device,
        }
        return methods.get(name)

    def _inline(self, place: str, dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
        code = dtypes.BY_NAME[dtype].code
        if place == places.NUMPY:
            return rebuild.numpy_array(data, dtypes.to_numpy(code), shape).copy()
        like = _torch.load().empty(shape, dtype=_torch.torch_dtype(code), device="meta")
        return _torch.wrap(np.frombuffer(data, np.uint8).copy(), like).to(self._target(place), copy=True)

    def _moved_device(self, name: str) -> Any:
        """A TensorDict or a cache records the device of its tensors, which must follow them."""
        return self._moved.get(name) or rebuild.device(name)
