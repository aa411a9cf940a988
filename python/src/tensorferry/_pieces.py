"""Tensors as pieces of memory, in the order of their bytes in a pass."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _dlpack, _dtypes, _memory, _torch
from ._dtypes import DType
from ._errors import InvalidError
from ._memory import HOST, Memory, Pattern
from ._segments import Segment
from ._values import Blocks, Raw


class Pieces:
    """Ranges of one device's memory. A piece's position counts the bytes of all
    tensors before it, without padding."""

    __slots__ = "addresses", "patterns", "positions", "sizes"

    def __init__(self) -> None:
        self.positions: list[int] = []
        self.addresses: list[int] = []
        self.sizes: list[int] = []
        self.patterns: dict[int, Pattern] = {}  # of those that are not contiguous, by index

    def add(self, position: int, addresses: Sequence[int], size: int, pattern: Pattern | None) -> None:
        """Adds pieces of one size and pattern that follow each other in the pass."""
        if pattern is not None:
            self.patterns.update(
                dict.fromkeys(range(len(self.sizes), len(self.sizes) + len(addresses)), pattern)
            )
        self.positions += range(position, position + size * len(addresses), size)
        self.addresses += addresses
        self.sizes += [size] * len(addresses)

    def rows(self) -> Iterator[tuple[int, int, int, Pattern | None]]:
        patterns = map(self.patterns.get, range(len(self.sizes)))
        return zip(self.positions, self.addresses, self.sizes, patterns, strict=True)


class Runs(NamedTuple):
    """Where a pass lies in the arena: from starts[i] on, at addresses[i] on."""

    starts: list[int]
    addresses: list[int]

    def cut(self, position: int, size: int) -> Iterator[tuple[int, int, int]]:
        """Yields (offset in the range, address, size) for each part of a range."""
        i, done = bisect.bisect_right(self.starts, position) - 1, 0
        while done < size:
            end = min(self.starts[i + 1] - position, size) if i + 1 < len(self.starts) else size
            yield done, self.addresses[i] + position + done - self.starts[i], end - done
            i, done = i + 1, end

    def pair(self, pieces: Pieces) -> tuple[list[int], list[int], list[int]]:
        """Returns the arena addresses, own addresses and sizes of the contiguous pieces."""
        if len(self.starts) == 1 and not pieces.patterns:
            return list(map(self.addresses[0].__add__, pieces.positions)), pieces.addresses, pieces.sizes
        arena, own, sizes = [], [], []
        for position, address, size, pattern in pieces.rows():
            if pattern is not None:
                continue
            for offset, at, length in self.cut(position, size):
                arena.append(at)
                own.append(address + offset)
                sizes.append(length)
        return arena, own, sizes


def locate(
    places: _memory.Array, sizes: Sequence[int], segments: dict[int, Segment]
) -> tuple[Runs, list[Segment]]:
    """Finds the runs of tensors with these places (segment, offset), and checks their bounds."""
    lengths = np.array(sizes, np.int64)
    places, lengths = places[lengths > 0], lengths[lengths > 0]
    ids, offsets = places[:, 0], places[:, 1]
    first = np.ones(len(lengths), bool)
    first[1:] = (ids[1:] != ids[:-1]) | (offsets[1:] != offsets[:-1] + lengths[:-1])
    starts = (np.cumsum(lengths) - lengths)[first].tolist()
    addresses, used = [], {}
    ends = [*starts[1:], int(lengths.sum())]
    for ident, offset, start, end in zip(
        ids[first].tolist(), offsets[first].tolist(), starts, ends, strict=False
    ):
        segment = used[ident] = segments[ident]
        if not 0 <= offset <= segment.size - (end - start):
            raise InvalidError(f"the worker placed a tensor outside segment {ident}")
        addresses.append(segment.address + offset)
    return Runs(starts, addresses), list(used.values())


class Tensor(NamedTuple):
    """A value that has been looked at: what it is on the wire, and its pieces."""

    memory: Memory
    dtype: DType
    shape: tuple[int, ...]
    addresses: Sequence[int]
    size: int  # of each piece
    pattern: Pattern | None


def inspect(value: Any, stream: int | None) -> Tensor:
    if isinstance(value, Blocks):
        return _blocks(value, _read(value.cache, stream))
    memory = _read(value.data if isinstance(value, Raw) else value, stream)
    size = math.prod(memory.shape) * memory.item
    dtype, shape = memory.dtype, _elements(memory.dtype, memory.shape)
    if isinstance(value, Raw):
        try:
            dtype, shape = _dtypes.parse(value.dtype), tuple(map(operator.index, value.shape))
        except TypeError:
            raise InvalidError(f"{value.shape!r} is not a shape") from None
        if (needed := _memory.byte_size(dtype, shape)) != size:
            raise InvalidError(f"{dtype.name}{list(shape)} takes {needed} bytes, and its data has {size}")
    pattern = memory.strides and _memory.collapse(memory.shape, memory.strides, memory.item)
    return Tensor(memory, dtype, shape, [memory.address] if size else [], size, pattern or None)


def _elements(dtype: DType, shape: tuple[int, ...]) -> tuple[int, ...]:
    if dtype is not _dtypes.F4:
        return shape
    return (*shape[:-1], 2 * shape[-1]) if shape else (2,)


def _read(value: Any, stream: int | None) -> Memory:
    torch, writable = _torch.loaded(), isinstance(value, np.ndarray)
    if torch is not None and isinstance(value, torch.Tensor):
        return _torch.read(value, stream)
    if not writable and hasattr(value, "__dlpack__"):
        if stream is None:
            stream = _torch.current_stream(value.__dlpack_device__()[1])
        return _dlpack.read(value, stream)
    if type(value).__name__ == "MaskedArray":
        raise InvalidError("it is a masked array, whose mask would be lost")
    try:
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
        dtype = _dtypes.from_numpy(array.dtype)
    except (ValueError, TypeError, RuntimeError) as error:
        if writable:
            raise
        raise InvalidError(
            f"this {type(value).__name__} is not a regular array of numbers: {error}"
        ) from None
    strides = None if array.flags.c_contiguous else array.strides
    writable = writable and array.flags.writeable
    return Memory(array, HOST, _memory.address_of(array), dtype, array.shape, strides, writable)


def _blocks(blocks: Blocks, cache: Memory) -> Tensor:
    rank = len(cache.shape)
    if blocks.dim not in range(-rank, rank):
        raise InvalidError(f"a cache of shape {list(cache.shape)} has no dimension {blocks.dim}")
    dim, strides = blocks.dim % rank, cache.byte_strides()
    try:
        ids = np.asarray(blocks.ids.tolist() if hasattr(blocks.ids, "tolist") else blocks.ids)
    except ValueError:  # it is ragged
        ids = None
    if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidError("its block ids must be a list of integers")
    if (wrong := ids[(ids < 0) | (ids >= cache.shape[dim])]).size:
        raise InvalidError(f"block {wrong[0]} is not among the {cache.shape[dim]} of its cache")
    starts = np.array(cache.address, np.int64)
    for count, stride in zip(cache.shape[:dim], strides, strict=False):
        starts = np.add.outer(starts, np.arange(count, dtype=np.int64) * stride)
    starts = np.add.outer(starts, ids.astype(np.int64) * strides[dim])
    inner = cache.shape[dim + 1 :]
    size = math.prod(inner) * cache.item
    shape = _elements(cache.dtype, (*cache.shape[:dim], len(ids), *inner))
    pattern = _memory.collapse(inner, strides[dim + 1 :], cache.item)
    return Tensor(cache, cache.dtype, shape, starts.ravel().tolist() if size else [], size, pattern)


def named(name: object, error: InvalidError) -> InvalidError:
    return type(error)(f"tensor {name!r}: {error}")
