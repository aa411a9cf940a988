"""The names in an object's pass, which say where each tensor came from.

The pickle is the U8 tensor "pickle". Every other name is a place, a slash and a number.
A place is "numpy", "cpu", or a GPU's device and UUID, as in "cuda:1=GPU-8f3c...".
"""

from __future__ import annotations

import functools
import itertools

from .. import _native
from .._cuda.devices import same_gpu
from .._errors import DeviceError

PICKLE = "pickle"
NUMPY = "numpy"
CPU = "cpu"


def place_of(name: str) -> str:
    return name.partition("/")[0]


@functools.cache
def gpu_place(ordinal: int) -> str:
    return f"cuda:{ordinal}={_native.gpu_uuid(ordinal)}"


def source_device(place: str) -> str:
    """Returns the device as its sender numbered it."""
    return place.partition("=")[0]


def source_gpu(place: str) -> str:
    """Returns the GPU's UUID, or "" for a place in host memory."""
    return place.partition("=")[2]


@functools.lru_cache(maxsize=64)
def local_device(place: str) -> str:
    """Returns the device as this process numbers it."""
    if place == CPU:
        return CPU
    uuid = source_gpu(place)
    ordinals = itertools.count()
    try:
        return next(f"cuda:{ordinal}" for ordinal in ordinals if same_gpu(_native.gpu_uuid(ordinal), uuid))
    except DeviceError as error:
        raise DeviceError(
            f"the object has tensors from its sender's {source_device(place)} ({uuid}), and this process "
            "does not see that GPU; say with device= where they should go"
        ) from error
