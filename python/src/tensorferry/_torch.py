"""All that this package knows of torch, which it imports only to make tensors."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from . import _dtypes, _memory
from ._dtypes import DType
from ._errors import Error, InvalidError
from ._memory import HOST, Array, Memory


def loaded() -> Any:
    """Returns torch if the program has imported it, or else None."""
    return sys.modules.get("torch")


def load() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise Error(f"this call needs torch: {error}") from error


def read(tensor: Any, stream: int | None) -> Memory:
    torch = loaded()
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else str(tensor.layout)
        raise InvalidError(f"it is {kind.removeprefix('torch.')}, and only dense tensors can be sent")
    if tensor.device.type not in ("cpu", "cuda"):
        raise InvalidError(f"it is on the device {tensor.device}, neither the CPU nor CUDA")
    dtype = _dtypes.from_torch(tensor.dtype)
    lazy = tensor.is_conj() or tensor.is_neg()  # its bytes are not yet its values
    if lazy:
        if tensor.is_cuda and stream not in (None, current_stream(tensor.get_device())):
            raise InvalidError("it is a lazy conjugate or negative view; resolve it on that stream first")
        tensor = tensor.detach().resolve_conj().resolve_neg()
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and tensor.numel():
        raise InvalidError(f"this {type(tensor).__name__} has no memory of its own")
    strides = None if tensor.is_contiguous() else tuple(s * tensor.element_size() for s in tensor.stride())
    device = tensor.get_device() if tensor.is_cuda else HOST
    return Memory(tensor.untyped_storage(), device, address, dtype, tuple(tensor.shape), strides, not lazy)


def current_device() -> int:
    torch = loaded()
    return int(torch.cuda.current_device()) if torch is not None and torch.cuda.is_initialized() else 0


def current_stream(ordinal: int) -> int:
    """Returns torch's current stream on a GPU; without CUDA torch, the default stream."""
    torch = loaded()
    if torch is None or not torch.cuda.is_initialized():
        return 0
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def describe(dtype: DType, shape: tuple[int, ...]) -> tuple[Any, tuple[int, ...]]:
    """Returns torch's dtype and shape. It counts F4 elements in pairs."""
    found = getattr(load(), dtype.torch or "", None)
    if found is None:
        raise InvalidError(f"this torch has no dtype for {dtype.name}; raw() gives its bytes")
    if dtype is not _dtypes.F4:
        return found, shape
    if shape[-1] % 2:
        raise InvalidError(f"torch needs an even last dimension for F4, not {list(shape)}")
    return found, (*shape[:-1], shape[-1] // 2)


def wrap(raw: Array, dtype: DType, shape: tuple[int, ...]) -> Any:
    """Returns a tensor over the bytes of raw, which it keeps alive."""
    torch, (found, shape) = load(), describe(dtype, shape)
    if not raw.size:
        return torch.empty(shape, dtype=found, device="cpu")
    writable = _memory.window(_memory.address_of(raw), raw.shape, None, 1, raw)
    return torch.from_numpy(writable).view(found).reshape(shape)


def stream_handle(stream: Any) -> int | None:
    """Reads a CUDA stream: its handle, or an object of torch or another library."""
    if stream is None or isinstance(stream, int):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
    if not isinstance(handle, int):
        raise InvalidError(f"{stream!r} is not a CUDA stream")
    return handle
