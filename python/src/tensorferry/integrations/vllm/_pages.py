"""Views a rank's KV cache as bytes, block by block, whatever its attention back end keeps in them."""

from __future__ import annotations

from typing import Any

import torch

from ._support import unsupported


class Pages:
    """A block has one page in each layer. vLLM spaces the layers of one shape evenly, so one view has them all."""

    def __init__(self, layers: dict[str, torch.Tensor], kv_cache_config: Any) -> None:
        specs = kv_cache_config.kv_cache_groups[0].kv_cache_specs
        placements = kv_cache_config.kv_cache_tensors
        self._views = {
            str(number): _view(placement, layers, specs[placement.layers[0]])
            for number, placement in enumerate(placements)
        }
        self.device = layers[placements[0].layers[0]].device

    def __getitem__(self, block: int) -> dict[str, torch.Tensor]:
        return {name: view[block] for name, view in self._views.items()}


def _view(placement: Any, layers: dict[str, torch.Tensor], spec: Any) -> torch.Tensor:
    """Returns the bytes of a KVCacheTensor's layers as [block, layer, byte]."""
    first = layers[placement.layers[0]]
    page: int = spec.page_size_bytes
    count = len(placement.layers)
    # The first dimension counts blocks, or the parts into which a kernel splits them.
    parts = placement.block_stride // (first.stride(0) * first.element_size())
    extent = 1 + sum(
        (size - 1) * stride for size, stride in zip(first[:parts].shape, first.stride(), strict=True)
    )
    starts = [layers[name].data_ptr() - first.data_ptr() for name in placement.layers]
    even = starts == [number * placement.layer_stride for number in range(count)]
    if not parts or not even or not extent * first.element_size() <= page <= placement.block_stride:
        raise unsupported("a KV cache layout that splits a layer's block, such as LHBNC")
    raw = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
    return raw.as_strided(
        (len(first) // parts, count, page),
        (placement.block_stride, placement.layer_stride, 1),
        first.data_ptr() - raw.data_ptr(),
    )
