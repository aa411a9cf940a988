"""Saving and loading the blocks of a prompt."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from ..._client import Client
from ..._errors import InvalidError
from .._lazy_client import TIMEOUT, LazyClient
from ._fingerprint import Fingerprint
from ._layout import Part, cache_problem, check_generation, find_layout, tensors_of

_CACHE_NAME = "transformers"
_BLOCK_TOKENS = 16


class _Origin(NamedTuple):
    """What load made a cache for."""

    fingerprint: bytes
    tokens: list[int]


class PrefixCache:
    """Shares the keys and values of prompts between the processes that run one model.

    It hashes the model's weights, and raises InvalidError if the model's cache cannot be reused.
    Without a client, it connects as connect() does. A lost worker is a miss. Threads may share it.
    """

    def __init__(self, model: Any, client: Client | None = None) -> None:
        self._model = model
        self._client = LazyClient("PrefixCache", client=client)
        self._lock = threading.Lock()
        self._origins: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()
        self._layout = find_layout(model)
        check_generation(model)
        self._fingerprint = Fingerprint(model)
        self._last_fingerprint = self._fingerprint.current()
        self._last_device = model.device

    def load(self, input_ids: Any) -> DynamicCache:
        """Returns a cache for generate, with the longest saved prefix of one unpadded prompt.

        It is empty on a miss, and always leaves the last token to compute.
        """
        tokens = _tokens_of(input_ids)
        fingerprint, layout = self._describe_model()
        keys = _block_keys(fingerprint, tokens[:-1])
        found: dict[str, torch.Tensor] = {}
        if keys:
            found = self._client.attempt("load a prefix", lambda client: _read(client, keys, layout), found)
        cache = DynamicCache(config=self._model.config)
        for number in [name[1:] for name in found if name.startswith("k")]:
            pair = [found.pop(name).to(layout[name].device) for name in (f"k{number}", f"v{number}")]
            cache.update(*pair, int(number))
        self._origins[cache] = _Origin(fingerprint, tokens)
        return cache

    def save(self, input_ids: Any, cache: DynamicCache) -> int:
        """Stores the cache that the model has made for input_ids, and returns how many tokens are stored.

        input_ids is the prompt, or to store the answer too, the output of generate.
        """
        tokens = _tokens_of(input_ids)
        fingerprint, layout = self._describe_model()
        origin = self._origins.get(cache) if isinstance(cache, DynamicCache) else None
        if origin is not None and origin.fingerprint != fingerprint:
            return 0
        tensors = _checked_tensors(cache, layout)
        if not tensors:
            return 0
        tokens = tokens[: min(tensor.shape[2] for tensor in tensors.values())]
        if origin is not None and tokens[: len(origin.tokens)] != origin.tokens[: len(tokens)]:
            raise InvalidError("the cache cannot be saved: it was loaded for other input_ids")
        keys = _block_keys(fingerprint, tokens)
        if not keys:
            return 0
        blocks = self._client.attempt("save a prefix", lambda client: _write(client, keys, tensors), 0)
        return blocks * _BLOCK_TOKENS

    def _describe_model(self) -> tuple[bytes, dict[str, Part]]:
        check_generation(self._model)
        with self._lock:
            fingerprint = self._fingerprint.current()
            if fingerprint != self._last_fingerprint or self._model.device != self._last_device:
                self._layout = find_layout(self._model)
                self._last_fingerprint = fingerprint
                self._last_device = self._model.device
            return fingerprint, self._layout


def _tokens_of(input_ids: Any) -> list[int]:
    try:
        ids = torch.as_tensor(input_ids)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidError(f"input_ids must be a tensor or a list of token ids: {error}") from error
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1:
        raise InvalidError(f"input_ids must be one sequence, but its shape is {tuple(ids.shape)}")
    if len(ids) and ids.is_floating_point():
        raise InvalidError(f"input_ids must be integers, but its dtype is {ids.dtype}")
    return ids.tolist()


def _block_keys(fingerprint: bytes, tokens: list[int]) -> list[bytes]:
    """Returns a key for each whole block, which covers the model and all tokens up to the block's end."""
    digest = hashlib.sha256(fingerprint)
    whole = len(tokens) - len(tokens) % _BLOCK_TOKENS
    keys = []
    for block in np.array(tokens[:whole], "<i8").reshape(-1, _BLOCK_TOKENS):
        digest.update(block.tobytes())
        keys.append(digest.digest())
    return keys


def _checked_tensors(cache: Any, layout: Mapping[str, Part]) -> dict[str, torch.Tensor]:
    problem = cache_problem(cache)
    if problem:
        raise InvalidError(f"the prompt cannot be saved: {problem}")
    tensors = tensors_of(cache)
    if tensors and tensors.keys() != layout.keys():
        raise InvalidError("the cache cannot be saved: its layers are not those of this model")
    for name, tensor in tensors.items():
        part = layout[name]
        expected = (1, part.heads, tensor.shape[-2], part.width)
        if tensor.shape != expected or tensor.dtype != part.dtype:
            raise InvalidError(
                f"the cache cannot be saved: layer {name[1:]} has {tensor.dtype} {tuple(tensor.shape)}, "
                f"but for one sequence this model makes {part.dtype} {expected}"
            )
    return tensors


def _split_blocks(tensors: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """Returns views of the tensors, one mapping for each block."""
    columns = [tensor.unflatten(2, (-1, _BLOCK_TOKENS)).unbind(2) for tensor in tensors.values()]  # type: ignore[no-untyped-call]
    return [dict(zip(tensors, row, strict=True)) for row in zip(*columns, strict=True)]


def _read(client: Client, keys: list[bytes], layout: Mapping[str, Part]) -> dict[str, torch.Tensor]:
    with client.cache(_CACHE_NAME).get(keys, timeout=TIMEOUT) as entries:
        length = len(entries) * _BLOCK_TOKENS
        if not length:
            return {}
        tensors = {
            name: torch.empty(1, part.heads, length, part.width, dtype=part.dtype, device="cpu")
            for name, part in layout.items()
        }
        entries.copy_into(_split_blocks(tensors))
    return tensors


def _write(client: Client, keys: list[bytes], tensors: Mapping[str, torch.Tensor]) -> int:
    cache = client.cache(_CACHE_NAME)
    missing = cache.missing(keys, timeout=TIMEOUT)
    if missing:
        first = keys.index(missing[0])
        span = slice(first * _BLOCK_TOKENS, len(keys) * _BLOCK_TOKENS)
        blocks = _split_blocks({name: tensor[:, :, span].cpu() for name, tensor in tensors.items()})
        # The head is held, so that the tail cannot evict it.
        with cache.get(keys[:first], timeout=TIMEOUT):
            cache.put(dict(zip(keys[first:], blocks, strict=True)), timeout=TIMEOUT)
    return cache.match(keys, timeout=TIMEOUT)
