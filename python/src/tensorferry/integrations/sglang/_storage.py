"""SGLang's storage interface, on a cache. Each entry is one page of one host pool, as bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
    l3_page_span,
)

from ..._client import Client
from ..._errors import InvalidError
from .._lazy_client import TIMEOUT, LazyClient
from ._keys import KeyMaker


class TensorferryStorage(HiCacheStorage):  # type: ignore[misc]
    """Is made by SGLang's dynamic back end, once for each rank. A lost worker is a miss."""

    # The heads of such a draft model differ between ranks, even where the main model's pages do not.
    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, factory_arguments: object = None) -> None:
        self._key_maker = KeyMaker(storage_config)
        worker = (storage_config.extra_config or {}).get("worker")
        self._client = LazyClient("SGLang storage", worker=worker)
        self._cache_name = f"sglang:{storage_config.model_name}".encode()[:255].decode(errors="ignore")
        self.mem_pool_host: Any = None
        self.registered_pools: dict[str, Any] = {}

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> torch.Tensor | None:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [target_location if value is None else value])

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._match(self._keys(PoolName.KV, keys))

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        """Fills the targets of the leading pages that are present, and returns None for the others."""
        targets = target_locations or [self.mem_pool_host.get_dummy_flat_data_page() for _ in keys]

        def read(client: Client) -> int:
            cache = client.cache(self._cache_name)
            with cache.get(self._keys(PoolName.KV, keys), timeout=TIMEOUT) as entries:
                entries.copy_into([_entry(target) for target in targets[: len(entries)]])
                return len(entries)

        count = self._client.attempt("load pages", read, 0)
        return [*targets[:count], *[None] * (len(keys) - count)]

    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        return all(self._put(PoolName.KV, keys, target_locations if values is None else values))

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._load(PoolName.KV, keys, host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._save(PoolName.KV, keys, host_indices)

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._load(one.name, one.keys or [], one.host_indices) for one in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._save(one.name, one.keys or [], one.host_indices) for one in transfers}

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[Any] | None = None, extra_info: Any = None
    ) -> Any:
        """Finds the prefixes for which a hybrid model's other pools also have the pages that they need."""
        pages = self.batch_exists(keys)
        hits = {PoolName.KV: pages}
        restorable = list(range(1, pages + 1))
        for transfer in pool_transfers or ():
            # Pages of any other policy are optional, and never shorten a hit.
            if pages and transfer.hit_policy in (PoolHitPolicy.ALL_PAGES, PoolHitPolicy.TRAILING_PAGES):
                lengths = self._restorable_lengths(transfer, keys[:pages])
                hits[transfer.name] = max(lengths, default=0)
                restorable = sorted({*restorable} & {*lengths})
        return PoolTransferResult(max(restorable, default=0), hits, restorable)

    def clear(self) -> None:
        """Removes this host's pages of the model, for all ranks."""
        self._client.attempt("clear", lambda client: client.cache(self._cache_name).clear(timeout=TIMEOUT), 0)

    def close(self) -> None:
        self._client.close()

    def _pool(self, name: str) -> Any:
        if name == PoolName.KV and self.mem_pool_host is not None:
            return self.mem_pool_host
        return self.registered_pools.get(name)

    def _keys(self, pool_name: str, hashes: list[str]) -> list[str]:
        return self._key_maker.keys(pool_name, self._pool(pool_name), hashes)

    def _match(self, keys: list[str]) -> int:
        def match(client: Client) -> int:
            return client.cache(self._cache_name).match(keys, timeout=TIMEOUT)

        return self._client.attempt("look for pages", match, 0)

    def _restorable_lengths(self, transfer: Any, hashes: list[str]) -> Sequence[int]:
        keys = self._keys(transfer.name, hashes)
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return range(1, self._match(keys) + 1)

        def find_missing(client: Client) -> list[str]:
            return client.cache(self._cache_name).missing(keys, timeout=TIMEOUT)

        missing = {*self._client.attempt("look for pages", find_missing, keys)}
        window = max(1, len(transfer.keys or ()))
        # Other hosts are asked only for the window that ends the longest prefix.
        last = keys[-window:]
        missing.difference_update(last[: self._match(last)])
        ends = range(1, len(keys) + 1)
        return [end for end in ends if missing.isdisjoint(keys[max(0, end - window) : end])]

    def _put(self, pool_name: str, hashes: list[str], pages: Sequence[torch.Tensor]) -> list[bool]:
        keys = self._keys(pool_name, hashes)
        entries = {key: _entry(page.contiguous()) for key, page in zip(keys, pages, strict=True)}

        def write(client: Client) -> int:
            cache = client.cache(self._cache_name)
            cache.put(entries, timeout=TIMEOUT)
            return cache.match(keys, timeout=TIMEOUT)

        count = self._client.attempt("save pages", write, 0)
        return [number < count for number in range(len(keys))]

    def _save(self, pool_name: str, hashes: list[str], host_indices: Any) -> list[bool]:
        pool = self._pool(pool_name)
        starts = _page_starts(pool, len(hashes), host_indices)
        return self._put(pool_name, hashes, [pool.get_data_page(start, flat=True) for start in starts])

    def _load(self, pool_name: str, hashes: list[str], host_indices: Any) -> list[bool]:
        pool = self._pool(pool_name)
        starts = _page_starts(pool, len(hashes), host_indices)

        def read(client: Client) -> int:
            page = pool.get_dummy_flat_data_page()
            cache = client.cache(self._cache_name)
            with cache.get(self._keys(pool_name, hashes), timeout=TIMEOUT) as entries:
                for entry, start in zip(entries, starts, strict=False):
                    entry.copy_into(_entry(page))
                    pool.set_from_flat_data_page(start, page)
                return len(entries)

        count = self._client.attempt("load pages", read, 0)
        return [number < count for number in range(len(hashes))]


def _entry(page: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"page": page.view(-1).view(torch.uint8)}


def _page_starts(pool: Any, pages: int, host_indices: Any) -> list[int]:
    span = l3_page_span(pool)
    indices = [] if host_indices is None else host_indices.tolist()
    if len(indices) != pages * span:
        raise InvalidError(f"{pages} pages need {pages * span} host indices, but there are {len(indices)}")
    return indices[::span]
