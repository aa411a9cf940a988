"""Making the tensors that stay in a runner as safe as those that leave it.

A tensor that leaves is copied, so nothing that its maker or one reader does can reach
another. One that stays is copied only where that could happen: when it is kept, if its
maker can still write to its memory, and when it is read, if something else needs it too.

To learn the first, the runner swaps each output for an alias, lets go of the originals, and
counts the references to the memory. If its aliases have them all, the output is fresh.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import _native
from .._tensors import torch as _torch
from .._tensors.dtypes import Array

_IMMUTABLE = np.generic, bool, int, float, complex
_DLPACK_CUDA = 2


def outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    """Has torch make tensors that count their changes, and that any node may change."""
    torch = _torch.loaded()
    if torch is None or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    mode: contextlib.AbstractContextManager[object] = torch.inference_mode(False)
    return mode


def read_only(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def _is_dense_torch(tensor: Any) -> bool:
    torch = _torch.loaded()
    if torch is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def alias(tensor: Any) -> Any:
    """Returns another object over the same memory, which keeps nothing else alive."""
    if type(tensor) is np.ndarray:
        return read_only(tensor)
    if isinstance(tensor, np.ndarray):
        _native.check_tensor(tensor)  # a mask, say, would be lost
        return read_only(np.asarray(tensor))
    if not _is_dense_torch(tensor):
        return tensor
    if tensor.is_inference():
        tensor = tensor.resolve_conj().resolve_neg()
        place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        tensor = _torch.loaded().empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)
    return tensor.data  # unlike detach, it has its own count of changes, and no base


def duplicate(tensor: Any) -> Any:
    """Returns a copy. On a GPU, it is made on the current stream."""
    if isinstance(tensor, np.ndarray):
        return read_only(tensor.copy("K"))
    if _torch.is_tensor(tensor):
        with outside_inference_mode():
            return tensor.detach().clone()
    return copy.deepcopy(tensor)


def is_changed(tensor: Any) -> bool:
    """Says whether torch has written to an input."""
    return _is_dense_torch(tensor) and bool(tensor._version)


def is_on_gpu(tensor: Any) -> bool:
    if _torch.is_tensor(tensor):
        return bool(tensor.is_cuda)
    return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] == _DLPACK_CUDA


def exposed(aliases: Sequence[Any]) -> list[int]:
    """Returns the positions of the aliases whose memory could be written through anything else."""
    arrays: dict[int, list[int]] = defaultdict(list)
    tensors: dict[int, list[int]] = defaultdict(list)
    found = []
    for position, one in enumerate(aliases):
        if type(one) is np.ndarray:
            arrays[id(one.base)].append(position)
        elif _is_dense_torch(one):
            tensors[one.untyped_storage()._cdata].append(position)
        elif not isinstance(one, _IMMUTABLE):
            found.append(position)  # nothing tells who else has its memory
    for group in arrays.values():
        if not _is_array_safe(aliases[group[0]], len(group)):
            found += group
    for group in tensors.values():
        fresh = _is_storage_fresh(aliases[group[0]], len(group))
        found += _overlapping(aliases, group) if fresh else group
    return found


def _is_array_safe(view: Any, views: int) -> bool:
    if view.base.flags.owndata:
        return sys.getrefcount(view.base) == views + 1  # the argument is a reference too
    in_arena = type(view.base.base).__module__ == _native.__name__
    return in_arena and not view.base.flags.writeable


def _references(tensor: Any) -> tuple[int, int]:
    """Counts the users of a tensor's storage in torch, and those of its Python object."""
    storage = tensor.untyped_storage()
    return _torch.loaded()._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _references_of_a_lone_tensor() -> tuple[int, int] | None:
    torch = _torch.loaded()
    return _references(torch.empty(1, device="cpu")) if hasattr(torch._C, "_storage_Use_Count") else None


def _is_storage_fresh(tensor: Any, tensors: int) -> bool:
    lone = _references_of_a_lone_tensor()
    # Memory that torch cannot resize is on loan: from NumPy, DLPack or a compiled model's CUDA graph.
    if lone is None or not tensor.untyped_storage().resizable():
        return False
    return _references(tensor) == (lone[0] + tensors - 1, lone[1])


def _overlapping(tensors: Sequence[Any], group: list[int]) -> Iterator[int]:
    """Yields enough tensors of one storage that no two elements of the rest share an address."""
    end = 0
    for start, position in sorted((tensors[position].data_ptr(), position) for position in group):
        extent = _extent(tensors[position])
        if extent is None or start < end:
            yield position
        else:
            end = start + extent


def _extent(tensor: Any) -> int | None:
    """Returns the bytes that a tensor spans, or None if its own elements may overlap."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    elements = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < elements:
            return None
        elements += stride * (size - 1)
    return int(elements * tensor.element_size())
