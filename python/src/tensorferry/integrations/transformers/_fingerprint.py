"""A hash of all that decides a model's keys and values, beside its input."""

from __future__ import annotations

import concurrent.futures
import hashlib
import itertools
import json
from typing import Any

import torch
import transformers

from ..._errors import InvalidError

_CHUNK_BYTES = 32 << 20
_SAMPLES = 16
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
#: PEFT switches and scales adapters through these attributes of its layers, and changes no weight.
_ADAPTER_SETTINGS = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


class Fingerprint:
    """Follows a model as it changes, and hashes again only the weights that have changed."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._states: dict[str, object] = {}
        self._hashes: dict[str, str] = {}

    def current(self) -> bytes:
        model = self._model
        tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
        states = {name: self._state(name, tensor) for name, tensor in tensors.items()}
        changed = [name for name in tensors if states[name] != self._states.get(name)]
        with concurrent.futures.ThreadPoolExecutor(torch.get_num_threads()) as threads:
            self._hashes.update(zip(changed, threads.map(_hash, map(tensors.get, changed)), strict=True))
        self._states = states
        weights = [(name, self._hashes[name]) for name in sorted(tensors)]
        description = [transformers.__version__, type(model).__name__, _settings(model), weights]
        return hashlib.sha256(json.dumps(description, default=str).encode()).digest()

    def _state(self, name: str, tensor: torch.Tensor) -> object:
        """Is quick to find, and changes with the tensor. The samples show a write through .data."""
        if tensor.is_meta or type(tensor.data) not in _PLAIN_TENSORS:
            raise InvalidError(
                f"PrefixCache cannot identify the weights of {type(self._model).__name__}: "
                f"{name} is offloaded, sharded or wrapped, and has no bytes of its own here"
            )
        version = 0 if tensor.is_inference() else tensor._version
        flat = tensor.detach().reshape(-1)
        step = len(flat) // _SAMPLES + 1
        samples = _bytes_of(flat[::step].clone(memory_format=torch.contiguous_format)).tobytes()
        return id(tensor), tensor.data_ptr(), version, tensor.dtype, tensor.shape, samples


def _settings(model: Any) -> list[object]:
    config = json.loads(model.config.to_json_string(use_diff=False))
    # These only say how the model was saved and loaded.
    for name in ("_name_or_path", "architectures", "dtype", "transformers_version"):
        config.pop(name, None)
    adapters = [
        [name, *(getattr(module, setting, None) for setting in _ADAPTER_SETTINGS)]
        for name, module in model.named_modules()
        if hasattr(type(module), "adapter_layer_names")
    ]
    return [config, model.config._attn_implementation, model.training, adapters]


def _bytes_of(flat: torch.Tensor) -> Any:
    return flat.cpu().contiguous().view(torch.uint8).numpy()


def _hash(tensor: Any) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    for chunk in tensor.detach().reshape(-1).split(_CHUNK_BYTES // tensor.element_size()):
        digest.update(_bytes_of(chunk))
    return digest.hexdigest()
