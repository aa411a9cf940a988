"""The scheduler's side: it names blocks, looks them up, and plans each step's loads and saves."""

from __future__ import annotations

import hashlib
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..._cache import Cache
from ._adapters import Adapters
from ._link import CALL_TIMEOUT, Link
from ._messages import Fingerprint, Plan, Rank, Save, rank_keys

# The seconds for which the scheduler waits for a lookup before it turns to other requests,
# and those after which the request stops waiting too.
_SCHEDULER_WAIT = 0.002
_REQUEST_WAIT = 4.0
# vLLM puts this block in place of those that have left a sliding window.
_NULL_BLOCK = 0
_MOST_KEYS = 65536


@dataclass
class _Lookup:
    #: The index of the first block that was asked for, and how many were found from there on.
    first: int
    found: Future[int | None]
    deadline: float


@dataclass
class _Progress:
    request: Any
    keys: list[bytes] = field(default_factory=list)
    lookup: _Lookup | None = None
    #: The index of the block at which a load would start.
    load_from: int = 0
    #: How many leading blocks have been offered to the cache.
    saved: int = 0


class Planner:
    def __init__(self, cache: str, config: Any, kv_cache_config: Any) -> None:
        self._link = Link(cache, "lookups")
        self._block_size: int = kv_cache_config.kv_cache_groups[0].block_size
        self._loads: bool = config.kv_transfer_config.is_kv_consumer
        self._saves: bool = config.kv_transfer_config.is_kv_producer
        # With both of its own caches off, vLLM numbers images instead of hashing them.
        media = config.model_config.multimodal_config
        self._hashes_media = config.cache_config.enable_prefix_caching or (
            media and media.mm_processor_cache_gb
        )
        self._adapters = Adapters()
        self._model = b""
        self._ranks: list[Rank] = []
        self._stopped = False
        self._requests: dict[str, _Progress] = {}
        self._plan = Plan()

    def identify(self, fingerprints: dict[Rank, Fingerprint]) -> None:
        """Learns the model's identity. One rank's blocks depend on the weights of all."""
        self._ranks = sorted(fingerprints)
        self._model = hashlib.sha256(b"".join(fingerprints[rank].digest for rank in self._ranks)).digest()

    def stop(self) -> None:
        """Plans no more loads or saves."""
        self._stopped = True

    def close(self) -> None:
        self._link.close()

    def may_load(self, request: Any) -> bool:
        # vLLM skips the cache for prompt logprobs, and after a load has failed.
        return self._loads and not request.skip_reading_external_kv and self._may_share(request)

    def loadable_tokens(self, request: Any, computed: int) -> int | None:
        """Returns how many tokens every rank can load after those computed, or None if that is not yet known."""
        if not self.may_load(request):
            return 0
        progress = self._progress(request)
        first = computed // self._block_size
        # The last token must be computed, for its logits.
        end = (request.num_tokens - 1) // self._block_size
        lookup = progress.lookup
        if lookup is None or first < lookup.first:
            keys = self._keys(progress)[first:end][:_MOST_KEYS]
            if not keys:
                return 0
            found = self._link.submit(partial(self._match, keys))
            lookup = _Lookup(first, found, time.monotonic() + _REQUEST_WAIT)
            progress.lookup = lookup
            wait([found], _SCHEDULER_WAIT)
        if not lookup.found.done():
            return None if time.monotonic() < lookup.deadline else 0
        progress.load_from = first
        return max(0, lookup.first + (lookup.found.result() or 0) - first) * self._block_size

    def allocated(self, request: Any, blocks: list[int], tokens_to_load: int) -> None:
        progress = self._progress(request)
        progress.lookup = None
        self._plan.allocated.update(blocks)
        if tokens_to_load:
            end = progress.load_from + -(-tokens_to_load // self._block_size)
            self._plan.loads[request.request_id] = _by_key(progress.keys, blocks, progress.load_from, end)

    def plan(self, step: Any) -> Plan:
        plan = self._plan
        self._plan = Plan()
        plan.idle = not step.total_num_scheduled_tokens
        plan.allocated.update(step.new_block_ids_to_zero or ())
        for groups in filter(None, step.scheduled_cached_reqs.new_block_ids):
            plan.allocated.update(groups[0])
        if self._saves:
            for request_id, tokens in step.num_scheduled_tokens.items():
                save = self._save(self._requests[request_id], tokens, step.kv_connector_block_state)
                if save is not None:
                    plan.saves.append(save)
        return plan

    def finished(self, request: Any) -> None:
        progress = self._requests.pop(request.request_id, None)
        if progress is None:
            return
        if progress.lookup is not None:
            progress.lookup.found.cancel()
        if progress.saved * self._block_size > request.num_prompt_tokens:
            self._plan.saves.append(Save({}, progress.keys[: min(progress.saved, _MOST_KEYS)]))

    def _save(self, progress: _Progress, scheduled: int, tables: Any) -> Save | None:
        request = progress.request
        # Only accepted tokens have hashes, so this leaves out the blocks that hold drafts.
        full = (request.num_computed_tokens + scheduled) // self._block_size
        end = min(full, len(request.block_hashes), _MOST_KEYS)
        if end <= progress.saved or not self._may_share(request):
            return None
        keys = self._keys(progress)
        if not keys:
            return None
        blocks = _by_key(keys, tables.get_block_ids(request.request_id)[0], progress.saved, end)
        progress.saved = end
        # While a request decodes, its prefix is used only once, when it finishes.
        in_prompt = request.num_computed_tokens < request.num_prompt_tokens
        return Save(blocks, keys[:end] if in_prompt else [])

    def _may_share(self, request: Any) -> bool:
        # A request with streamed input may take back tokens, and rewrite their blocks in place.
        if self._stopped or not self._ranks or request.resumable:
            return False
        return bool(self._hashes_media or not request.mm_features)

    def _progress(self, request: Any) -> _Progress:
        if request.request_id not in self._requests:
            self._requests[request.request_id] = _Progress(request)
        return self._requests[request.request_id]

    def _keys(self, progress: _Progress) -> list[bytes]:
        """Returns the keys of a request's full blocks, or none if its adapter is in doubt.

        vLLM's hash of a block covers the tokens up to its end, the salt, the media and the embeddings.
        """
        adapter = self._adapters.digest(progress.request.lora_request)
        if adapter is None:
            return []
        for block_hash in progress.request.block_hashes[len(progress.keys) :]:
            progress.keys.append(hashlib.sha256(self._model + adapter + block_hash).digest())
        return progress.keys

    def _match(self, keys: list[bytes], cache: Cache) -> int:
        for rank in self._ranks:
            if keys:
                keys = keys[: cache.match(rank_keys(keys, rank), timeout=CALL_TIMEOUT)]
        return len(keys)


def _by_key(keys: list[bytes], blocks: list[int], start: int, end: int) -> dict[bytes, int]:
    return {keys[index]: blocks[index] for index in range(start, end) if blocks[index] != _NULL_BLOCK}
