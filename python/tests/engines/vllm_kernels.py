"""Stands in for vLLM's compiled CPU operators, which its wheel lacks, with plain torch.

The scheduler, the model runner, the paged cache, the models and the connector's interface stay vLLM's own.
"""

import os

os.environ.update(VLLM_TARGET_DEVICE="cpu", TORCHDYNAMO_DISABLE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")

import torch
from vllm import _cpu_ops
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

# On x86, vLLM asks for Triton. On an unknown processor, it takes its model runner that needs none.
CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
_update_config = CpuPlatform.check_and_update_config


def _update_config_and_fork(cls, config):
    """Ranks are forked, so that they have these operators and need not import vLLM again."""
    _update_config(config)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


CpuPlatform.check_and_update_config = classmethod(_update_config_and_fork)


def pack_weights():
    """Makes linear layers hand their weights to a kernel and drop them, as they do in vLLM's CPU build."""
    _cpu_ops._supports_onednn = True
    _cpu_ops.create_onednn_mm = lambda matrix, _: matrix.clone()
    _cpu_ops.onednn_mm = lambda matrix, x, bias: torch.nn.functional.linear(x, matrix.t(), bias)


def operator(function):
    setattr(_cpu_ops, function.__name__, function)


def spans(requests, starts):
    """Yields each request's place in the batch, its slot, and the range of its tokens in the batch."""
    starts = starts.tolist()
    for place, slot in enumerate(requests.tolist()):
        yield place, slot, starts[place], starts[place + 1]


@operator
def gather_block_table_cpu(tables, out, requests, counts, rows):
    for place, slot in enumerate(requests.tolist()):
        out[place, : counts[slot]] = tables[slot, : counts[slot]]


@operator
def compute_slot_mapping_cpu(tables, out, requests, starts, positions, block_size, enabled, padding):
    out.fill_(padding)
    for _, slot, start, end in spans(requests, starts):
        at = positions[start:end]
        out[start:end] = tables[slot, at // block_size] * block_size + at % block_size


@operator
def prepare_prefill_inputs_cpu(out, next_tokens, requests, starts, tokens, prompt_lengths, computed):
    for _, slot, start, end in spans(requests, starts):
        if computed[slot] < prompt_lengths[slot]:
            out[start:end] = tokens[slot, computed[slot] : computed[slot] + end - start]


@operator
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for place, slot, start, end in spans(requests, starts):
        lengths[place] = computed[slot] + end - start
        positions[start:end] = torch.arange(computed[slot], lengths[place])


@operator
def combine_sampled_and_draft_tokens_cpu(out, requests, sampled, starts, lengths, prompt_lengths, *_):
    for place, slot, _, end in spans(requests, starts):
        if lengths[place] > prompt_lengths[slot]:
            out[end - 1] = sampled[slot]
    return starts[1 : len(requests) + 1].long() - 1


@operator
def post_update_cpu(requests, computed, last, counts, sampled, accepted, rejected, starts, tokens, lengths):
    # An early stage of a pipeline has counted its tokens already.
    if starts is None:
        starts = torch.zeros(len(requests) + 1, dtype=torch.int32)
    for place, slot, start, end in spans(requests, starts):
        if slot < 0:
            continue
        if accepted[place]:
            last[slot] = tokens[slot, lengths[slot]] = sampled[place, 0]
            lengths[slot] += 1
        computed[slot] += end - start - rejected[place]


@operator
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@operator
def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, tokens):
    following = [
        tokens[slot, computed[slot] + 1 :][: end - start] for _, slot, start, end in spans(requests, starts)
    ]
    return torch.cat(following).long()


@operator
def cpu_attn_get_scheduler_metadata(**_):
    return None


@operator
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    size = key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[: len(slots)]
    value_cache[slots // size, :, slots % size] = value[: len(slots)]


@operator
def cpu_attention_with_kv_cache(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    sliding_window,
    block_table,
    **_,
):
    size = key_cache.shape[2]
    for place, length, start, end in spans(seq_lens, query_start_loc):
        blocks = block_table[place, : -(-length // size)]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else length))
        queries = query[start:end].transpose(0, 1)[None]
        result = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        )
        output[start:end] = result[0].transpose(0, 1)
