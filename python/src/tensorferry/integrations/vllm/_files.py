"""The files of a model or an adapter."""

from __future__ import annotations

import hashlib
from pathlib import Path

from huggingface_hub import try_to_load_from_cache


def files_of(source: str, *patterns: str, revision: str | None = None) -> list[Path]:
    """Lists the matching files of a folder, or of a repository that has been downloaded from the hub."""
    folder = Path(source).expanduser().absolute()
    if not folder.is_dir():
        try:
            found = [
                try_to_load_from_cache(source, name, revision=revision)
                for name in ("config.json", "adapter_config.json")
            ]
        except ValueError:
            return []
        configs = [Path(path) for path in found if isinstance(path, str)]
        if not configs:
            return []
        folder = configs[0].parent
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def digest_of_files(files: list[Path]) -> bytes:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.digest()
