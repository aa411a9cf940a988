"""Tells LoRA adapters apart by their contents. vLLM's block hashes have only their names and paths."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from ._files import digest_of_files, files_of


class Adapters:
    """The digests of the adapters that an engine is known to have loaded.

    The engine reads an adapter's files whenever it likes, and may read them again. What it has is
    known only if they have not changed since it started.
    """

    def __init__(self) -> None:
        self._started = time.time_ns()
        self._digests: dict[str, bytes] = {}
        self._paths: dict[int, str | None] = {}

    def digest(self, adapter: Any) -> bytes | None:
        """Returns the digest of a LoRARequest's adapter, or None if its blocks must not be shared."""
        if adapter is None:
            return b""
        path: str = adapter.lora_path
        # An engine knows an adapter by its number, and keeps the first that it was given under it.
        if self._paths.setdefault(adapter.lora_int_id, path) != path:
            self._paths[adapter.lora_int_id] = None
            return None
        try:
            files = files_of(path, "adapter_*")
            if not files or self._changed(files):
                return None
            if path not in self._digests:
                self._digests[path] = digest_of_files(files)
        except OSError:
            return None
        return self._digests[path]

    def _changed(self, files: list[Path]) -> bool:
        folder = files[0].parent
        links = [parent for parent in folder.parents if parent.is_symlink()]
        states = [stat(path) for path in [*files, folder] for stat in (os.stat, os.lstat)]
        states += map(os.lstat, links)
        return any(state.st_ctime_ns >= self._started for state in states)
