"""Naming a GPU."""

from __future__ import annotations

import re

from .. import _native
from .._errors import DeviceError, InvalidError
from . import streams


def same_gpu(a: str, b: str) -> bool:
    return a[-36:].lower() == b[-36:].lower()  # under MIG the prefixes differ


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
        return _native.gpu_uuid(streams.current_device() if found[1] is None else int(found[1]))
    except DeviceError as error:
        raise DeviceError(f"device {text}: {error}") from None
