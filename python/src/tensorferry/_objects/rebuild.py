"""The functions that an object's pickle calls. Their names are part of the format.

A sender chooses their arguments, so none of them calls what it is given, or reads bytes as pointers.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._errors import InvalidError
from .._tensors import torch as _torch
from .._tensors.dtypes import Array

# The unpickler replaces these three with the methods of an Arrival.


def tensor(name: str) -> Any:
    raise InvalidError(f"the object's tensor {name!r} is not in the pass")


def inline(place: str, dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
    raise InvalidError("the object's tensors are not in the pass")


def device(name: str) -> Any:
    return _torch.load().device(name)


def torch_tensor(data: Any, dtype: Any, order: list[int], shape: tuple[int, ...], requires_grad: bool) -> Any:
    """Gives a row-major tensor its dtype, its order of dimensions and its broadcast ones again."""
    restored = _torch.load().Tensor.view(data, dtype).permute(order).expand(shape)
    return restored.detach().requires_grad_(requires_grad)


def subclass(data: Any, kind: type, state: object) -> Any:
    torch = _torch.load()
    if not isinstance(data, torch.Tensor) or not issubclass(kind, torch.Tensor):
        raise InvalidError(f"{kind!r} is not made from a tensor")
    return torch._tensor._rebuild_from_type_v2(lambda: data, kind, (), state)


def sparse(layout: Any, parts: tuple[Any, ...], requires_grad: bool) -> Any:
    """Checks the indices, which torch's own function does not."""
    torch = _torch.load()
    if layout == torch.sparse_coo:
        indices, values, shape, coalesced = parts
        built = torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
    else:
        compressed, plain, values, shape = parts
        built = torch.sparse_compressed_tensor(
            compressed, plain, values, shape, layout=layout, device=values.device, check_invariants=True
        )
    return built.requires_grad_(requires_grad)


def storage(data: Any, dtype: Any) -> Any:
    """Returns the storage of a tensor of bytes, as a typed one if there is a dtype."""
    torch = _torch.load()
    untyped = torch.Tensor.untyped_storage(data)
    return untyped if dtype is None else torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def numpy_dtype(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(description)
    return dtype


def numpy_array(data: Array | bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    return np.frombuffer(data, dtype).reshape(shape)  # frombuffer refuses a dtype that holds objects


def numpy_scalar(data: bytes, dtype: np.dtype[Any]) -> Any:
    return numpy_array(data, dtype, (1,)).copy()[0]


def numpy_text(text: str | bytes) -> Any:
    """Takes no encoding, for which NumPy's own classes would import a codec."""
    return np.str_(text) if isinstance(text, str) else np.bytes_(text)


def transposed(array: Array) -> Array:
    return np.ndarray.transpose(array)
