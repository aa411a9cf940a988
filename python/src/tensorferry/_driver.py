"""The CUDA driver, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import re
import uuid
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from . import _torch
from ._errors import DeviceError, InvalidError

NOT_READY, NOT_SUPPORTED = 600, 801

_P, _Z, _U, _I = c_void_p, c_size_t, c_uint, c_int
_D = c_uint64  # a device address

# Exact names: the twin of a _v2 without its suffix resolves too, but to an older ABI.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (_U,),
    "cuGetErrorName": (_I, _P),
    "cuDeviceGet": (_P, _I),
    "cuDeviceGetUuid_v2": (_P, _I),
    "cuDeviceGetAttribute": (_P, _I, _I),
    "cuDevicePrimaryCtxRetain": (_P, _I),
    "cuCtxPushCurrent_v2": (_P,),
    "cuCtxPopCurrent_v2": (_P,),
    "cuMemAlloc_v2": (_P, _Z),
    "cuMemAllocAsync": (_P, _Z, _P),
    "cuMemFreeAsync": (_D, _P),
    "cuMemGetAddressRange_v2": (_P, _P, _D),
    "cuPointerGetAttribute": (_P, _I, _D),
    "cuMemHostAlloc": (_P, _Z, _U),
    "cuMemHostGetDevicePointer_v2": (_P, _P, _U),
    "cuMemHostRegister_v2": (_P, _Z, _U),
    "cuMemHostUnregister": (_P,),
    "cuMemcpyHtoDAsync_v2": (_D, _P, _Z, _P),
    "cuMemcpyDtoHAsync_v2": (_P, _D, _Z, _P),
    "cuMemcpyDtoDAsync_v2": (_D, _D, _Z, _P),
    "cuMemcpyBatchAsync": (_P, _P, _P, _Z, _P, _P, _Z, _P, _P),
    "cuMemcpyBatchAsync_v2": (_P, _P, _P, _Z, _P, _P, _Z, _P),
    "cuStreamCreate": (_P, _U),
    "cuStreamSynchronize": (_P,),
    "cuStreamIsCapturing": (_P, _P),
    "cuThreadExchangeStreamCaptureMode": (_P,),
    "cuEventCreate": (_P, _U),
    "cuEventRecord": (_P, _P),
    "cuEventQuery": (_P,),
    "cuEventSynchronize": (_P,),
    "cuIpcGetMemHandle": (_P, _D),
    "cuIpcGetEventHandle": (_P, _P),
    "cuModuleLoadData": (_P, c_char_p),
    "cuModuleGetFunction": (_P, _P, c_char_p),
    "cuLaunchKernel": (_P, _U, _U, _U, _U, _U, _U, _U, _P, _P, _P),
}


class Driver:
    """Calls need the GPU's context to be current; see Gpu."""

    def __init__(self) -> None:
        try:
            library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise DeviceError(f"no NVIDIA driver could be loaded: {error}") from None
        self.raw: dict[str, Callable[..., int]] = {}
        for name, arguments in _SIGNATURES.items():
            if hasattr(library, name):
                function = self.raw[name] = getattr(library, name)
                function.argtypes = arguments
            elif not name.startswith("cuMemcpyBatchAsync"):
                raise DeviceError(f"the NVIDIA driver is too old: it has no {name}")
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        if code := self.raw[name](*arguments):
            raise self.error(name, code)

    def make(self, name: str, *arguments: object) -> int:
        """Calls a function whose first parameter takes its result, of at most 64 bits."""
        result = c_uint64()
        self.call(name, byref(result), *arguments)
        return result.value

    def read(self, name: str, size: int, argument: int) -> bytes:
        """Calls a function that fills a struct."""
        result = ctypes.create_string_buffer(size)
        self.call(name, result, argument)
        return result.raw

    def error(self, name: str, code: int) -> DeviceError:
        text = c_char_p()
        self.raw["cuGetErrorName"](code, byref(text))
        return DeviceError(f"{name}: {(text.value or b'an unknown error').decode()} ({code})")

    def uuid(self, ordinal: int) -> str:
        raw = self.read("cuDeviceGetUuid_v2", 16, self.make("cuDeviceGet", ordinal))
        return f"GPU-{uuid.UUID(bytes=raw)}"


@functools.cache
def load() -> Driver:
    return Driver()


def uuid_of(device: object) -> str:
    """Returns the UUID of a GPU, without making a context on it."""
    text = str(device)
    if re.fullmatch(r"(GPU-|MIG-)?[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", text):
        return text
    found = re.fullmatch(r"(?:cuda:)?([0-9]{1,4})|cuda", text)
    if found is None:
        raise InvalidError(
            f"device {device!r} is not cuda:N or a GPU's UUID; connect to a CPU worker by its name"
        )
    try:
        return load().uuid(_torch.current_device() if found[1] is None else int(found[1]))
    except DeviceError as error:
        raise DeviceError(f"device {text}: {error}") from None
