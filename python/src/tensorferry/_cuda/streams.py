"""The device and the stream that a call works on."""

from __future__ import annotations

import operator
import sys
from typing import Any

from .._errors import InvalidError


def _torch_cuda() -> Any:
    """Returns torch.cuda if the program uses it, or else None."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None


def current_device() -> int:
    cuda = _torch_cuda()
    return int(cuda.current_device()) if cuda else 0


def current_stream(ordinal: int) -> int:
    """Returns torch's current stream on a GPU; without CUDA torch, the default stream."""
    cuda = _torch_cuda()
    return int(cuda.current_stream(ordinal).cuda_stream) if cuda else 0


def stream_handle(stream: Any) -> int:
    """Reads a CUDA stream: its handle, or an object of torch or another library."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    try:
        return operator.index(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
    except TypeError:
        raise InvalidError(f"{stream!r} is not a CUDA stream") from None
