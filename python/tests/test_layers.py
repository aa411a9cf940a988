"""Nodes that are split by layers."""

import concurrent.futures
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import WAIT_LIMIT

import tensorferry
from tensorferry import Layers

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/layers/layers.py"

GRAPH = """
name: g
inputs: [x]
walks:
  main: [{loop: l, max: 2, body: [{node: model, layers: %d, inputs: [x], outputs: {x: [model, client]}}]}]
placement: [{nodes: model, workers: a}]
"""


def test_a_language_model_on_three_workers_gives_the_tokens_of_one_process(program, need, torch, monkeypatch):
    need("transformers")
    monkeypatch.setenv("PATH", str(Path(program).parent), prepend=":")
    command = [sys.executable, EXAMPLE, "--check"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    mapped = re.findall(r"(\w+) maps (\d+) MiB for layers (\d+) to (\d+)", done.stdout)
    stages = {name: (int(last) - int(first) + 1, int(size)) for name, size, first, last in mapped}
    # A layer has 6.75 MiB, and the two ends also have the embedding's 54 MiB.
    assert stages == {"large": (15, 155), "medium": (10, 67), "small": (5, 87)}
    assert "Paris" in done.stdout and done.stdout.endswith("tokens equal the one-process run.\n")


class Loaded:
    def __init__(self, layers):
        self.layers = layers


def test_a_replacement_loads_its_layers_and_the_old_ones_go_with_their_last_request(pool, a, tmp_path):
    runner = tensorferry.Runner("g", "a", dir=pool.dir)
    loads, alive, released = [], weakref.WeakSet(), []

    def load(layers):
        loads.append(layers)
        if layers.total == 9:
            raise MemoryError("no room")
        alive.add(loaded := Loaded(layers))
        return loaded

    @runner.node(load=load)
    def model(batch):
        for task in batch:
            if task.params == b"hold" and task.loops["l"] == 1 and not released:
                task.not_yet()
        live = sorted(one.layers.total for one in alive)
        return [{"x": np.array([task.layers.stop, task.loaded.layers.stop, *live])} for task in batch]

    def deploy(layers):
        (tmp_path / "g.yaml").write_text(GRAPH % layers)
        a.deploy(tmp_path / "g.yaml", replace=True)

    def submit(params=b""):
        return (out.tensor.tolist() for out in a.submit("g", {"x": 0}, params=params, timeout=WAIT_LIMIT))

    with concurrent.futures.ThreadPoolExecutor(1) as threads, runner.client:
        served = threads.submit(runner.serve)
        try:
            deploy(4)
            held = submit(b"hold")
            assert next(held) == [4, 4, 4]
            deploy(6)
            assert list(submit()) == [[6, 6, 4, 6]] * 2
            released.append(True)
            assert [step[:2] for step in held] == [[4, 4]]
            assert list(submit())[-1] == [6, 6, 6]
            assert loads == [Layers(0, 4, 4), Layers(0, 6, 6)]
            deploy(9)
            with pytest.raises(tensorferry.Error, match="MemoryError: no room"):
                list(submit())
        finally:
            runner.stop()
        served.result()
