"""What the scheduler and the ranks tell each other."""

# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

#: A pipeline stage, and a tensor-parallel rank within it.
Rank = tuple[int, int]


def rank_keys(keys: Iterable[bytes], rank: Rank) -> list[bytes]:
    """Returns the cache's keys for one rank's part of some blocks."""
    suffix = b"/%d/%d" % rank
    return [key + suffix for key in keys]


@dataclass
class Fingerprint(KVConnectorHandshakeMetadata):
    """The digest of a rank's weights, and of all its settings that change a block's bytes."""

    digest: bytes


@dataclass
class Save:
    """A request's new blocks, by key. The keys of its prefix are then used, so that its tail is evicted first."""

    blocks: dict[bytes, int]
    prefix: list[bytes]


@dataclass
class Plan(KVConnectorMetadata):
    """The work of one step."""

    #: The blocks to fill, by request and by key.
    loads: dict[str, dict[bytes, int]] = field(default_factory=dict)
    saves: list[Save] = field(default_factory=list)
    #: The blocks that were given to a request, and so may be overwritten from this step on.
    allocated: set[int] = field(default_factory=set)
    #: Whether the step computes nothing.
    idle: bool = False


class WeightsChanged(KVConnectorWorkerMetadata):
    """A rank's fingerprint no longer describes its weights."""

    def aggregate(self, other: WeightsChanged) -> WeightsChanged:
        return self
