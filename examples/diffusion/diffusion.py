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

STEPS, PATCHES, WIDTH = 49, 4096, 64


class Denoiser(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time = torch.nn.Embedding(STEPS, WIDTH)
        self.layers = torch.nn.Sequential(
            torch.nn.LayerNorm(WIDTH),
            torch.nn.Linear(WIDTH, WIDTH),
            torch.nn.SiLU(),
            torch.nn.Linear(WIDTH, WIDTH),
        )

    def forward(self, latents: torch.Tensor, step: int, condition: torch.Tensor | float = 0.0) -> Any:
        return self.layers(latents.float() + self.time.weight[step] + condition).bfloat16()


def guide(
    latents: torch.Tensor, plain: torch.Tensor, text: torch.Tensor, image: torch.Tensor
) -> torch.Tensor:
    return latents - (plain + 4 * (text - plain) + 1.5 * (image - plain)) / STEPS


def model(device: Any) -> Denoiser:
    torch.manual_seed(2)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    return Denoiser().to(device)


def serve() -> None:
    runner = tensorferry.Runner(device="auto")
    denoise = model(runner.device)

    @runner.node
    def plain(batch: list[Task]) -> Any:
        return [{"noise": denoise(task["latents"], task.loops["steps"])} for task in batch]

    @runner.node
    def with_text(batch: list[Task]) -> Any:
        return [{"noise": denoise(task["latents"], task.loops["steps"], task["text"])} for task in batch]

    @runner.node
    def with_image(batch: list[Task]) -> Any:
        return [{"noise": denoise(task["latents"], task.loops["steps"], task["image"])} for task in batch]

    @runner.node
    def combine(batch: list[Task]) -> Any:
        return [{"latents": guide(t["latents"], t["plain"], t["with_text"], t["with_image"])} for t in batch]

    runner.serve()


def check() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    denoise = model(device)
    inputs = {
        "latents": torch.randn(PATCHES, WIDTH).bfloat16(),
        "text": torch.randn(WIDTH),
        "image": torch.randn(WIDTH),
    }
    with tempfile.TemporaryDirectory() as folder:
        save_file(inputs, f"{folder}/in")
        graph = str(Path(__file__).with_name("graph.yaml"))
        run(
            [
                "tensorferry",
                "graph",
                "run",
                graph,
                "--input",
                f"{folder}/in",
                "-o",
                f"{folder}/out",
                "--timings",
            ],
            check=True,
        )
        got = load_file(f"{folder}/out")["latents"].clone()
    latents, text, image = (tensor.to(device) for tensor in inputs.values())
    for step in range(STEPS):
        latents = guide(
            latents, denoise(latents, step), denoise(latents, step, text), denoise(latents, step, image)
        )
    assert torch.equal(got, latents.cpu())
    print(f"after {STEPS} iterations, the latents {got.dtype} {list(got.shape)} equal the one-process run")


if __name__ == "__main__":
    check() if sys.argv[1:] == ["--check"] else serve()
