"""The names, types and shapes of a pass, as they travel."""

from __future__ import annotations

import array
import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _dtypes, _memory, _wire
from ._dtypes import DType
from ._errors import Error, InvalidError


def encode_names(names: Iterable[object]) -> bytes:
    encoded = []
    for name in names:
        try:
            encoded.append(_wire.text("a tensor's name", name).encode())
        except UnicodeEncodeError:
            raise InvalidError(f"tensor {name!r}: its name is not valid Unicode text") from None
    return _wire.NAME_END.join([*encoded, b""])


@functools.lru_cache(maxsize=256)
def encode_row_names(name: str, count: int) -> bytes:
    prefix = encode_names([name])[:-1].replace(b"%", b"%%")
    return (prefix + b".%d" + _wire.NAME_END) * count % tuple(range(count))


#: encode_names for a tuple that is likely to come again.
encode_given_names = functools.lru_cache(maxsize=16)(encode_names)


def encode_spec(dtype: DType, shape: Sequence[int], flags: int = 0) -> bytes:
    if len(shape) > _wire.MAX_RANK:
        raise InvalidError(f"rank {len(shape)} is above the limit of {_wire.MAX_RANK}")
    return struct.pack(f"<{len(shape) + 1}q", dtype.code | len(shape) << 8 | flags, *shape)


class Spec(NamedTuple):
    position: int
    dtype: DType
    shape: tuple[int, ...]
    size: int
    numpy: np.dtype[Any] | None  # unless that takes ml_dtypes, or there is none


def decode(names: bytes, specs: bytes) -> dict[str, Spec]:
    """Returns the tensors of a table, in order. The result is shared: do not change it."""
    return _decode_cached(names, specs) if len(specs) < 1 << 20 else _decode(names, specs)


def _decode(names: bytes, specs: bytes) -> dict[str, Spec]:
    words, at = array.array("q", specs).tolist(), 0
    table = {}
    for position, name in enumerate(names.split(_wire.NAME_END)[:-1]):
        code, rank = words[at] & 0xFF, words[at] >> 8 & 0xFF
        if code not in _dtypes.BY_CODE:
            raise Error(f"tensor {name.decode()!r} has dtype {code}, which this client does not know")
        dtype, shape = _dtypes.BY_CODE[code], tuple(words[at + 1 : at + 1 + rank])
        table[name.decode()] = Spec(
            position, dtype, shape, _memory.byte_size(dtype, shape), _dtypes.BUILT_IN.get(code)
        )
        at += 1 + rank
    return table


_decode_cached = functools.lru_cache(maxsize=32)(_decode)  # a model's steps repeat their table
