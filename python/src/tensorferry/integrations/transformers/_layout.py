"""What a model keeps for each token, and whether that can serve another prompt with the same prefix."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from transformers import Cache, DynamicCache, DynamicLayer

from ..._errors import InvalidError

_PROBE_PREFIX = 4


class Part(NamedTuple):
    """One layer's keys or values, whose shape is [1, heads, tokens, width]."""

    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device


def tensors_of(cache: Any) -> dict[str, torch.Tensor]:
    """Returns a cache's keys and values, as "k0", "v0" and so on. A layer that shares another's has none."""
    tensors = {}
    for number, layer in enumerate(cache.layers):
        if layer.keys is not None and layer.keys.numel():
            tensors[f"k{number}"] = layer.keys.detach()
            tensors[f"v{number}"] = layer.values.detach()
    return tensors


def cache_problem(cache: Any) -> str | None:
    """Says why keys and values are not all that the cache needs for each token, if they are not."""
    if type(cache) is not DynamicCache:
        return f"its cache is a {type(cache).__name__}, and not a DynamicCache"
    for number, layer in enumerate(cache.layers):
        kind = type(layer).__name__
        if getattr(layer, "is_sliding", False):
            return f"layer {number} has a sliding window, and so does not keep the whole prefix"
        if type(layer) is not DynamicLayer and kind != "DummyLayer":
            return f"layer {number} keeps a {kind}, which is not just keys and values for each token"
    return None


def find_layout(model: Any) -> dict[str, Part]:
    """Runs the model on two short prompts, and raises InvalidError if its cache cannot be reused."""
    _refuse_if(model, _config_problem(model))
    first = _run(model, [*range(1, _PROBE_PREFIX + 1), 5, 6, 7, 8])
    second = _run(model, [*range(1, _PROBE_PREFIX + 1), 9, 9, 9, 9])
    if not all(_same_prefix(first[name], second[name]) for name in first):
        cause = "it is not causal, or it uses dropout: call eval()" if model.training else "it is not causal"
        _refuse_if(model, f"one prefix gave different keys and values in two prompts, so {cause}")
    return {name: Part(x.shape[1], x.shape[3], x.dtype, x.device) for name, x in first.items()}


def check_generation(model: Any) -> None:
    """Refuses a model whose generate would add the whole sequence to a cache at every step."""
    if model.generation_config.use_cache is False:
        _refuse_if(model, "its generation_config has use_cache=False, so set that to True")


def _refuse_if(model: Any, problem: str | None) -> None:
    if problem:
        raise InvalidError(f"PrefixCache cannot reuse the cache of {type(model).__name__}: {problem}")


def _config_problem(model: Any) -> str | None:
    config = getattr(model, "config", None)
    if config is None or not hasattr(model, "can_generate") or not model.can_generate():
        return "it is not a model of transformers that generates text"
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "its keys and values also depend on the input of an encoder"
    problem = cache_problem(DynamicCache(config=config))
    if problem:
        return problem
    modalities = getattr(model, "input_modalities", "text")
    if config.get_text_config(decoder=True) is not config or modalities not in ("text", ("text",), ["text"]):
        return "it takes inputs other than text, which token ids do not identify"
    for module in model.modules():
        rope = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope or "longrope" in rope:
            return f"its rotary embedding ({rope}) changes with the length of the whole sequence"
    return None


def _run(model: Any, tokens: list[int]) -> dict[str, torch.Tensor]:
    input_ids = torch.tensor([tokens], device=model.device)
    with torch.no_grad():
        output = model(input_ids=input_ids, use_cache=True, return_dict=True)
    cache = next((value for value in output.values() if isinstance(value, Cache)), None)
    _refuse_if(model, "it returns no cache of keys and values" if cache is None else cache_problem(cache))
    tensors = tensors_of(cache)
    if not tensors or any(x.ndim != 4 or x.shape[::2] != (1, len(tokens)) for x in tensors.values()):
        _refuse_if(model, "its cache does not have one key and one value for each token")
    return tensors


def _same_prefix(first: torch.Tensor, second: torch.Tensor) -> bool:
    # A mixture of experts batches tokens by expert, so later tokens change how earlier ones are rounded.
    tolerance = max(1e-3, 8 * torch.finfo(first.dtype).eps)
    first = first[:, :, :_PROBE_PREFIX].float()
    second = second[:, :, :_PROBE_PREFIX].float()
    return bool((first - second).norm() <= tolerance * first.norm())
