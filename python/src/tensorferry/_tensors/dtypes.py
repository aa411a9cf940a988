"""Element types: their numbers on the wire, and their names in each library."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidError

Array = NDArray[Any]

_NUMPY_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
#: The table of NumPy's C functions.
ARRAY_API = importlib.import_module(f"{_NUMPY_CORE}._multiarray_umath")._ARRAY_API


class DType(NamedTuple):
    code: int
    name: str  # as in safetensors
    bits: int
    numpy: str | None  # in NumPy or ml_dtypes
    torch: str | None
    dlpack: int  # -1 if it has none


def _same(code: int, name: str, bits: int, library: str, dlpack: int) -> DType:
    return DType(code, name, bits, library, library, dlpack)


DTYPES = (
    _same(1, "BOOL", 8, "bool", 6),
    _same(2, "U8", 8, "uint8", 1),
    _same(3, "I8", 8, "int8", 0),
    _same(4, "U16", 16, "uint16", 1),
    _same(5, "I16", 16, "int16", 0),
    _same(6, "U32", 32, "uint32", 1),
    _same(7, "I32", 32, "int32", 0),
    _same(8, "U64", 64, "uint64", 1),
    _same(9, "I64", 64, "int64", 0),
    _same(10, "F16", 16, "float16", 2),
    _same(11, "BF16", 16, "bfloat16", 4),
    _same(12, "F32", 32, "float32", 2),
    _same(13, "F64", 64, "float64", 2),
    _same(14, "C64", 64, "complex64", 5),
    _same(15, "F8_E4M3", 8, "float8_e4m3fn", 10),
    _same(16, "F8_E5M2", 8, "float8_e5m2", 12),
    _same(17, "F8_E4M3FNUZ", 8, "float8_e4m3fnuz", 11),
    _same(18, "F8_E5M2FNUZ", 8, "float8_e5m2fnuz", 13),
    _same(19, "F8_E8M0", 8, "float8_e8m0fnu", 14),
    # These are packed, whereas ml_dtypes gives each element a byte.
    DType(20, "F6_E2M3", 6, None, None, -1),
    DType(21, "F6_E3M2", 6, None, None, -1),
    DType(22, "F4", 4, None, "float4_e2m1fn_x2", -1),
    _same(23, "C128", 128, "complex128", 5),  # which safetensors lacks
)

BY_CODE = {d.code: d for d in DTYPES}
BY_NAME = {d.name: d for d in DTYPES}
_BY_NUMPY = {d.numpy: d for d in DTYPES}
_BY_TORCH = {f"torch.{d.torch}": d for d in DTYPES}


def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.metadata:
        raise InvalidError(f"its dtype has the metadata {dict(dtype.metadata)}, which would be lost")
    return _from_plain_numpy(dtype)


@functools.cache
def _from_plain_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.hasobject:
        raise InvalidError("it holds Python objects, not numbers")
    if dtype.byteorder == ">":
        raise InvalidError(f"its dtype {dtype.str} is big-endian; convert it with astype")
    if dtype.name not in _BY_NUMPY:
        raise InvalidError(f"its dtype {dtype} is not one of safetensors, nor complex128")
    return _BY_NUMPY[dtype.name]


@functools.cache
def from_torch(dtype: object) -> DType:
    if str(dtype) not in _BY_TORCH:
        raise InvalidError(f"its dtype {dtype} is not one of safetensors, nor complex128")
    return _BY_TORCH[str(dtype)]


def parse_dtype(dtype: Any) -> DType:
    """Reads a dtype of NumPy or torch, or its name there or in safetensors."""
    if isinstance(dtype, str) and (found := BY_NAME.get(dtype) or _BY_NUMPY.get(dtype)):
        return found
    if type(dtype).__module__ == "torch":
        return from_torch(dtype)
    if dtype is not None:  # which NumPy takes for float64
        with contextlib.suppress(TypeError):
            return from_numpy(np.dtype(dtype))
    raise InvalidError(f"{dtype!r} is not a dtype")


def to_numpy(code: int) -> np.dtype[Any]:
    dtype = BY_CODE[code]
    if dtype.numpy is None:
        raise InvalidError(f"NumPy has no packed {dtype.name}; raw() gives its bytes")
    if not dtype.numpy.startswith(("bfloat", "float8")):
        return np.dtype(dtype.numpy)
    try:
        found: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), dtype.numpy))
    except (ImportError, AttributeError):
        raise InvalidError(
            f"NumPy needs a recent ml_dtypes for {dtype.name}; install it, or use to_torch() or raw()"
        ) from None
    return found
