"""A KV connector for vLLM 0.36, which keeps an engine's blocks in the host's cache.

vLLM makes one connector in its scheduler, where a Planner decides what each step loads and saves,
and one in each rank, where a Mover copies the blocks in the background.
"""

# mypy: disable-error-code="misc"

from __future__ import annotations

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ._messages import Fingerprint, Plan, WeightsChanged
from ._mover import Mover
from ._planner import Planner
from ._support import cache_name, check_supported

__all__ = ["TensorferryConnector"]


class TensorferryConnector(KVConnectorBase_V1):
    """Loads the blocks that any engine with the same model has computed, and saves its own."""

    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, kv_cache_config)
        name = cache_name(vllm_config)
        self._planner: Planner
        self._mover: Mover
        if role == KVConnectorRole.SCHEDULER:
            # By default, vLLM fails a request whose load fails. Any cache may lose an entry.
            vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
            self._planner = Planner(name, vllm_config, kv_cache_config)
        else:
            self._mover = Mover(name, vllm_config, kv_cache_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        side = self._planner if self.role == KVConnectorRole.SCHEDULER else self._mover
        side.close()

    # The scheduler calls these.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Fingerprint]) -> None:
        self._planner.identify(metadata)

    def may_load_async(self, request: Any) -> bool:
        return self._planner.may_load(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._planner.loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self._planner.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if isinstance(connector_output.kv_connector_worker_meta, WeightsChanged):
            self._planner.stop()

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._planner.finished(request)
        return False, None

    # A rank calls these.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._mover.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._mover.finish_saves()

    def get_handshake_metadata(self) -> Fingerprint:
        return self._mover.fingerprint

    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        self._mover.finish_saves(kv_connector_metadata.allocated)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._mover.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, since a request is not run until all its layers have been loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Does nothing, since a step's layers are saved together. CUDA graphs would skip this call."""

    def wait_for_save(self) -> None:
        self._mover.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        # A request whose load fails starts over. The part that did load may lack its sliding window.
        ended, failed = self._mover.ended_loads()
        return KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def build_connector_worker_meta(self) -> WeightsChanged | None:
        return WeightsChanged() if self._mover.weights_changed else None
