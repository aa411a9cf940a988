"""What users build to say what should be sent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Message:
    """One pass of a batch. It goes to the channels in to, under key, or both."""

    to: str | Sequence[str]
    tensors: Mapping[str, Any]
    metadata: Mapping[str, str] | None = None
    ttl: float | None = None
    key: str | None = None
    traceparent: str | None = None


@dataclass(frozen=True, eq=False)
class Rows:
    """Sends a tensor as its rows, with no Python work per row.

    Under the name "h" they arrive as "h.0", "h.1" and so on, or else as names
    says. Each can be released on its own.
    """

    tensor: Any
    names: Sequence[str] | None = None


@dataclass(frozen=True, eq=False)
class Blocks:
    """The listed entries of a paged cache along dim, as one tensor, without gathering them first.

    It stands for cache.index_select(dim, ids), in a send and as a target of copy_into.
    """

    cache: Any
    ids: Sequence[int] | Any
    dim: int = 0


@dataclass(frozen=True, eq=False)
class Raw:
    """Sends the bytes of data as a tensor of any safetensors dtype, such as "F6_E2M3"."""

    data: Any
    dtype: Any
    shape: Sequence[int]
