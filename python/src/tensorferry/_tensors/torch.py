"""All that this package knows of torch's tensors. It imports torch only to make them."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from .._cuda.streams import current_stream
from .._errors import Error, InvalidError
from . import dtypes
from .dtypes import Array, DType


def loaded() -> Any:
    """Returns torch if the program has imported it, or else None."""
    return sys.modules.get("torch")


def load() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise Error(f"this call needs torch: {error}") from error


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(loaded(), "Tensor", ()))


def torch_interface() -> tuple[object, ...] | None:
    """Returns what the compiled module needs to read plain tensors itself."""
    if loaded() is None:
        return None
    torch = load()  # which waits, if another thread is importing it
    tensor = torch.Tensor.__new__(torch.Tensor)
    storage = torch.UntypedStorage()
    methods = [(tensor, "is_neg"), (tensor, "is_conj"), (tensor, "untyped_storage")]
    methods += [(storage, "data_ptr"), (storage, "nbytes")]
    pairs = [(getattr(type(example), name), getattr(example, name)) for example, name in methods]
    table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    return torch.Tensor, torch.nn.Parameter, torch.utils.dlpack.to_dlpack, table, *pairs


def check_stream(tensor: Any, stream: int | None, what: str) -> None:
    """Refuses to compute on the current stream what another one is to copy."""
    if tensor.is_cuda and stream not in (None, current_stream(tensor.get_device())):
        raise InvalidError(f"it is {what} on that stream first")


def convert(tensor: Any, stream: int | None) -> tuple[object, bool, int, object]:
    """Is convert.convert for a tensor that is not plain, or whose dtype DLPack may lack."""
    torch = loaded()
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else str(tensor.layout)
        raise InvalidError(f"it is {kind.removeprefix('torch.')}, and only dense tensors can be sent")
    if tensor.device.type not in ("cpu", "cuda"):
        raise InvalidError(f"it is on the device {tensor.device}, neither the CPU nor CUDA")
    dtype = dtypes.from_torch(tensor.dtype)
    no_memory = f"this {type(tensor).__name__} has no memory of its own; send its values as a plain tensor"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # it computes its values
        raise InvalidError(no_memory)
    lazy = tensor.is_conj() or tensor.is_neg()  # its bytes are not yet its values
    if lazy:
        check_stream(tensor, stream, "a lazy conjugate or negative view; resolve it")
    try:
        plain = torch.Tensor.as_subclass(tensor.detach(), torch.Tensor).resolve_conj().resolve_neg()
        storage = plain.untyped_storage()
        if not storage.data_ptr() and plain.numel():
            raise InvalidError(no_memory)
        by_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
        words = by_size[plain.element_size()]
        return torch.utils.dlpack.to_dlpack(plain.view(words)), not lazy, dtype.code, storage
    except RuntimeError as error:
        raise InvalidError(f"{no_memory} ({error})") from error


def mark_written(tensors: list[Any]) -> None:
    """Tells autograd that tensors have changed, as copy_ would."""
    increment_version = loaded().autograd.graph.increment_version
    for tensor in tensors:
        if not tensor.is_inference():
            increment_version(tensor)


def torch_dtype(code: int) -> Any:
    dtype = dtypes.BY_CODE[code]
    found = getattr(load(), dtype.torch or "", None)
    if found is None:
        raise InvalidError(f"this torch has no dtype for {dtype.name}; raw() gives its bytes")
    return found


def wrap(raw: Array, like: Any) -> Any:
    """Returns a tensor over the bytes of raw, which it keeps alive, with the dtype and shape of like."""
    torch = load()
    if not raw.size:
        return torch.empty_like(like, device="cpu")
    return torch.from_numpy(raw).view(like.dtype).reshape(like.shape)


def from_array(array: Array, dtype: DType) -> Any:
    """Is torch.from_numpy for a row-major array of any dtype."""
    like = load().empty(array.shape, dtype=torch_dtype(dtype.code), device="meta")
    return wrap(array.reshape(-1).view("u1"), like)
