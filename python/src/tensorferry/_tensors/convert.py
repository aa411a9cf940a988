"""Turning values into arrays or DLPack tensors, without losing anything on the way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._cuda.streams import current_stream
from .._errors import InvalidError
from . import dtypes, torch
from .dtypes import Array

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED = 1, 2, 3
_SEQUENCES = list, tuple, range
_NUMBERS = bool, int, float, complex, np.generic
_MAX_DEPTH = 64
_USE_OBJECT = "send_object and publish_object take any structure"


def convert(value: Any, stream: int | None) -> tuple[object, bool, int, object]:
    """Returns an ndarray or a DLPack capsule, whether writing that changes value, the code
    of its true dtype or 0, and its torch storage or None."""
    if torch.is_tensor(value):
        return torch.convert(value, stream)
    if isinstance(value, np.ndarray):
        return _plain(value), True, 0, None
    if isinstance(value, _SEQUENCES):
        stacked = _from_list(value, stream)
        if torch.is_tensor(stacked):
            capsule, _, code, storage = torch.convert(stacked, stream)
            return capsule, False, code, storage
        return stacked, False, 0, None
    if hasattr(value, "__dlpack__") and not isinstance(value, (np.generic, Mapping)):
        return _export(value, stream), True, 0, None
    return _from_other(value), False, 0, None


def _plain(array: Array) -> Array:
    if hasattr(array, "mask"):
        raise InvalidError("it is a masked array, whose mask would be lost")
    if getattr(array, "__dict__", None) and not isinstance(array, (np.memmap, np.matrix)):
        raise InvalidError(
            f"this {type(array).__name__} has more than its numbers, which would be lost; send numpy.asarray of it"
        )
    return np.asarray(array)


def _export(value: Any, stream: int | None) -> object:
    """Returns a capsule. A tensor on a GPU orders its pending work before that of stream."""
    device_type, ordinal = value.__dlpack_device__()
    if device_type not in (_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED):
        raise InvalidError(f"it is on a device of DLPack type {int(device_type)}, neither the CPU nor CUDA")
    options = {}
    if device_type == _DLPACK_CUDA:
        options["stream"] = (current_stream(ordinal) if stream is None else stream) or 1
    try:
        try:
            return value.__dlpack__(max_version=(1, 1), **options)
        except TypeError:
            return value.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise InvalidError(f"it refused DLPack: {error}") from error


def _irregular(value: object, why: object) -> InvalidError:
    return InvalidError(f"this {type(value).__name__} is not a regular array of numbers: {why}")


def _from_other(value: Any) -> Array:
    if isinstance(value, _NUMBERS) and not isinstance(value, bytes):
        return _from_numbers(value, [value])
    try:
        return np.asarray(memoryview(value))
    except (TypeError, ValueError, BufferError):
        # Its labels, units or palette would not arrive, so the caller must choose to drop them.
        is_array = hasattr(value, "__array__") and not isinstance(value, Mapping)
        advice = "send numpy.asarray of it" if is_array else f"it has no bytes; {_USE_OBJECT}"
        raise _irregular(value, advice) from None


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if depth == _MAX_DEPTH:
        raise InvalidError(f"its rank is above the limit of {_MAX_DEPTH}")
    for item in value:
        if isinstance(item, _SEQUENCES):
            yield from _leaves(item, depth + 1)
        else:
            yield item


def _from_list(value: Any, stream: int | None) -> Any:
    leaves = list(_leaves(value))
    if all(issubclass(kind, _NUMBERS) for kind in set(map(type, leaves))):
        return _from_numbers(value, leaves)
    kinds = {_kind(leaf) for leaf in leaves}
    if len(kinds) > 1:
        raise InvalidError(
            f"it is a list of unlike things ({', '.join(sorted(kinds))}), which cannot be stacked; {_USE_OBJECT}"
        )
    if torch.is_tensor(leaves[0]):
        torch.check_stream(leaves[0], stream, "a list of tensors; stack them")
    elif not isinstance(leaves[0], np.ndarray):
        raise _irregular(value, f"it has a {type(leaves[0]).__name__}; {_USE_OBJECT}")
    try:
        return _stack(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise _irregular(value, f"{error}; {_USE_OBJECT}") from None


def _kind(leaf: Any) -> str:
    if torch.is_tensor(leaf):
        return f"{leaf.dtype} on {leaf.device}"
    return f"{leaf.dtype} array" if isinstance(leaf, np.ndarray) else type(leaf).__name__


def _stack(value: Any) -> Any:
    if not isinstance(value, _SEQUENCES):
        return value.detach() if torch.is_tensor(value) else _plain(value)
    items = [_stack(item) for item in value]
    return torch.load().stack(items) if items and torch.is_tensor(items[0]) else np.stack(items)


def _from_numbers(value: Any, leaves: list[Any]) -> Array:
    try:
        array = np.asarray(value)
        dtypes.from_numpy(array.dtype)
    except (ValueError, TypeError) as error:
        raise _irregular(value, error) from None
    if array.dtype.kind not in "fc":
        return array
    # NumPy rounds integers if they come with floats, or if no one integer type has them all.
    integers = [(i, int(leaf)) for i, leaf in enumerate(leaves) if isinstance(leaf, (int, np.integer))]
    if integers and len(integers) == len(leaves):
        numbers = [number for _, number in integers]
        for dtype in np.int64, np.uint64:
            if np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max:
                return np.array(numbers, dtype).reshape(array.shape)
        raise InvalidError(f"no integer type has both {min(numbers)} and {max(numbers)}")
    for i, number in integers:
        if array.flat[i].item() != number:
            raise InvalidError(f"{array.dtype} cannot hold {number} exactly")
    return array
