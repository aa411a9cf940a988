"""What a page's key covers beside its tokens, which SGLang has hashed already."""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.runtime_context import get_context, get_model, get_serving

_MODEL_SETTINGS = (
    *("load_format", "dtype", "quantization", "quantization_param_path"),
    *("kv_cache_dtype", "json_model_override_args"),
)
_PARALLEL_SETTINGS = (
    *("tp_size", "pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size", "dcp_rank", "dcp_size"),
    "logical_page_size",
)
_POOL_SETTINGS = (
    *("layout", "dtype", "page_size", "size_per_token", "start_layer", "end_layer", "layer_num"),
    *("head_num", "head_dim", "storage_format_tag"),
)


class KeyMaker:
    """Makes the keys of one rank."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._weights_id = (config.extra_config or {}).get("weights_id")
        self._in_server = get_context().is_config_namespace_published("model")
        # These are read once, because SGLang swaps some of them while a draft model runs.
        model = [getattr(get_model(), name) for name in _MODEL_SETTINGS] if self._in_server else []
        self._settings = [config.model_name, model, [getattr(config, name) for name in _PARALLEL_SETTINGS]]
        self._describe_weights()

    def keys(self, pool_name: str, pool: Any, hashes: list[str]) -> list[str]:
        description = [
            self._describe_weights(),
            self._settings,
            None if _is_replicated(self._config, pool_name, pool) else self._config.tp_rank,
            str(pool_name),
            type(pool).__name__,
            [getattr(pool, name, None) for name in _POOL_SETTINGS],
        ]
        prefix = hashlib.sha256(json.dumps(description, default=str).encode()).hexdigest()[:32]
        return [prefix + page_hash for page_hash in hashes]

    def _describe_weights(self) -> list[object]:
        """Is asked for every call, since a running server may be given other weights."""
        if not self._in_server:
            return [self._weights_id]
        model = get_model()
        version = get_serving().weight_version
        if self._weights_id is not None:
            return [self._weights_id, model.model_path, version]
        return [_identify_weights(model.model_path, model.revision, model.download_dir, version), version]


def _is_replicated(config: Any, pool_name: str, pool: Any) -> bool:
    """Reports whether all tensor-parallel ranks have the same bytes, so that only one of them saves."""
    # Importing the class would import GPU kernels.
    has_heads = any(base.__name__ == "MHATokenToKVPoolHost" for base in type(pool).__mro__)
    if has_heads and pool_name in (PoolName.DRAFT, PoolName.DRAFT_SWA):
        return False
    return bool(config.is_rank_replicated and pool_name != PoolName.MAMBA)


@functools.lru_cache(maxsize=1)
def _identify_weights(path: str, revision: str | None, download_dir: str | None, version: str) -> object:
    """Looks at the files once for each version, since a later change to them does not reach the server."""
    local = Path(path)
    if local.exists():
        files = sorted(filter(Path.is_file, local.iterdir())) if local.is_dir() else [local]
        return [str(local.resolve()), [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files]]
    for folder in (download_dir, None):
        try:
            config = try_to_load_from_cache(path, "config.json", cache_dir=folder, revision=revision)
        except ValueError:  # It is a URL, and not a name on the hub.
            break
        if isinstance(config, str):
            return [path, Path(config).parent.name]  # The folder is named after the commit.
    return [path, revision]
