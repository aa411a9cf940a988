"""Identifies the model that a rank runs, by its weights and not by its name."""

from __future__ import annotations

import hashlib
import os
import pprint
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import vllm
from vllm.model_executor.model_loader.base_loader import _MODEL_LOADERS

from ._files import digest_of_files, files_of
from ._link import logger
from ._support import unsupported

_HASHING_THREADS = 4
_PIECE_BYTES = 64 << 20
_SAMPLED_TENSORS = 32
_SAMPLED_VALUES = 1024


def models_of(config: Any) -> list[torch.nn.Module]:
    """Returns an engine's model, and its draft model if it has one. vLLM gives a connector only their layers."""
    layers = set(map(id, config.compilation_config.static_forward_context.values()))
    models = [model for model in list(_MODEL_LOADERS) if not layers.isdisjoint(map(id, model.modules()))]
    if not models:
        raise unsupported(f"the load format {config.load_config.load_format!r}, whose weights it cannot find")
    return models


def fingerprint(models: list[torch.nn.Module], config: Any, kv_cache_config: Any) -> bytes:
    digest = hashlib.sha256(pprint.pformat(_settings(config, kv_cache_config)).encode())
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        for model in models:
            tensors = [value for value in model.state_dict().values() if isinstance(value, torch.Tensor)]
            digest.update(b"".join(threads.map(_digest_of_tensor, tensors)))
    # Layers that are offloaded in groups take turns in the same tensors.
    take_turns = config.offload_config.prefetch.offload_group_size > 0
    if take_turns or any(_hides_weights(module) for model in models for module in model.modules()):
        digest.update(_digest_of_checkpoint(config.model_config))
    return digest.digest()


def _settings(config: Any, kv_cache_config: Any) -> list[Any]:
    model = config.model_config
    media = model.multimodal_config
    layers = config.compilation_config.static_forward_context
    group = kv_cache_config.kv_cache_groups[0]
    return [
        vllm.__version__,
        {**model.hf_config.to_dict(), "_name_or_path": None, "transformers_version": None},
        # Some rotary embeddings are scaled by the longest context.
        [model.dtype, model.quantization, model.max_model_len, config.cache_config.cache_dtype],
        [config.device_config.device_type, kv_cache_config.kv_cache_layout, group.manager_config.params],
        group.kv_cache_specs,
        [placement.layers for placement in kv_cache_config.kv_cache_tensors],
        # The CPU back end packs a page for the processor's instruction set.
        [(type(getattr(layer, "impl", layer)), getattr(layer, "isa", None)) for layer in layers.values()],
        [
            layer.kv_cache.shape[1:]
            for layer in layers.values()
            if torch.is_tensor(getattr(layer, "kv_cache", None))
        ],
        media and [media.mm_processor_kwargs, media.media_io_kwargs, media.video_pruning_rate],
        media and model.hf_image_processor_config,
    ]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _digest_of_tensor(tensor: torch.Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode())
    if tensor.numel():
        # The GPU may have no room for a contiguous copy.
        for piece in torch.split(_bytes(tensor if tensor.is_contiguous() else tensor.cpu()), _PIECE_BYTES):
            digest.update(piece.cpu().numpy().data)
    return digest.digest()


def _hides_weights(module: torch.nn.Module) -> bool:
    """Reports whether a layer has handed its weights to a kernel, as those of vLLM's CPU build do."""
    if getattr(module, "quant_method", None) is None or hasattr(module, "kv_cache"):
        return False
    parameters = module.named_parameters(recurse=False)
    return not any("weight" in name and "scale" not in name and value.numel() for name, value in parameters)


def _digest_of_checkpoint(model: Any) -> bytes:
    files = files_of(model.model, "*.safetensors", "*.bin", "*.pt", "*.gguf", revision=model.revision)
    if not files:
        logger.warning(
            "tensorferry cannot find the weights of %s, so no other engine shares its blocks", model.model
        )
        return os.urandom(32)
    return digest_of_files(files)


class WeightWatch(torch.nn.Module):
    """Notices when a model's weights are updated in place.

    vLLM tells each module of a model about an update, so the watch is one. Trainers also write to the
    weights directly. They change nearly every matrix, so a sample of a few layers shows that.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        matrices = [value for value in model.parameters() if value.dim() == 2 and value.numel()]
        start = max(0, (len(matrices) - _SAMPLED_TENSORS) // 2)
        self._matrices = matrices[start : start + _SAMPLED_TENSORS]
        self._original = self._sample()
        self._updated = False
        model.add_module("tensorferry_watch", self)

    def process_weights_after_loading(self) -> None:
        self._updated = True

    def changed(self) -> bool:
        if not self._updated and not all(map(torch.equal, self._sample(), self._original)):
            self._updated = True
        return self._updated

    def _sample(self) -> list[torch.Tensor]:
        """Returns the sampled bytes, in one tensor for each device, since some layers may be offloaded."""
        rows: dict[torch.device, list[torch.Tensor]] = {}
        for matrix in self._matrices:
            rows.setdefault(matrix.device, []).append(_bytes(matrix[0, :_SAMPLED_VALUES]))
        return [torch.cat(some) for some in rows.values()]
