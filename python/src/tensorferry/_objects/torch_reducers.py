"""How torch's objects are pickled. NotImplemented leaves one to torch's own way."""

from __future__ import annotations

import functools
from typing import Any

from .._tensors import dtypes
from .._tensors import torch as _torch
from . import places, rebuild
from .numpy_reducers import Add

_load = functools.cache(_torch.load)  # which waits, if another thread is importing torch


@functools.cache
def _pass_dtypes() -> frozenset[Any]:
    """Returns the dtypes with which a tensor of any shape crosses a pass unchanged."""
    torch = _load()
    return frozenset(getattr(torch, d.torch or "", None) for d in dtypes.DTYPES if d.bits >= 8)


def reduce(value: Any, add: Add) -> Any:
    torch = _load()
    kind = type(value)
    if kind is torch.Tensor and not value.__dict__:
        return _reduce_plain(torch, value, add)
    if isinstance(value, torch.Tensor):
        return _reduce_subclass(torch, value)
    if kind is torch.device:
        return rebuild.device, (str(value),)
    if kind is torch.UntypedStorage:
        return _reduce_storage(torch, value, None)
    if kind is torch.TypedStorage:
        return _reduce_storage(torch, value._untyped_storage, value.dtype)
    return NotImplemented


def _reduce_plain(torch: Any, tensor: Any, add: Add) -> Any:
    if tensor.layout is not torch.strided:
        return _reduce_sparse(torch, tensor)
    on_cpu = tensor.is_cpu
    if tensor.is_nested or not (on_cpu or tensor.is_cuda):
        return NotImplemented
    if tensor.dtype in _pass_dtypes() and tensor.is_contiguous() and not tensor.requires_grad:
        return add(places.CPU if on_cpu else places.gpu_place(tensor.get_device()), tensor)
    return NotImplemented if tensor.is_quantized else _reduce_strided(torch, tensor, add)


class _Reduced:
    """It is pickled as the reduction that it was given."""

    def __init__(self, reduction: Any) -> None:
        self._reduction = reduction

    def __reduce__(self) -> Any:
        return self._reduction


def _reduce_strided(torch: Any, tensor: Any, add: Add) -> Any:
    """Sends the elements in the order in which they lie, and those that are broadcast only once."""
    strides = tensor.stride()
    data = tensor.detach()
    for dim, stride in enumerate(strides):
        if stride == 0 and tensor.shape[dim] > 1:
            data = data.narrow(dim, 0, 1)
    order = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
    data = data.permute(order)
    if tensor.dtype not in _pass_dtypes():
        words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
        data = data.resolve_conj().resolve_neg().view(words)
    sent = _Reduced(add(places.CPU if tensor.is_cpu else places.gpu_place(tensor.get_device()), data))
    inverse = [order.index(dim) for dim in range(tensor.dim())]
    return rebuild.torch_tensor, (sent, tensor.dtype, inverse, tuple(tensor.shape), tensor.requires_grad)


def _reduce_sparse(torch: Any, tensor: Any) -> Any:
    reduction = tensor.detach().__reduce_ex__(5)
    if reduction[0] is not torch._utils._rebuild_sparse_tensor:
        return reduction
    return rebuild.sparse, (*reduction[1], tensor.requires_grad)


def _reduce_subclass(torch: Any, tensor: Any) -> Any:
    """Asks the tensor itself, and then puts a plain tensor in place of its whole storage."""
    reduction = tensor.__reduce_ex__(5)
    if reduction[0] is not torch._tensor._rebuild_from_type_v2:
        return reduction
    build, kind, arguments, state = reduction[1]
    if build not in (torch._utils._rebuild_tensor_v2, getattr(torch._utils, "_rebuild_tensor_v3", None)):
        return reduction
    return rebuild.subclass, (build(*arguments), kind, state)


def _reduce_storage(torch: Any, storage: Any, dtype: Any) -> Any:
    if storage.device.type not in ("cpu", "cuda"):
        return NotImplemented
    return rebuild.storage, (torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), dtype)
