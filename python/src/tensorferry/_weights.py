"""Safetensors files that are known by their SHA-256."""

from __future__ import annotations

import hashlib
import json
import mmap
import os

import numpy as np

from ._errors import InvalidError, TooLargeError
from ._protocol import checks, frames
from ._values import Message, Raw

_LENGTH_SIZE = 8


def request(digest: str) -> tuple[int, str, str]:
    runner = os.environ.get("TENSORFERRY_RUNNER", "").encode(errors="replace").decode()
    return frames.WEIGHTS, checks.text("a hash", digest), runner


def describe(path: str | os.PathLike[str]) -> tuple[Message, str]:
    """Returns the message that publishes a file, and its hash. The worker checks the header in full."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(_LENGTH_SIZE), "little")
        start = _LENGTH_SIZE + length
        if start > os.fstat(file.fileno()).st_size:
            raise InvalidError(f"{os.fspath(path)} is not a safetensors file, or is truncated")
        if length > frames.MAX_WEIGHTS_HEADER:
            raise TooLargeError(
                f"a safetensors header of {length} bytes is above the limit of {frames.MAX_WEIGHTS_HEADER}"
            )
        content = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    try:
        header = content[_LENGTH_SIZE:start].tobytes().decode()
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        tensors, at = {}, 0
        for begin, end, name in sorted((*entry["data_offsets"], name) for name, entry in entries.items()):
            if begin != at or end < begin:
                raise ValueError(f"tensor {name!r} does not begin where the one before it ends")
            data, at = content[start + begin : start + end], end
            tensors[name] = Raw(data, entries[name]["dtype"], entries[name]["shape"])
        if start + at != len(content):
            raise ValueError(f"it has {len(content)} bytes, and its header calls for {start + at}")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InvalidError(f"{os.fspath(path)} is not a safetensors file: {error}") from None
    digest = hashlib.sha256(content.data).hexdigest()
    return Message((), tensors, {"header": header}, key=f"sha256/{digest}"), digest
