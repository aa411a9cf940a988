"""The connector in real vLLM engines. Each result is compared with that of an engine without it."""

import itertools
import json
import os
import random
import signal
import time

import numpy as np
import pytest
from default_rig import home_in
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from support import pause
from tokenizers import Tokenizer
from vllm_engine import BLOCK, CONNECTOR, PRETRAINED, Engine

import tensorferry.testing

WIDTH, VOCABULARY = 64, 256
FRESH_SEEDS = itertools.count(1000)
# As under `vllm serve`, the scheduler and each rank have a process of their own.
RANKS = {"tensor_parallel_size": 2, "env": {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}}


def prompt(seed, length=4 * BLOCK + 5):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def write_model(folder, seed=0, nudge=None, **config):
    """Writes a tiny Llama whose tokens depend strongly on their context."""
    generator = np.random.default_rng(seed)
    weights = {"model.norm.weight": np.ones(WIDTH)}
    for name in ["model.embed_tokens", "lm_head"]:
        weights[f"{name}.weight"] = generator.normal(0, 0.3, (VOCABULARY, WIDTH))
    for layer in ["model.layers.0", "model.layers.1"]:
        for name in ["input_layernorm", "post_attention_layernorm"]:
            weights[f"{layer}.{name}.weight"] = np.ones(WIDTH)
        for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
            weights[f"{layer}.{name}_proj.weight"] = generator.normal(0, 0.2, (WIDTH, WIDTH))
    if nudge:
        weights[nudge][-1, -1] += 1
    folder.mkdir(exist_ok=True)
    save_file(
        {name: value.astype("float32") for name, value in weights.items()}, folder / "model.safetensors"
    )
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
    kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(sizes | heads | kind | config))
    return folder


def write_adapter(folder, seed):
    generator = np.random.default_rng(seed)
    name = "base_model.model.model.layers.0.self_attn.v_proj"
    shapes = {f"{name}.lora_A.weight": (8, WIDTH), f"{name}.lora_B.weight": (WIDTH, 8)}
    folder.mkdir(exist_ok=True)
    weights = {name: generator.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}')
    return ("tuned", 1, str(folder))


def run(engine, one, **options):
    """Returns a prompt's tokens and how many were loaded, once its blocks have been saved."""
    [result] = engine.generate([one], **options)
    engine.on_ranks("settle")
    return result


def tokens(engine, one, **options):
    return engine.generate([one], **options)[0][0]


def shares_again(first, second, plain):
    """Waits until the engines use the cache again, which they leave alone for a while after it fails."""
    deadline = time.monotonic() + 120
    for seed in FRESH_SEEDS:
        expected = tokens(plain, prompt(seed))
        assert run(first, prompt(seed))[0] == expected
        got, loaded = run(second, prompt(seed))
        assert got == expected
        if loaded or time.monotonic() > deadline:
            return loaded == 4 * BLOCK
        time.sleep(0.2)


@pytest.fixture(scope="module")
def pool():
    with tensorferry.testing.workers("a") as workers, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORFERRY_WORKER", "a")
        yield workers


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engines(pool, model):
    """The first has room for only 11 blocks, and computes long prompts in chunks."""
    tight = {"num_gpu_blocks_override": 12, "max_model_len": 320}
    with (
        Engine(model, max_num_batched_tokens=160, **tight, disable_log_stats=False) as first,
        Engine(model, max_model_len=320) as second,
        Engine(model, None) as plain,
    ):
        yield first, second, plain


