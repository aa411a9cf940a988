"""Reading a tensor through the DLPack protocol."""

from __future__ import annotations

import ctypes
from typing import Any

from . import _dtypes
from ._errors import InvalidError
from ._memory import HOST, Memory

_CPU, _CUDA, _PINNED = 1, 2, 3
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(value: Any, stream: int) -> Memory:
    """Describes value. One on a GPU orders its pending work before that of stream."""
    device_type, _ = value.__dlpack_device__()
    if device_type not in (_CPU, _CUDA, _PINNED):
        raise InvalidError(f"it is on a device of DLPack type {int(device_type)}, neither the CPU nor CUDA")
    options = {"stream": stream or 1} if device_type == _CUDA else {}
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 1), **options)
        except TypeError:
            capsule = value.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise InvalidError(f"it refused DLPack: {error}") from error

    # The capsule is left unconsumed, so that dropping it runs the producer's deleter.
    name, flags = _name_of(capsule), 0
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(_pointer_of(capsule, name))
        tensor, flags = versioned.tensor, versioned.flags
    else:
        tensor = _Tensor.from_address(_pointer_of(capsule, b"dltensor"))
    dtype = _dtypes.BY_DLPACK.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InvalidError(
            f"its DLPack dtype (code {tensor.code}, {tensor.bits} bits) is not one of safetensors"
        )
    return Memory(
        owner=(capsule, value),
        device=tensor.device if device_type == _CUDA else HOST,
        address=tensor.data + tensor.offset,
        dtype=dtype,
        shape=tuple(tensor.shape[: tensor.rank]) if tensor.rank else (),
        strides=tuple(s * dtype.bits // 8 for s in tensor.strides[: tensor.rank]) if tensor.strides else None,
        writable=not flags & (_READ_ONLY | _COPIED),
    )
