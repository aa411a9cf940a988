"""Files on their way into the arena as weights.

They are read and never mapped, since touching the mapping of a file that was cut short kills the process.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from ._errors import InvalidError, TooLargeError
from ._protocol import frames
from ._reservation import Reservation

#: What starts the name of a tensor that holds a checkpoint's small file.
FILE_PREFIX = "file:"

_LENGTH_SIZE = 8


class Entry(NamedTuple):
    shape: list[int]
    dtype: str
    size: int


class Source:
    """A file, and the tensors that its bytes from start on are."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.start = 0
        self.entries: dict[str, Entry] = {}
        self._first = path.stat()

    @contextlib.contextmanager
    def _open(self) -> Iterator[BufferedReader]:
        """Opens the file, and afterwards makes sure that it was still the one first seen."""
        with open(self.path, "rb") as file:
            yield file
            first, now = self._first, os.fstat(file.fileno())
        if now.st_size < first.st_size:
            raise InvalidError(
                f"{self.path} was cut short while it was being read, "
                f"from {first.st_size} bytes to {now.st_size}"
            )
        if (now.st_size, now.st_mtime_ns, now.st_ino) != (first.st_size, first.st_mtime_ns, first.st_ino):
            raise InvalidError(f"{self.path} changed while it was being read")

    def describe_small(self, name: str) -> str:
        """Takes the whole file as one tensor of bytes, and returns its size in decimal."""
        size = self._first.st_size
        self.entries = {FILE_PREFIX + name: Entry([size], "U8", size)}
        return str(size)

    def describe_shard(self, prefix: str) -> str:
        """Takes the file as safetensors, and returns its header, which the worker checks in full."""
        with self._open() as file:
            length = int.from_bytes(file.read(_LENGTH_SIZE), "little")
            encoded = file.read(min(length, frames.MAX_WEIGHTS_HEADER))
        self.start = _LENGTH_SIZE + length
        if self.start > self._first.st_size:
            raise InvalidError(f"{self.path} is not a safetensors file, or is truncated")
        check_header_size(length)
        try:
            header = encoded.decode()
            self._add_entries(header, prefix)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise InvalidError(f"{self.path} is not a safetensors file: {error}") from None
        return header

    def _add_entries(self, header: str, prefix: str) -> None:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        at = 0
        for begin, end, name in sorted((*entry["data_offsets"], name) for name, entry in entries.items()):
            if begin != at or end < begin:
                raise ValueError(f"tensor {name!r} does not begin where the one before it ends")
            self.entries[prefix + name] = Entry(entries[name]["shape"], entries[name]["dtype"], end - begin)
            at = end
        if self.start + at != self._first.st_size:
            raise ValueError(
                f"it has {self._first.st_size} bytes, and its header calls for {self.start + at}"
            )

    def hash(self) -> str:
        with self._open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def read_into(self, space: Reservation) -> None:
        with self._open() as file:
            file.seek(self.start)
            for name, entry in self.entries.items():
                target = space.raw(name)
                if len(target) != entry.size:
                    raise InvalidError(
                        f"{self.path}: the data_offsets of tensor {name!r} do not fit its shape"
                    )
                file.readinto(target.data)


def check_header_size(size: int) -> None:
    if size > frames.MAX_WEIGHTS_HEADER:
        raise TooLargeError(
            f"a safetensors header of {size} bytes is above the limit of {frames.MAX_WEIGHTS_HEADER}"
        )
