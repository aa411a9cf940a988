"""Safetensors files and checkpoints that are known by their SHA-256."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import re
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast, final

from . import _checkpoints
from ._errors import InvalidError
from ._pass import Pass
from ._protocol import checks, frames
from ._reservation import Reservation
from ._tensors.dtypes import Array
from ._weight_files import FILE_PREFIX, Source, check_header_size

if TYPE_CHECKING:
    import torch  # type: ignore[import-not-found,unused-ignore]

_log = logging.getLogger("tensorferry")

_CHECKPOINT_MARKER = "tensorferry.checkpoint"
_BAD_IN_NAME = re.compile(r"[\x00-\x1f\x7f-\x9f\\\ud800-\udfff]")


@final
class Weights(Pass):
    """The tensors of a safetensors file, or of all the shards of a checkpoint."""

    @functools.cached_property
    def files(self) -> Mapping[str, bytes]:
        """Copies of a checkpoint's small files, such as "config.json". Read it before closing."""
        return {
            name.removeprefix(FILE_PREFIX): self.raw(name).tobytes()
            for name in super().__iter__()
            if name not in self._names
        }

    @functools.cached_property
    def _names(self) -> dict[str, None]:
        """The model's tensors, without those that hold small files."""
        is_checkpoint = _CHECKPOINT_MARKER in self.metadata
        return {n: None for n in super().__iter__() if not (is_checkpoint and n.startswith(FILE_PREFIX))}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def items(self) -> ItemsView[str, Array]:
        return ItemsView(self)

    def values(self) -> ValuesView[Array]:
        return ValuesView(self)

    def to_torch(self, device: Any = "cpu", names: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
        return super().to_torch(device, list(self) if names is None else names)


def request(digest: str) -> tuple[int, str, str]:
    runner = os.environ.get("TENSORFERRY_RUNNER", "").encode(errors="replace").decode()
    return frames.WEIGHTS, checks.text("a hash", digest), runner


def from_pass(received: Pass) -> Weights:
    """Turns a pass into Weights, in place: the compiled module makes only one class of them."""
    received.__class__ = Weights
    return cast(Weights, received)


class Upload(NamedTuple):
    """A file or a checkpoint that has been described and hashed, and is ready to be published."""

    sources: list[Source]
    header: str
    digest: str

    def was_put(self, status: Mapping[str, Any]) -> bool:
        return any(one["hash"] == self.digest and not one["from"] for one in status["cache"]["weights"])

    def specs(self) -> dict[str, tuple[Sequence[int], Any]]:
        return {name: (entry.shape, entry.dtype) for s in self.sources for name, entry in s.entries.items()}

    def publish(self, space: Reservation, timeout: float | None) -> None:
        for source in self.sources:
            source.read_into(space)
        space.send(key=f"sha256/{self.digest}", metadata={"header": self.header}, timeout=timeout)


def describe(path: Path) -> Upload:
    is_checkpoint = path.is_dir() or _checkpoints.is_index(path.name)
    return _describe_checkpoint(path) if is_checkpoint else _describe_file(path)


def _describe_file(path: Path) -> Upload:
    source = Source(path)
    header = source.describe_shard("")
    return Upload([source], header, source.hash())


def _describe_checkpoint(path: Path) -> Upload:
    choice = _checkpoints.Choice(path)
    sources: dict[str, Source] = {}
    owners: dict[str, str] = {}
    fields = ["checkpoint"]
    for name in choice.taken:
        if _BAD_IN_NAME.search(name):
            raise InvalidError(f"{name!r}: a file's name must be UTF-8 without control characters or '\\'")
        source = sources[name] = Source(choice.root / name)
        if _checkpoints.is_shard(name):
            folder = name[: name.rfind("/") + 1]
            fields += name, source.describe_shard(folder)
            _claim(owners, name, source.entries)
        else:
            fields += name, source.describe_small(name)
    manifest = "\0".join(fields)
    check_header_size(len(manifest.encode()))
    if choice.left_out:
        names = ", ".join(name if name.isprintable() else repr(name) for name in choice.left_out)
        _log.warning("left out of %s, as neither shards of the model nor small files: %s", path, names)
    listing = "".join(f"{sources[name].hash()}  {name}\n" for name in sorted(sources))
    return Upload(list(sources.values()), manifest, hashlib.sha256(listing.encode()).hexdigest())


def _claim(owners: dict[str, str], shard: str, tensors: Iterable[str]) -> None:
    """Records the shard of each tensor, and refuses a name that is taken."""
    for name in tensors:
        if name.startswith(FILE_PREFIX):
            raise InvalidError(f"{shard}: tensor {name!r}: names that start with 'file:' are kept for files")
        if name in owners:
            raise InvalidError(
                f"{shard}: tensor {name!r} is in {owners[name]} too; name one index or one file"
            )
        owners[name] = shard
