"""Describing the passes of one send."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from . import _dtypes, _memory, _pieces, _table, _torch, _wire
from ._errors import InvalidError, TooLargeError
from ._memory import HOST
from ._pieces import Pieces, Runs
from ._values import Message, Rows


class Batch:
    """The passes as they go into a Send frame, and the memory that their bytes come from."""

    def __init__(self, messages: Sequence[Message], worker: str, stream: int | None) -> None:
        self.stream = stream
        self.passes: list[tuple[object, ...]] = []
        self.routes: list[tuple[int, str]] = []
        self.sizes: list[int] = []  # of each tensor
        self.groups: list[int] = []  # the sizes of what the arena aligns
        self.size = 0
        self.host, self.device = Pieces(), Pieces()
        self.gpu = HOST  # where the device pieces are
        self.first_on_gpu = ""
        self.owners: list[object] = []
        if not 0 < len(messages) <= _wire.MAX_PASSES:
            raise InvalidError(
                f"a batch has {len(messages)} passes; it must have from 1 to {_wire.MAX_PASSES}"
            )
        for i, message in enumerate(messages):
            try:
                self._add_pass(i, message, worker)
            except InvalidError as error:
                if len(messages) == 1:
                    raise
                raise type(error)(f"pass {i}: {error}") from None
        if len(self.sizes) > _wire.MAX_TENSORS or len(self.routes) > _wire.MAX_PASSES:
            raise TooLargeError(
                f"a batch of {len(self.sizes)} tensors and {len(self.routes)} destinations "
                f"is above the limits of {_wire.MAX_TENSORS} and {_wire.MAX_PASSES}"
            )

    def enclose(self, frame: bytes) -> None:
        """Sends the one pass to a graph, with an encoded frame."""
        self.passes[0] += (frame[_wire.HEADER.size :],)
        self.routes.append((0, "a graph"))

    def _add_pass(self, index: int, message: Message, worker: str) -> None:
        if not isinstance(message, Message):
            raise InvalidError(f"a batch is a list of Message, not of {type(message).__name__}")
        tensors = message.tensors
        if type(tensors) is not dict and not isinstance(tensors, Mapping):
            raise InvalidError(f"the tensors must be a mapping from names, not a {type(tensors).__name__}")
        names, values = tuple(tensors), list(tensors.values())
        table = self._add_alike(names, values) or self._add_each(names, values)
        fields, routes = address(message, worker)
        self.passes.append((*fields[:3], *table, fields[3]))
        self.routes += [(index, to) for to in routes]

    def _add_alike(self, names: tuple[str, ...], values: list[Any]) -> tuple[bytes, bytes] | None:
        """Adds row-major tensors of one library and device, a column at a time, if that is what they are."""
        columns = _columns(values)
        if columns is None:
            return None
        device, addresses, dtypes, shapes, owners = columns
        try:
            plan = (_cached_plan if len(names) <= 4096 else _plan)(names, dtypes, shapes)
        except InvalidError:
            return None  # the slow way names the tensor
        if plan is None or 0 in addresses:
            return None
        pieces = self._pieces_on(device, names[0])
        pieces.positions += map(self.size.__add__, plan.positions) if self.size else plan.positions
        pieces.addresses += addresses
        pieces.sizes += plan.sizes
        self.sizes += plan.sizes
        self.groups += plan.sizes
        self.size += plan.size
        self.owners.append(owners)
        return plan.table

    def _add_each(self, names: tuple[str, ...], values: list[Any]) -> tuple[bytes, bytes]:
        encoded, specs = [], []
        for name, value in zip(names, values, strict=True):
            own_name = _table.encode_names([name])
            try:
                tensor = _pieces.inspect(value.tensor if isinstance(value, Rows) else value, self.stream)
                size = tensor.size * len(tensor.addresses)
                if isinstance(value, Rows):
                    own_name, spec = _rows(name, value, tensor)
                    self.sizes += [size // max(tensor.shape[0], 1)] * tensor.shape[0]
                else:
                    spec = _table.encode_spec(tensor.dtype, tensor.shape)
                    self.sizes.append(size)
                if size:
                    pieces = self._pieces_on(tensor.memory.device, name)
                    pieces.add(self.size, tensor.addresses, tensor.size, tensor.pattern)
            except InvalidError as error:
                raise _pieces.named(name, error) from None
            encoded.append(own_name)
            specs.append(spec)
            self.groups.append(size)
            self.size += size
            self.owners.append(tensor.memory.owner)
        return b"".join(encoded), b"".join(specs)

    def _pieces_on(self, device: int, name: str) -> Pieces:
        if device == HOST:
            return self.host
        if self.gpu == HOST:
            self.gpu, self.first_on_gpu = device, name
        if self.gpu != device:
            raise InvalidError(
                f"{name!r} is on cuda:{device}, but {self.first_on_gpu!r} is on cuda:{self.gpu}"
            )
        return self.device

    def lay_out(self) -> tuple[Runs, int]:
        """Lays the batch out from address 0 as the worker will in a lease, and returns the span."""
        if math.gcd(*self.groups) % _wire.ALIGN == 0 or len(self.groups) == 1:
            return Runs([0], [0]), _wire.align(self.size)
        groups = list(filter(None, self.groups))
        offsets = [0, *itertools.accumulate(map(_wire.align, groups))]
        return Runs([0, *itertools.accumulate(groups[:-1])], offsets[:-1]), offsets[-1]


def address(message: Message, worker: str) -> tuple[tuple[object, ...], list[str]]:
    """Checks all of a message but its tensors. Returns (to, key, ttl, metadata) and its destinations."""
    to = [message.to] if isinstance(message.to, str) else message.to
    if not isinstance(to, (list, tuple, set, frozenset)):
        raise InvalidError(f"the destination must be an address or a list of them, not {message.to!r}")
    to = [_wire.text("an address", one) for one in to]
    key = "" if message.key is None else _wire.text("a key", message.key)
    ttl = _wire.seconds("the ttl", message.ttl)
    metadata = None
    if message.metadata is not None:
        if not isinstance(message.metadata, Mapping):
            raise InvalidError(f"the metadata must be a mapping, not a {type(message.metadata).__name__}")
        metadata = {
            _wire.text("a name in the metadata", name): _wire.text(f"the metadata {name!r}", value)
            for name, value in message.metadata.items()
        }
    microseconds = 0 if ttl is None else max(math.ceil(ttl * 1e6), 1)
    return (to, key, microseconds, metadata or None), [*to, f"{worker}/{key}"] if key else to


def _rows(name: str, rows: Rows, tensor: _pieces.Tensor) -> tuple[bytes, bytes]:
    if not tensor.shape:
        raise InvalidError("it has rank 0, and so no rows")
    count, shape = tensor.shape[0], tensor.shape[1:]
    if count > _wire.MAX_TENSORS:
        raise TooLargeError(f"its {count} rows are above the limit of {_wire.MAX_TENSORS} tensors")
    if rows.names is not None and len(rows.names) != count:
        raise InvalidError(f"it has {count} rows and {len(rows.names)} names")
    _memory.byte_size(tensor.dtype, shape)
    names = (
        _table.encode_row_names(name, count)
        if rows.names is None
        else _table.encode_given_names(tuple(rows.names))
    )
    first = _table.encode_spec(tensor.dtype, shape) if count else b""
    return names, first + _table.encode_spec(tensor.dtype, shape, _wire.JOINED) * (count - 1)


_dtype, _shape, _contiguous, _is_cpu, _is_cuda = map(
    attrgetter, ["dtype", "shape", "flags.c_contiguous", "is_cpu", "is_cuda"]
)


def _columns(values: list[Any]) -> tuple[int, list[int], tuple[Any, ...], tuple[Any, ...], object] | None:
    kinds, torch = set(map(type, values)), _torch.loaded()
    if kinds == {np.ndarray} and all(map(_contiguous, values)):
        addresses = list(map(_memory.address_of, values))
        return HOST, addresses, tuple(map(_dtype, values)), tuple(map(_shape, values)), values
    if torch is None or not kinds or not kinds <= {torch.Tensor, torch.nn.Parameter}:
        return None
    tensor = torch.Tensor
    try:
        if not all(map(tensor.is_contiguous, values)) or any(map(tensor.is_neg, values)):
            return None
        addresses, dtypes = list(map(tensor.data_ptr, values)), tuple(map(_dtype, values))
        shapes = tuple(map(_shape, values))
    except RuntimeError:  # it is sparse or nested
        return None
    if torch.complex64 in dtypes:  # it may be a conjugate view
        return None
    if all(map(_is_cpu, values)):
        return HOST, addresses, dtypes, shapes, values
    devices = set(map(tensor.get_device, values))
    if len(devices) == 1 and all(map(_is_cuda, values)):
        return devices.pop(), addresses, dtypes, shapes, values
    return None


class _Plan(NamedTuple):
    table: tuple[bytes, bytes]
    sizes: list[int]
    positions: list[int]
    size: int


def _plan(names: tuple[str, ...], dtypes: tuple[Any, ...], shapes: tuple[Any, ...]) -> _Plan | None:
    convert = _dtypes.from_numpy if isinstance(dtypes[0], np.dtype) else _dtypes.from_torch
    known = list(map(convert, dtypes))
    if _dtypes.F4 in known:
        return None
    sizes = list(map(_memory.byte_size, known, shapes))
    if 0 in sizes:
        return None
    *positions, size = 0, *itertools.accumulate(sizes)
    table = _table.encode_names(names), b"".join(map(_table.encode_spec, known, shapes))
    return _Plan(table, sizes, positions, size)


_cached_plan = functools.lru_cache(maxsize=64)(_plan)  # a model's steps repeat their names and shapes
