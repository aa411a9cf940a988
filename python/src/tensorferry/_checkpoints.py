"""Choosing the files of a checkpoint, by the same rules as the Go client, so that both give one hash."""

from __future__ import annotations

import json
import os
import stat
from pathlib import Path

from ._errors import InvalidError, TooLargeError

MAX_FILES = 4096
MAX_SMALL_FILE = 64 << 20


def is_shard(name: str) -> bool:
    return name.endswith(".safetensors")


def is_index(name: str) -> bool:
    return ".safetensors.index." in name and name.endswith(".json")


class Choice:
    """The files of a folder that make its checkpoint, in the order of its pass, and those left out."""

    def __init__(self, folder_or_index: Path) -> None:
        self.root, index = folder_or_index, ""
        if not stat.S_ISDIR(folder_or_index.stat().st_mode):
            self.root, index = folder_or_index.parent, folder_or_index.name
        self.taken: list[str] = []
        self.left_out: list[str] = []
        self._seen = 0
        self._walk("", index)
        if not any(map(is_shard, self.taken)):
            raise InvalidError(f"{folder_or_index} has no safetensors file")
        self.taken.sort(key=lambda name: (not is_shard(name), name))
        self.left_out.sort()

    def _walk(self, folder: str, only_index: str) -> None:
        sizes = self._list(folder)
        indexes = [name for name in sizes if is_index(name) and only_index in ("", name)]
        indexed = {shard for name in indexes for shard in _read_index(self.root / folder / name, sizes)}
        for name, size in sizes.items():
            if is_shard(name):
                take = not indexes or name in indexed
            elif is_index(name):
                take = name in indexes
            else:
                take = size <= MAX_SMALL_FILE
            (self.taken if take else self.left_out).append(folder + name)

    def _list(self, folder: str) -> dict[str, int]:
        """Returns the sizes of a folder's regular files that are not hidden, and walks the folders in it."""
        sizes = {}
        for path in sorted((self.root / folder).iterdir()):
            if path.name.startswith("."):
                continue
            self._seen += 1
            if self._seen > MAX_FILES:
                raise TooLargeError(f"{path} is past a checkpoint's limit of {MAX_FILES} files")
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                self._walk(f"{folder}{path.name}/", "")
            elif stat.S_ISREG(status.st_mode):
                sizes[path.name] = status.st_size
            else:
                self.left_out.append(folder + path.name)
        return sizes


def _read_index(path: Path, beside: dict[str, int]) -> set[str]:
    """Returns the shards that an index names, which must be among the files beside it."""
    if beside[path.name] > MAX_SMALL_FILE:
        raise TooLargeError(f"{path} is above the limit of {MAX_SMALL_FILE} bytes for an index")
    try:
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        shards = set()
    if not shards:
        raise InvalidError(f"{path} is not JSON with a weight_map from tensors to shards")
    for shard in shards:
        if shard not in beside or not is_shard(shard):
            raise InvalidError(f"{path} names {shard!r}, but no such shard lies beside it")
    return shards
