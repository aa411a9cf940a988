"""Turning an object into the tensors of one pass."""

from __future__ import annotations

import collections
import copyreg
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._cuda.devices import same_gpu
from .._tensors import dtypes
from .._tensors import torch as _torch
from . import numpy_reducers, places, rebuild, torch_reducers

Reducers = Mapping[type, Callable[[Any], Any]]

#: Tensors past this many go inside the pickle, so that the pass stays within a worker's limits.
MAX_TENSORS = 100_000

_BYTE = np.dtype(np.uint8)
_REGISTERED: Reducers = copyreg.dispatch_table  # type: ignore[attr-defined,unused-ignore]


class _Pickler(pickle.Pickler):
    # Plain values never reach reducer_override, and a tensor that occurs again is in pickle's memo.
    __slots__ = "has_gpu", "reducers", "tensors"
    has_gpu: bool
    reducers: Reducers | None
    tensors: dict[str, Any]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if self.reducers and kind in self.reducers:
            return self.reducers[kind](value)
        if kind in _REGISTERED:
            return _without_helper(_REGISTERED[kind](value))
        if kind is np.ndarray:
            return numpy_reducers.reduce_array(value, self.add)
        if issubclass(kind, np.generic):
            return numpy_reducers.reduce_scalar(value)
        if issubclass(kind, np.dtype):
            return numpy_reducers.reduce_dtype(value)
        return torch_reducers.reduce(value, self.add) if _torch.loaded() else NotImplemented

    def add(self, place: str, tensor: Any) -> Any:
        count = len(self.tensors)
        if count >= MAX_TENSORS:
            return _inline(place, tensor)
        if place is not places.CPU and place is not places.NUMPY:
            self.has_gpu = True
        name = f"{place}/{count}"
        self.tensors[name] = tensor
        return rebuild.tensor, (name,)


def _without_helper(reduction: Any) -> Any:
    """Says in pickle's own terms what TensorDict's private function does, so that allow= needs only the class."""
    function = reduction[0]
    if getattr(function, "__module__", "") == "tensordict._reductions" and function.__name__ == "_make_td":
        kind, state = reduction[1]
        return copyreg.__newobj__, (kind,), state  # type: ignore[attr-defined]
    return reduction


def _inline(place: str, tensor: Any) -> Any:
    dtype = dtypes.parse_dtype(tensor.dtype)
    shape = tuple(tensor.shape)
    if place != places.NUMPY:
        flat = _torch.load().empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(shape).copy_(tensor)
        tensor = flat.view(_torch.load().uint8).numpy()
    return rebuild.inline, (place, dtype.name, shape, tensor.tobytes())


def pack(obj: object, reducers: Reducers | None = None, gpu: str = "") -> dict[str, Any]:
    """Returns the tensors for one send. Most are the object's own, and not copies.

    reducers is a dispatch table, which comes before copyreg's. gpu is the UUID of the
    GPU whose worker will stage the pass, if that is known.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, 5)
    pickler.has_gpu = False
    pickler.reducers = reducers
    tensors = pickler.tensors = {}
    pickler.dump(obj)
    if pickler.has_gpu:
        _keep_one_gpu(tensors, gpu)
    tensors[places.PICKLE] = np.frombuffer(file.getvalue(), _BYTE)
    return tensors


def _keep_one_gpu(tensors: dict[str, Any], preferred: str) -> None:
    """A send reads from one GPU, so the tensors of any other are copied to the host first."""
    gpus = {name: places.source_gpu(places.place_of(name)) for name in tensors}
    sizes: collections.Counter[str] = collections.Counter()
    for name, gpu in gpus.items():
        if gpu:
            sizes[gpu] += tensors[name].nbytes
    kept = max(sizes, key=lambda gpu: (same_gpu(gpu, preferred), sizes[gpu]))
    for name, gpu in gpus.items():
        if gpu and gpu != kept:
            tensors[name] = tensors[name].cpu()


def gpu_of(tensors: Mapping[str, Any]) -> str | None:
    """Returns the UUID of the one GPU that a send of what pack returned reads from, or None."""
    for name, tensor in tensors.items():
        if name.startswith("cuda") and tensor.is_cuda:
            return places.source_gpu(places.place_of(name))
    return None
