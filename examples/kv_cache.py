"""A prefill process hands blocks of its paged KV cache to a decode process, by request id."""

import multiprocessing

import torch

import tensorferry
import tensorferry.testing
from tensorferry import Blocks

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
LAYERS, BLOCKS, BLOCK = 4, 32, (16, 4, 32)  # a block is tokens x heads x head size

# Where each side's allocator put each request. The two need not agree.
PREFILL_BLOCKS = {"r1": [3, 17, 4], "r2": [17, 9], "r3": [0, 3, 31, 8, 9]}
DECODE_BLOCKS = {"r3": [1, 2, 20, 11, 30], "r1": [7, 0, 21], "r2": [12, 5]}


def make_cache() -> dict[str, torch.Tensor]:
    """Each layer is (key or value, block, token, head, head size), so blocks lie along dim 1."""
    shape = (2, BLOCKS, *BLOCK)
    return {f"layer.{i}": torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE) for i in range(LAYERS)}


def attention(request: str) -> torch.Tensor:
    """Stands in for the model: the keys and values of a request, in every layer."""
    generator = torch.Generator().manual_seed(int(request[1:]))
    shape = (LAYERS, 2, len(PREFILL_BLOCKS[request]), *BLOCK)
    return torch.randn(shape, generator=generator).to(DEVICE, torch.bfloat16)


def prefill() -> None:
    cache = make_cache()
    with tensorferry.connect("prefill") as client:
        for request, ids in PREFILL_BLOCKS.items():
            for layer, values in zip(cache.values(), attention(request), strict=True):
                layer[:, ids] = values
            # Once this returns, the next request may take the blocks. The ttl frees what nobody fetches.
            client.publish(
                request, {name: Blocks(layer, ids, dim=1) for name, layer in cache.items()}, ttl=120
            )


def decode() -> None:
    cache = make_cache()
    with tensorferry.connect("decode") as client:
        for request, ids in DECODE_BLOCKS.items():
            with client.fetch(f"prefill/{request}", wait=True, timeout=120) as p:
                p.copy_into({name: Blocks(layer, ids, dim=1) for name, layer in cache.items()})
            client.drop(f"prefill/{request}")

    for request, ids in DECODE_BLOCKS.items():
        assert torch.equal(torch.stack([layer[:, ids] for layer in cache.values()]), attention(request))
        print(f"{request}: blocks {PREFILL_BLOCKS[request]} arrived in blocks {ids} on {DEVICE}")


if __name__ == "__main__":
    with tensorferry.testing.workers("prefill", "decode", flags=["--device", DEVICE]):
        producer = multiprocessing.get_context("spawn").Process(target=prefill, daemon=True)
        producer.start()
        decode()
        producer.join()
