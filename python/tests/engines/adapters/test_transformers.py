"""PrefixCache, on a pretrained model and on tiny random ones."""

import contextlib
import copy
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from support import WAIT_LIMIT, eventually, expect_used, pause

import tensorferry
from tensorferry.integrations import _lazy_client
from tensorferry.integrations.transformers import PrefixCache, _prefix_cache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry leaves the harbour at seven each morning. It carries forty cars, two lorries and a crate of "
    "oranges for the lighthouse keeper, whose name is Marisol Okonkwo. In winter the crossing takes nearly "
    "three hours, because the captain steers around the sandbanks. The name of the lighthouse keeper is"
)
GUIDE = Path(__file__).resolve().parents[4] / "docs/guides/transformers.md"
TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
PROMPT = torch.randint(1, 64, (1, 70), generator=torch.Generator().manual_seed(0))

# The first process saves a prompt, and is then killed.
SAVER = """
import json, os, sys, torch, transformers
from tensorferry.integrations.transformers import PrefixCache
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
prefixes, ids = PrefixCache(model), torch.tensor(json.loads(sys.argv[2]))
cache = prefixes.load(ids)
print(cache.get_seq_length())
model.generate(ids, cache=cache, max_new_tokens=1, do_sample=False)
print(prefixes.save(ids, cache), flush=True)
os.kill(os.getpid(), 9)
"""


def greedy(model, ids, cache=None):
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, cache=cache, max_new_tokens=8, do_sample=False).tolist()