def test_a_second_engine_loads_what_the_first_computed(pool):
    encode = Tokenizer.from_file(hf_hub_download(PRETRAINED, "tokenizer.json")).encode
    story = (
        "The ferry left the harbour at dawn, with forty passengers and a cargo of oranges. The sea was calm, and the "
        "gulls followed it as far as the lighthouse. The captain, whose name was {0}, had a parrot called {1}. "
        "At noon the wind rose, and the passengers went below to drink tea and play cards until the island came into "
        "sight. It was dark when they landed, and nobody was waiting on the quay. The captain's parrot was called"
    )
    good, bad = (encode(story.format(*names)).ids for names in [("Ingrid", "Biscuit"), ("Ingrid", "Admiral")])
    bad = encode("Once, ").ids + bad
    with Engine(PRETRAINED) as first, Engine(PRETRAINED) as second:
        with Engine(PRETRAINED, None) as plain:
            expected, unspoiled = tokens(plain, good), tokens(plain, bad)
        assert run(first, good) == (expected, 0)
        assert run(second, good) == (expected, (len(good) - 1) // BLOCK * BLOCK)

        # The comparison would notice a wrong block.
        first.on_ranks("before", "put", "spoil")
        assert run(first, bad) == (unspoiled, 0)
        got, loaded = run(second, bad)
        assert loaded >= 2 * BLOCK and got != unspoiled


def test_chunks_and_generated_tokens_are_saved_and_one_token_is_left_to_compute(engines):
    first, second, plain = engines
    start = prompt(1, 7 * BLOCK - 3)
    answer, _ = run(first, start, tokens=BLOCK + 8)
    for length, loaded in [(8 * BLOCK + 2, 8 * BLOCK), (8 * BLOCK, 7 * BLOCK), (BLOCK, 0)]:
        turn = (start + answer)[:length]
        assert run(second, turn) == (tokens(plain, turn), loaded)


def test_a_load_continues_the_engines_own_prefix(engines):
    first, second, plain = engines
    run(second, prompt(2)[: BLOCK + 1])
    run(first, prompt(2))
    assert run(second, prompt(2), forget=False) == (tokens(plain, prompt(2)), 4 * BLOCK)


def test_two_ranks_load_only_what_both_have(engines, model):
    plain = engines[2]
    with Engine(model, **RANKS) as first, Engine(model, **RANKS) as second:
        run(engines[0], prompt(3))
        assert run(first, prompt(3)) == (tokens(plain, prompt(3)), 0)
        assert run(second, prompt(3)) == (tokens(plain, prompt(3)), 4 * BLOCK)

        first.on_ranks("before", "put", "drop_on_rank_one")
        run(first, prompt(4))
        assert run(second, prompt(4)) == (tokens(plain, prompt(4)), 2 * BLOCK)

        run(first, prompt(9))
        second.on_ranks("before", "get", "drop_on_rank_one")
        assert run(second, prompt(9))[0] == tokens(plain, prompt(9))

        first.on_ranks("before", "put", "spoil")
        run(first, prompt(5))
        assert run(second, prompt(5))[0] != tokens(plain, prompt(5))


def test_the_stages_of_a_pipeline_load_their_own_layers(engines, model):
    expected = tokens(engines[2], prompt(26))
    with Engine(model, pipeline_parallel_size=2, env=RANKS["env"]) as engine:
        assert run(engine, prompt(26)) == (expected, 0)
        assert run(engine, prompt(26)) == (expected, 4 * BLOCK)


def test_eviction_takes_the_tail_of_the_oldest_prefix(pool, engines):
    first, second, plain = engines
    block_bytes = 2 * 2 * WIDTH * 4 * BLOCK
    pool.kill("a")
    pool.start("a", "--cache", str(int(10.5 * block_bytes)))
    try:
        assert shares_again(first, second, plain)
        old, new = prompt(6, 8 * BLOCK + 1), prompt(7)
        run(first, old)
        run(first, new)
        got, loaded = run(second, old)
        assert got == tokens(plain, old)
        assert 5 * BLOCK <= loaded < 8 * BLOCK
    finally:
        pool.kill("a")
        pool.start("a")
        assert shares_again(first, second, plain)


def test_blocks_that_go_between_the_lookup_and_the_load_are_computed(engines):
    first, second, plain = engines
    run(first, prompt(8))
    second.on_ranks("before", "get", "clear")
    assert run(second, prompt(8))[0] == tokens(plain, prompt(8))


@pytest.mark.parametrize("seconds", [0.5, 4], ids=["awaited", "abandoned"])
def test_a_late_save_never_stores_blocks_that_were_reused(engines, seconds):
    first, second, plain = engines
    early, late = prompt(f"early {seconds}"), prompt(f"late {seconds}", 10 * BLOCK - 9)
    first.on_ranks("before", "put", "delay", seconds)
    first.generate([early])
    assert tokens(first, late, forget=False) == tokens(plain, late)
    first.on_ranks("settle")
    assert run(second, early)[0] == tokens(plain, early)
    assert shares_again(first, second, plain)


def test_preempted_requests_resume_and_save_the_right_blocks(engines):
    first, second, plain = engines
    prompts = [prompt(seed, 2 * BLOCK + 20) for seed in (10, 11, 12)]
    expected = [got for got, _ in plain.generate(prompts, tokens=2 * BLOCK)]
    before = first.preemptions()
    assert [got for got, _ in first.generate(prompts, tokens=2 * BLOCK)] == expected
    assert first.preemptions() > before
    first.on_ranks("settle")
    turns = [start + answer for start, answer in zip(prompts, expected, strict=True)]
    assert second.generate(turns) == [(got, 4 * BLOCK) for got, _ in plain.generate(turns)]


def test_an_engine_that_dies_in_mid_save_leaves_only_whole_blocks(pool, engines, model):
    _, second, plain = engines
    with Engine(model, max_model_len=320) as doomed:
        doomed.on_ranks("before", "put", "die_while_copying")
        with pytest.raises((EOFError, ConnectionError)):
            run(doomed, prompt(13))
    assert run(second, prompt(13)) == (tokens(plain, prompt(13)), BLOCK)


@pytest.mark.parametrize("during", ["match", "get", "put"])
def test_engines_outlive_a_killed_worker_and_use_its_successor(pool, engines, during):
    first, second, plain = engines
    longer = prompt(during, 6 * BLOCK + 1)
    run(first, longer[: 4 * BLOCK + 1])
    second.on_ranks("before", during, "send_signal", pool.pid("a"), signal.SIGKILL)
    assert run(second, longer)[0] == tokens(plain, longer)
    assert run(first, longer) == (tokens(plain, longer), 0)
    pool.kill("a")
    pool.start("a")
    assert shares_again(first, second, plain)


def test_an_engine_runs_on_while_its_worker_hangs(pool, engines):
    first, second, plain = engines
    early, late = prompt(23), prompt(24, 10 * BLOCK - 9)
    pause(pool.pid("a"))
    try:
        assert tokens(first, early) == tokens(plain, early)
        # It looks nothing up for this one, and needs the blocks that are waiting to be saved.
        assert tokens(first, late, prompt_logprobs=1) == tokens(plain, late)
    finally:
        os.kill(pool.pid("a"), signal.SIGCONT)
    assert shares_again(first, second, plain)
    assert run(second, early)[0] == tokens(plain, early)


def test_two_salts_share_nothing(engines):
    first, second, plain = engines
    run(first, prompt(14), salt="ours")
    expected = tokens(plain, prompt(14))
    for salt, loaded in [("theirs", 0), (None, 0), ("ours", 4 * BLOCK)]:
        assert run(second, prompt(14), salt=salt) == (expected, loaded)


@pytest.mark.parametrize("kind", ["embeddings", "image"])
def test_keys_cover_what_tokens_do_not(engines, kind):
    """vLLM's CPU runner takes no embeddings, and the tiny model no images, so these requests are not run."""
    first, second, _ = engines
    ours = first.keys(prompt(22), **{kind: 1})
    assert len(ours) == 4
    assert second.keys(prompt(22), **{kind: 1}) == ours
    assert not set(ours) & {*second.keys(prompt(22), **{kind: 2}), *second.keys(prompt(22))}


def test_prompt_logprobs_are_computed_in_full(engines):
    first, second, plain = engines
    run(first, prompt(15))
    assert run(second, prompt(15), prompt_logprobs=1) == (tokens(plain, prompt(15)), 0)
    assert second.prompt_logprobs() == [len(prompt(15))]


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_models_are_told_apart_by_their_weights_and_not_by_their_names(pool, model, tmp_path, packed):
    with Engine(model, packed=packed) as original, Engine(write_model(tmp_path), packed=packed) as copy:
        run(original, prompt(16))
        assert run(copy, prompt(16))[1] == 4 * BLOCK
    write_model(tmp_path, nudge="model.layers.0.mlp.up_proj.weight")
    with Engine(tmp_path, packed=packed) as other:
        assert run(other, prompt(16))[1] == 0


@pytest.mark.parametrize("how", ["reload", "train"])
def test_an_engine_whose_weights_change_neither_loads_nor_saves(pool, engines, model, tmp_path, how):
    first, second, plain = engines
    known, unknown = prompt(f"known {how}"), prompt(f"unknown {how}")
    run(first, known)
    with Engine(model, max_model_len=320) as updated:
        if how == "reload":
            updated.reload_weights(write_model(tmp_path, nudge="model.layers.0.mlp.up_proj.weight"))
        else:
            updated.on_ranks("train")
        got, _ = run(updated, known)
        assert run(updated, known, salt="computed") == (got, 0)
        assert run(updated, known) == (got, 0)
        run(updated, unknown)
    assert run(second, unknown) == (tokens(plain, unknown), 0)


def test_adapters_are_told_apart_by_their_contents(pool, model, tmp_path):
    adapter = write_adapter(tmp_path, 0)
    with Engine(model, enable_lora=True) as first:
        expected, _ = run(first, prompt(17), adapter=adapter)
        base, loaded = run(first, prompt(17))
        assert base != expected and loaded == 0
        assert run(first, prompt(17), adapter=adapter) == (expected, 4 * BLOCK)

        write_adapter(tmp_path, 1)
        with Engine(model, enable_lora=True) as second:
            got, loaded = run(second, prompt(17), adapter=adapter)
            assert got != expected and loaded == 0
            # The first engine cannot tell which of the two it has loaded.
            run(first, prompt(18), adapter=adapter)
            assert run(second, prompt(18), adapter=adapter)[1] == 0
            assert run(first, prompt(17), adapter=adapter) == (expected, 0)


@pytest.mark.parametrize("layers", [["sliding"] * 2, ["sliding", "full"]], ids=["all", "mixed"])
def test_sliding_windows(pool, tmp_path, layers):
    kind = {"architectures": ["MinistralForCausalLM"], "model_type": "ministral", "head_dim": 32}
    windows = {"sliding_window": BLOCK + 8, "layer_types": [f"{layer}_attention" for layer in layers]}
    with Engine(write_model(tmp_path, **kind, **windows), max_num_batched_tokens=64) as engine:
        long = prompt(19, 6 * BLOCK + 3)
        expected, _ = run(engine, long)
        assert run(engine, long) == (expected, 6 * BLOCK)
        engine.on_ranks("before", "get", "clear")
        assert run(engine, long)[0] == expected


def test_a_recurrent_model_is_refused_by_name(pool, tmp_path):
    write_model(
        tmp_path,
        architectures=["Mamba2ForCausalLM"],
        model_type="mamba2",
        num_heads=4,
        head_dim=32,
        n_groups=1,
    )
    with (
        Engine(tmp_path, load_format="dummy") as engine,
        pytest.raises(RuntimeError, match="not support Mamba2ForCausalLM"),
    ):
        run(engine, prompt(20))


def test_a_producer_only_saves_and_into_the_cache_that_it_names(pool, model):
    producer = {**CONNECTOR, "kv_role": "kv_producer", "kv_connector_extra_config": {"cache": "ours"}}
    with Engine(model, producer) as engine:
        run(engine, prompt(21))
        assert run(engine, prompt(21))[1] == 0
        with pool.connect("a") as client:
            assert client.cache("ours").clear() == 4


def test_engines_need_no_worker_to_be_started_and_blocks_outlive_them(model, tmp_path, monkeypatch):
    with home_in(tmp_path, monkeypatch):
        with Engine(model) as first:
            expected, _ = run(first, prompt(25))
        with Engine(model) as second:
            assert run(second, prompt(25)) == (expected, 4 * BLOCK)
