"""Refuses the engines whose blocks the connector could not reuse rightly."""

from __future__ import annotations

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager

from ..._errors import InvalidError
from ..._protocol import checks


def unsupported(what: str) -> InvalidError:
    return InvalidError(f"TensorferryConnector does not support {what}")


def cache_name(config: Any) -> str:
    options = dict(config.kv_transfer_config.kv_connector_extra_config)
    name = options.pop("cache", "vllm")
    if options:
        raise unsupported(f"the option {next(iter(options))!r}: its only option is 'cache'")
    return checks.text("a cache's name", name)


def check_supported(config: Any, kv_cache_config: Any) -> None:
    model = config.model_config
    parallel = config.parallel_config
    groups = kv_cache_config.kv_cache_groups
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise unsupported("context parallelism")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise unsupported("external_launcher with several ranks, whose schedulers would disagree on a hit")
    if len(groups) != 1:
        raise unsupported(f"{model.architecture}, which has {len(groups)} groups of KV caches and not one")
    group = groups[0]
    if group.manager_cls not in (FullAttentionManager, SlidingWindowManager):
        raise unsupported(f"{model.architecture}, whose cache needs a {group.manager_cls.__name__}")
    if not model.is_prefix_caching_supported or not group.prefix_cacheable or group.prefix_replay_tokens:
        raise unsupported(f"{model.architecture}, whose prefixes cannot be reused as they are")
    if kv_cache_config.hash_block_size not in (None, group.block_size):
        raise unsupported("a prefix_match_unit other than the block size")
