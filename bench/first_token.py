"""Times vLLM's first token for a prompt of 1,000 tokens, computed and loaded through each connector.

Run it with `make bench-vllm`. LMCache takes part if it can be imported.
"""

import importlib.util
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import Any

from vllm_engine import BLOCK, CONNECTOR, PRETRAINED, Engine

import tensorferry.testing

PROMPT = random.Random(0).choices(range(1000, 40000), k=1000)
ROUNDS = 25
COMPUTED_ROUNDS = 3
LMCACHE_PORT = 5555


def connector(name: str, options: dict[str, Any]) -> dict[str, Any]:
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": options}


def lmcache_connector(mode: str) -> dict[str, Any]:
    options = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.mp_transfer_mode": mode}
    return connector("LMCacheMPConnector", options) | {"kv_connector_module_path": "vllm_lmcache"}


def start_lmcache(stack: ExitStack) -> None:
    """Starts LMCache's server. Its chunks are one block long, so that it loads as many tokens as the others."""
    flags = (
        f"--host 127.0.0.1 --port {LMCACHE_PORT} --chunk-size {BLOCK} --l1-size-gb 1 --eviction-policy LRU"
    )
    flags += " --supported-transfer-mode auto"
    server = stack.enter_context(
        subprocess.Popen([sys.executable, "-m", "lmcache.v1.multiprocess.server", *flags.split()])
    )
    stack.callback(server.terminate)
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", LMCACHE_PORT)) == 0:
                return
        time.sleep(0.1)
    raise SystemExit("LMCache's server did not start")


def measure(engines: dict[str, Any]) -> None:
    _, expected, _ = engines["computing"].time_to_first_token(PROMPT)
    for engine in list(engines.values())[1:]:
        engine.time_to_first_token(PROMPT)
        time.sleep(1)  # Saves end in the background.
        engine.time_to_first_token(PROMPT)

    seconds: dict[str, list[float]] = {name: [] for name in engines}
    loaded = {}
    for number in range(ROUNDS):
        for name, engine in engines.items():
            if name == "computing" and number >= COMPUTED_ROUNDS:
                continue
            taken, tokens, loaded[name] = engine.time_to_first_token(PROMPT)
            if tokens != expected:
                raise SystemExit(f"{name} gave the token {tokens}, and not {expected}")
            seconds[name].append(taken)

    ours = statistics.median(seconds["tensorferry"])
    print("| Prompt | Tokens loaded | Median, ms | Least, ms | Times tensorferry's |\n|---|---|---|---|---|")
    for name, times in seconds.items():
        median = statistics.median(times)
        print(
            f"| {name} | {loaded[name]} | {median * 1e3:.0f} | {min(times) * 1e3:.0f} | {median / ours:.2f} |"
        )


def main() -> None:
    os.environ.update(TENSORFERRY_WORKER="a", LMCACHE_TRACK_USAGE="false", LMCACHE_LOG_LEVEL="WARNING")
    with ExitStack() as stack:
        stack.enter_context(tensorferry.testing.workers("a", arena="1GiB"))
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        connectors = {
            "computing": None,
            "tensorferry": CONNECTOR,
            "ExampleConnector": connector("ExampleConnector", {"shared_storage_path": folder}),
        }
        if importlib.util.find_spec("lmcache"):
            start_lmcache(stack)
            for mode in ("engine_driven", "lmcache_driven"):
                connectors[f"LMCache, {mode}"] = lmcache_connector(mode)
        sizes = {"max_model_len": 1024, "kv_cache_memory_bytes": 128 << 20}
        measure(
            {name: stack.enter_context(Engine(PRETRAINED, one, **sizes)) for name, one in connectors.items()}
        )


if __name__ == "__main__":
    main()
