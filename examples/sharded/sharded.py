"""The nodes of graph.yaml. With --check, it runs the graph and compares it with one process."""

import sys
import tempfile
from pathlib import Path
from subprocess import run
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import tensorferry
from tensorferry import Task

WIDTH, HIDDEN = 64, 256


def layers(device: Any) -> tuple[torch.nn.Linear, torch.nn.Linear]:
    torch.manual_seed(3)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    return torch.nn.Linear(WIDTH, HIDDEN).to(device), torch.nn.Linear(HIDDEN, WIDTH, bias=False).to(device)


def serve() -> None:
    runner = tensorferry.Runner(device="auto")
    first, second = layers(runner.device)

    @runner.node
    def up(batch: list[Task]) -> Any:
        rank, ranks = batch[0].rank, batch[0].ranks
        weight, bias = first.weight.chunk(ranks)[rank], first.bias.chunk(ranks)[rank]
        print(f"up: rank {rank} on worker {runner.client.worker} has a batch of {len(batch)}", flush=True)
        return [None if task.failed else {"hidden": (task["x"] @ weight.T + bias).relu()} for task in batch]

    @runner.node
    def down(batch: list[Task]) -> Any:
        weight = second.weight.chunk(batch[0].ranks, dim=1)[batch[0].rank]
        return [None if task.failed else {"partial": (task["hidden"] @ weight.T)[None]} for task in batch]

    runner.serve()


def check() -> None:
    first, second = layers("cpu")
    inputs = [torch.randn(5 + i, WIDTH) for i in range(4)]
    with tempfile.TemporaryDirectory() as folder:
        command = ["tensorferry", "graph", "run", str(Path(__file__).with_name("graph.yaml"))]
        for i, x in enumerate(inputs):
            save_file({"x": x}, f"{folder}/in{i}")
            command += ["--input", f"{folder}/in{i}", "-o", f"{folder}/out{i}"]
        run(command, check=True)
        for i, x in enumerate(inputs):
            terms = load_file(f"{folder}/out{i}")["partial"]
            torch.testing.assert_close(terms.sum(0), second(first(x).relu()))
            print(f"request {i}: the sum of {len(terms)} terms equals the one-process run")


if __name__ == "__main__":
    check() if sys.argv[1:] == ["--check"] else serve()