def tiny(kind="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **{**TINY, **settings})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def saved(model, client, ids=PROMPT):
    """Returns a PrefixCache that has saved the prompt."""
    prefixes = PrefixCache(model, client)
    cache = prefixes.load(ids)
    greedy(model, ids, cache)
    assert prefixes.save(ids, cache) == ids.shape[1] // 16 * 16
    return prefixes


def loaded(prefixes, ids=PROMPT):
    return prefixes.load(ids).get_seq_length()


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def pretrained(folder):
    """The model, a prompt, and the tokens that it generates with no PrefixCache."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    assert 64 < ids.shape[1] < 80
    return model, ids, greedy(model, ids)


@pytest.fixture(scope="module")
def hosts(program, folder, pretrained, tmp_path_factory):
    """Clients of two hosts of a pool. Another process has saved the prompt on the first."""
    root = tmp_path_factory.mktemp("pool")
    state = ["--state", root / "state"]
    with contextlib.ExitStack() as stack:

        def start(*command, **env):
            process = stack.enter_context(subprocess.Popen([program, *command], env={**os.environ, **env}))
            stack.callback(process.kill)

        start("coordinator", "--listen", "127.0.0.1:0", "--stable-window", "0", *state)
        token = subprocess.check_output(
            [program, "token", "create", "--uses", "2", *state], text=True, timeout=WAIT_LIMIT
        )
        clients = []
        for host in "near", "far":
            up = f"up --cpu 1 --arena 64MiB --listen 127.0.0.1:0 --name-prefix {host}".split()
            start(*up, "--state", root, TENSORFERRY_JOIN=token, TENSORFERRY_DIR=root / host)
            clients.append(
                stack.enter_context(tensorferry.connect(f"{host}-cpu0", dir=root / host, wait=WAIT_LIMIT))
            )
        env = {
            **os.environ,
            "TENSORFERRY_DIR": root / "near",
            "TENSORFERRY_WORKER": "near-cpu0",
            "HF_HUB_OFFLINE": "1",
        }
        command = [sys.executable, "-c", SAVER, folder, json.dumps(pretrained[1].tolist())]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)
        assert (done.returncode, done.stdout.split()) == (-signal.SIGKILL, ["0", "64"]), done.stderr
        yield clients


def expect_equal_tokens(pretrained, prefixes):
    model, ids, expected = pretrained
    cache = prefixes.load(ids)
    assert cache.get_seq_length() == 64
    lengths = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: lengths.append(inputs[0].shape[1])
    ):
        assert greedy(model, ids, cache) == expected, "the tokens differ"
    assert lengths[0] == ids.shape[1] - 64


def test_a_second_process_generates_the_same_tokens(pretrained, hosts):
    expect_equal_tokens(pretrained, PrefixCache(pretrained[0], hosts[0]))


def test_a_second_host_generates_the_same_tokens(pretrained, hosts):
    prefixes = PrefixCache(pretrained[0], hosts[1])
    eventually(lambda: loaded(prefixes, pretrained[1]))  # The hosts learn of each other's caches in a moment.
    expect_equal_tokens(pretrained, prefixes)
    assert hosts[1].status()["bytes_pulled"] >= 64 * 30 * 2 * 3 * 64 * 4


def test_one_spoiled_entry_fails_that_comparison(pretrained, hosts, a):
    prefixes = PrefixCache(pretrained[0], a)
    keys = _prefix_cache._block_keys(prefixes._last_fingerprint, pretrained[1][0].tolist())
    with hosts[0].cache("transformers").get(keys) as entries:
        blocks = [entry.to_torch() for entry in entries]
    blocks[2] = blocks[1]
    assert a.cache("transformers").put(dict(zip(keys, blocks, strict=True))) == 4
    with pytest.raises(AssertionError, match="the tokens differ"):
        expect_equal_tokens(pretrained, prefixes)


def test_the_guide_runs(folder, a, monkeypatch, capsys):
    monkeypatch.setenv("TENSORFERRY_WORKER", "a")
    code = "".join(re.findall(r"^```python\n(.*?)^```", GUIDE.read_text(), re.DOTALL | re.MULTILINE))
    exec(code.replace(MODEL, folder), {})  # noqa: S102
    counts = re.findall(r"(\d+) tokens loaded", capsys.readouterr().out)
    assert counts[0] == "0" and int(counts[1]) >= 32


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("llama", {"dtype": "bfloat16"}),
        ("gpt2", {}),
        ("qwen3", {"head_dim": 8}),
        ("mixtral", {"num_local_experts": 4}),
        ("deepseek_v3", {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}),
    ],
)
def test_other_architectures_get_back_the_same_bytes_and_tokens(kind, settings, a):
    model = tiny(kind, **settings)
    first = transformers.DynamicCache(config=model.config)
    expected = greedy(model, PROMPT, first)
    assert PrefixCache(model, a).save(PROMPT, first) == 64
    cache = PrefixCache(copy.deepcopy(model), a).load(PROMPT)
    for ours, theirs in zip(cache.layers, first.layers, strict=True):
        assert torch.equal(ours.keys, theirs.keys[:, :, :64]) and torch.equal(
            ours.values, theirs.values[:, :, :64]
        )
    assert greedy(model, PROMPT, cache) == expected


def test_only_a_common_prefix_is_loaded_and_never_the_last_token(a):
    prefixes = saved(tiny(), a)
    assert [loaded(prefixes, PROMPT[0, :length].tolist()) for length in (0, 1, 16, 17, 64, 65)] == [
        0,
        0,
        0,
        16,
        48,
        64,
    ]
    for position, expected in (0, 0), (31, 16), (32, 32):
        other = PROMPT.clone()
        other[0, position] = 0
        assert loaded(prefixes, other) == expected
    assert loaded(prefixes, PROMPT[:, 16:]) == 0


def test_an_answer_is_saved_for_the_next_turn(a):
    model = tiny()
    prefixes = saved(model, a)
    cache = prefixes.load(PROMPT)
    answer = model.generate(PROMPT, cache=cache, max_new_tokens=26, do_sample=False)
    assert prefixes.save(answer, cache) == 80  # The last of the 96 tokens has not been through the model.
    turn = torch.cat([answer, PROMPT[:, :5]], 1)
    assert loaded(prefixes, turn) == 80
    assert greedy(model, turn, prefixes.load(turn)) == greedy(model, turn)


def test_models_with_one_config_and_different_weights_share_nothing(a):
    saved(tiny(), a)
    assert loaded(PrefixCache(tiny(), a)) == 64
    assert loaded(PrefixCache(tiny(seed=1), a)) == 0
    nearly = tiny()
    nearly.model.layers[0].mlp.up_proj.weight.data[17, 5] += 1e-3
    assert loaded(PrefixCache(nearly, a)) == 0
    assert loaded(PrefixCache(tiny(rms_norm_eps=0.1), a)) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(tiny(seed=1).state_dict()),
        lambda model: model.model.layers[0].mlp.up_proj.weight.detach()[17, 5].add_(1),
        lambda model: model.model.layers[0].mlp.up_proj.weight.data.mul_(2),
        lambda model: model.bfloat16(),
    ],
    ids=["load_state_dict", "one element", "through data", "dtype"],
)
def test_a_model_that_changes_neither_loads_nor_saves_its_old_entries(change, a):
    model = tiny()
    prefixes = saved(model, a)
    old = prefixes.load(PROMPT)
    change(model)
    assert prefixes.save(PROMPT, old) == 0
    cache = prefixes.load(PROMPT)
    assert cache.get_seq_length() == 0
    greedy(model, PROMPT, cache)
    assert prefixes.save(PROMPT, cache) == loaded(prefixes) == 64


def test_each_adapter_has_its_own_entries(a, need):
    peft = need("peft")
    lora = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny(), lora)
    model.add_adapter("other", lora)
    prefixes = saved(model.eval(), a)
    with model.disable_adapter():
        assert loaded(prefixes) == 0
    model.set_adapter("other")
    assert loaded(prefixes) == 0
    model.set_adapter("default")
    assert loaded(prefixes) == 64
    prompted = peft.get_peft_model(
        tiny(), peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    )
    with pytest.raises(tensorferry.InvalidError, match="PeftModelForCausalLM: .*for each token"):
        PrefixCache(prompted.eval(), a)


def tiny_t5():
    config = transformers.T5Config(vocab_size=64, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


def tiny_llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=transformers.LlamaConfig(**TINY))
    return transformers.LlavaForConditionalGeneration(config)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: tiny("mistral", sliding_window=8), "MistralForCausalLM: layer 0 has a sliding window"),
        (lambda: tiny("gemma2", head_dim=8), "Gemma2ForCausalLM: layer 0 has a sliding window"),
        (lambda: tiny("mamba"), "MambaForCausalLM: layer 0 keeps a LinearAttentionLayer"),
        (lambda: tiny("lfm2", layer_types=["full_attention", "conv"]), "Lfm2ForCausalLM: layer 1 keeps"),
        (lambda: tiny("rwkv"), "RwkvForCausalLM: it returns no cache"),
        (
            lambda: tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
            "LlamaForCausalLM: its rotary",
        ),
        (lambda: tiny(is_causal=False), "LlamaForCausalLM: .*it is not causal"),
        (lambda: tiny("gpt2").train(), r"GPT2LMHeadModel: .*call eval\(\)"),
        (lambda: tiny(use_cache=False), "LlamaForCausalLM: its generation_config has use_cache=False"),
        (lambda: tiny().model, "LlamaModel: it is not a model of transformers that generates"),
        (tiny_t5, "T5ForConditionalGeneration: .*encoder"),
        (tiny_llava, "LlavaForConditionalGeneration: it takes inputs other than text"),
    ],
)
def test_a_model_whose_cache_cannot_be_reused_is_refused_by_name(make, message):
    model = make()
    with pytest.raises(tensorferry.InvalidError, match=message):
        PrefixCache(model)


def test_what_does_not_belong_together_is_not_saved(a):
    model = tiny()
    prefixes = PrefixCache(model, a)
    cache = prefixes.load(PROMPT)
    assert prefixes.save(PROMPT, cache) == 0
    greedy(model, PROMPT, cache)
    batch = transformers.DynamicCache()
    greedy(model, PROMPT.repeat(2, 1), batch)
    for ids, given, message in [
        (PROMPT.flip(1), cache, "loaded for other input_ids"),
        (PROMPT.repeat(2, 1), batch, r"one sequence, but its shape is \(2, 70\)"),
        (PROMPT, batch, "for one sequence this model makes"),
        (PROMPT, None, "not a DynamicCache"),
        (PROMPT.float(), cache, "must be integers"),
        ("text", cache, "token ids"),
    ]:
        with pytest.raises(tensorferry.InvalidError, match=message):
            prefixes.save(ids, given)
    expect_used(a, 0)


def test_a_lost_worker_is_a_miss_until_it_is_back(pool, monkeypatch, caplog):
    monkeypatch.setenv("TENSORFERRY_WORKER", "a")
    model = tiny()
    assert loaded(PrefixCache(model)) == 0
    assert "PrefixCache could not load a prefix" in caplog.text
    pool.start("a")
    prefixes = saved(model, None)
    pool.kill("a")
    cache = prefixes.load(PROMPT)
    assert cache.get_seq_length() == 0
    assert greedy(model, PROMPT, cache) == greedy(model, PROMPT)
    assert prefixes.save(PROMPT, cache) == 0
    pool.start("a")
    eventually(lambda: prefixes.save(PROMPT, cache) == 64)
    assert loaded(prefixes) == 64


def test_a_worker_that_hangs_is_a_miss(pool, a, monkeypatch):
    prefixes = saved(tiny(), a)
    cache = prefixes.load(PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr(_prefix_cache, "TIMEOUT", 0.05)
        pause(pool.pid("a"))
        eventually(lambda: loaded(prefixes) == 0)
        assert prefixes.save(PROMPT, cache) == 0
    os.kill(pool.pid("a"), signal.SIGCONT)
    eventually(lambda: loaded(prefixes) == 64)


def test_a_slow_failure_pauses_the_attempts_for_as_long(a, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(_lazy_client, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def hang(client):
        now[0] += 10
        raise tensorferry.Timeout("timed out")

    client = _lazy_client.LazyClient("test", client=a)
    assert client.attempt("wait", hang, "miss") == "miss"
    assert client.attempt("ask", lambda client: "hit", "miss") == "miss"
    now[0] += 10
    assert client.attempt("ask", lambda client: "hit", "miss") == "hit"


def test_a_small_cache_keeps_the_head_and_nothing_stays_held(pool):
    pool.start("a", "--cache", "256KiB")
    model, ids = tiny(head_dim=64), PROMPT.repeat(1, 4)
    with pool.connect("a") as a:
        prefixes = PrefixCache(model, a)
        cache = prefixes.load(ids)
        expected = greedy(model, ids, cache)
        kept = prefixes.save(ids, cache)
        assert 0 < kept <= 128
        assert prefixes.save(ids, cache) == loaded(prefixes, ids) >= kept
        assert greedy(model, ids, prefixes.load(ids)) == expected
        a.cache("transformers").clear()
        expect_used(a, 0)
