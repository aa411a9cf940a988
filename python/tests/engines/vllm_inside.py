"""What runs in an engine's process. Importing this takes most of the time that an engine needs to start."""

import gc
import importlib
import os
import time

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")
# An engine sends functions to its ranks only if it is allowed to.
os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
kernels = importlib.import_module("vllm_kernels")

import torch
import vllm
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request
from vllm_engine import BLOCK

import tensorferry
from tensorferry.integrations.vllm import _link

for module in [
    "entrypoints.llm",
    "v1.worker.cpu_worker",
    "v1.worker.cpu.standalone_model_runner",
    "model_executor.models.transformers",
]:
    importlib.import_module(f"vllm.{module}")
# The tests need not wait long for the connector to try a failed worker again.
_link._LONGEST_PAUSE = 0.1
# vLLM collects garbage several times as it starts.
gc.freeze()


class Inside:
    def __init__(self, options):
        if options.pop("packed", False):
            kernels.pack_weights()
        defaults = {
            "dtype": "float32",
            "enforce_eager": True,
            "skip_tokenizer_init": True,
            "max_model_len": 512,
            "max_num_seqs": 8,
            "block_size": BLOCK,
            "kv_cache_memory_bytes": 64 << 20,
            "kernel_config": {"enable_jit_warmup": False},
            "compilation_config": {"custom_ops": ["none"]},
        }
        self.llm = vllm.LLM(**defaults | options)

    def generate(self, prompts, tokens=8, salt=None, adapter=None, forget=True, **sampling):
        """Returns each prompt's greedy tokens, and how many of its own were not computed."""
        if forget:
            assert self.llm.reset_prefix_cache()
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        if salt:
            inputs = [{**one, "cache_salt": salt} for one in inputs]
        settings = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **sampling)
        self.outputs = self.llm.generate(
            inputs, settings, use_tqdm=False, lora_request=adapter and LoRARequest(*adapter)
        )
        return [(list(output.outputs[0].token_ids), output.num_cached_tokens) for output in self.outputs]

    def time_to_first_token(self, prompt):
        # Some connectors keep a request's blocks until a later step.
        while not self.llm.reset_prefix_cache():
            self.llm.llm_engine.step()
            time.sleep(0.01)
        start = time.perf_counter()
        [(tokens, cached)] = self.generate([prompt], tokens=1, forget=False)
        return time.perf_counter() - start, tokens, cached

    def keys(self, prompt, embeddings=None, image=None):
        """Returns the keys of a request with constant embeddings, or with an image that has a given hash."""
        core = self.llm.llm_engine.engine_core.engine_core
        request = Request(
            "not run",
            prompt,
            vllm.SamplingParams(),
            None,
            prompt_embeds=embeddings and torch.full((len(prompt), 64), float(embeddings)),
            mm_features=image and [MultiModalFeatureSpec(None, "image", str(image), PlaceholderRange(3, 5))],
            block_hasher=core.request_block_hasher,
        )
        planner = core.scheduler.connector._planner
        keys = planner._keys(planner._progress(request))
        planner.finished(request)
        return keys

    def prompt_logprobs(self):
        return [len(output.prompt_logprobs) for output in self.outputs]

    def on_ranks(self, name, *arguments):
        """Runs a function of this module in each rank."""
        return self.llm.collective_rpc(globals()[name], args=arguments)

    def reload_weights(self, path):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})

    def preemptions(self):
        return sum(m.value for m in self.llm.get_metrics() if m.name == "vllm:num_preemptions")


def mover():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return get_kv_transfer_group()._mover


def settle(worker):
    """Waits for the saves."""
    mover()._saves.link.submit(lambda cache: None).result()


def before(worker, method, action, *arguments):
    """Runs a function of this module once, ahead of the next call of one of the cache's methods."""
    original = getattr(tensorferry.Cache, method)

    def replacement(cache, *given, **options):
        setattr(tensorferry.Cache, method, original)
        return globals()[action](
            lambda *other: original(cache, *(other or given), **options), cache, given[0], *arguments
        )

    setattr(tensorferry.Cache, method, replacement)


def spoil(call, cache, entries):
    """Puts zeros in place of the second block."""
    key = list(entries)[1]
    return call({**entries, key: {name: torch.zeros_like(value) for name, value in entries[key].items()}})


def drop_on_rank_one(call, cache, blocks):
    """Leaves all but two blocks out of the second rank's put or get."""
    if mover()._rank == (0, 0):
        return call()
    return call(dict(list(blocks.items())[:2]) if isinstance(blocks, dict) else blocks[:2])


def clear(call, cache, _):
    cache.clear()
    return call()


def send_signal(call, cache, _, pid, number):
    os.kill(pid, number)
    return call()


def delay(call, cache, _, seconds):
    time.sleep(seconds)
    return call()


def die_while_copying(call, cache, entries):
    """Puts one block, and crashes in the middle of copying the others, on memory that is gone."""
    import mmap
    import tempfile

    first, *_, last = entries
    call({first: entries[first]})
    [(name, value)] = entries[last].items()
    with tempfile.TemporaryFile() as file:
        file.truncate(value.numel())
        gone = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8).view(value.shape)
        file.truncate(0)
        return call({**entries, last: {name: gone}})


def train(worker):
    """Changes the weights as a trainer would, without telling vLLM."""
    for value in worker.get_model().parameters():
        value.data.mul_(1.5)
