"""Where the bytes of a tensor lie, whichever library made it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._dtypes import DType
from ._errors import InvalidError

#: In place of a GPU's ordinal.
HOST = -1

Array = NDArray[Any]


class Memory(NamedTuple):
    """A tensor. Its shape and strides are in whole bytes' worth of elements."""

    owner: object  # keeps the bytes alive
    device: int
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in bytes; None if row-major
    writable: bool = True

    @property
    def item(self) -> int:
        return max(self.dtype.bits // 8, 1)

    def byte_strides(self) -> tuple[int, ...]:
        if self.strides is not None:
            return self.strides
        return tuple(self.item * math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))


class Pattern(NamedTuple):
    """Runs of bytes that lie apart. Dimensions go from the fastest to the slowest."""

    run: int
    counts: tuple[int, ...]
    strides: tuple[int, ...]


def collapse(shape: Sequence[int], strides: Sequence[int], item: int) -> Pattern | None:
    """Describes a tensor with the fewest dimensions, or returns None if it is row-major."""
    run = item
    counts: list[int] = []
    steps: list[int] = []
    for count, stride in zip(reversed(shape), reversed(strides), strict=True):
        if count == 1:
            continue
        if not counts and stride == run:
            run *= count
        elif counts and stride == counts[-1] * steps[-1]:
            counts[-1] *= count
        else:
            counts.append(count)
            steps.append(stride)
    return Pattern(run, tuple(counts), tuple(steps)) if counts else None


def byte_size(dtype: DType, shape: Sequence[int]) -> int:
    bits = math.prod(shape) * dtype.bits
    if bits % 8 or min(shape, default=0) < 0 or max(bits, *shape, 0) >> 63:
        raise InvalidError(f"{dtype.name}{list(shape)} is not a whole number of bytes below 2^60")
    return bits // 8


class _Window:
    def __init__(self, interface: dict[str, object], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def window(
    address: int, shape: Sequence[int], strides: Sequence[int] | None, unit: int, owner: object
) -> Array:
    """Returns a writable array of unsigned integers over host memory."""
    interface: dict[str, object] = {
        "version": 3,
        "data": (address, False),
        "typestr": f"<u{unit}",
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
    }
    return np.asarray(_Window(interface, owner))


def _documented_address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


_word_at = ctypes.c_size_t.from_address


def _struct_address(array: Array) -> int:
    """Reads the field that NumPy's C API does, ten times as fast as the documented way."""
    return _word_at(id(array) + object.__basicsize__).value


_probe = np.zeros(3)[1:]
address_of = (
    _struct_address if _struct_address(_probe) == _documented_address(_probe) else _documented_address
)
