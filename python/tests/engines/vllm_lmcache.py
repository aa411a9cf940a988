"""LMCache's connector, for the benchmark. Its release 0.5.7 needs two names that vLLM 0.36 has dropped."""

import importlib

from vllm.v1 import kv_cache_interface as interface

interface.get_kv_cache_spec_kind = lambda spec: interface.KVCacheSpecKind.FULL_ATTENTION
interface.KVCacheGroup.kv_cache_spec = property(lambda group: next(iter(group.kv_cache_specs.values())))

LMCacheMPConnector = importlib.import_module(
    "lmcache.integration.vllm.lmcache_mp_connector"
).LMCacheMPConnector
