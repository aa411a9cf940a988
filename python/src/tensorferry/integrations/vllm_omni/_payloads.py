"""Payloads in vLLM-Omni's own encoding, but with their tensors beside it, so that those are not serialised.

Stages rely on that encoding: a struct, for example, must arrive as a dict.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from vllm_omni.distributed.omni_connectors.utils.serialization import OmniMsgpackDecoder, OmniMsgpackEncoder


class _Encoder(OmniMsgpackEncoder):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Any] = []

    def _encode_tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        self.tensors.append(tensor.detach().cpu().as_subclass(torch.Tensor).contiguous())
        return {"__tensor__": True, "number": len(self.tensors) - 1}

    def _encode_ndarray(self, array: Any) -> dict[str, Any]:
        self.tensors.append(np.asarray(array, order="C"))
        return {"__ndarray__": True, "number": len(self.tensors) - 1}


class _Decoder(OmniMsgpackDecoder):  # type: ignore[misc]
    def __init__(self, tensors: list[Any]) -> None:
        super().__init__()
        self._tensors = tensors

    def _decode_tensor(self, fields: dict[str, Any]) -> Any:
        return self._tensors[fields["number"]] if "number" in fields else super()._decode_tensor(fields)

    def _decode_ndarray(self, fields: dict[str, Any]) -> Any:
        return self._tensors[fields["number"]] if "number" in fields else super()._decode_ndarray(fields)


def encode(payload: Any) -> list[Any]:
    """Returns the payload's structure as an array of bytes, followed by its tensors."""
    encoder = _Encoder()
    structure = encoder.encode(payload)
    parts = [np.frombuffer(structure, np.uint8), *encoder.tensors]
    encoder.tensors.clear()  # The encoder is in a reference cycle, which must not keep the tensors.
    return parts


def decode(parts: list[Any]) -> Any:
    return _Decoder(parts[1:]).decode(memoryview(parts[0]))


def size_of(parts: list[Any]) -> int:
    return sum(part.nbytes for part in parts)
