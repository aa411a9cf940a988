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

VOCABULARY, WIDTH, END = 256, 64, 78
MOST_TOKENS, WINDOW, STRIDE, SAMPLES = 400, 28, 7, 80


class Language(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.cell = torch.nn.GRUCell(WIDTH, WIDTH)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)
        self.noise = torch.nn.Embedding(MOST_TOKENS + 1, VOCABULARY)  # stands in for sampling

    def forward(self, tokens: torch.Tensor, states: torch.Tensor, steps: list[int]) -> Any:
        states = self.cell(self.embed(tokens), states)
        return (12 * self.head(states) + self.noise.weight[steps]).argmax(-1), states

    def prefill(self, prompt: torch.Tensor) -> dict[str, torch.Tensor]:
        state = self.head.weight.new_zeros(1, WIDTH)
        for word in prompt:
            token, state = self(word[None], state, [0])
        return {"token": token[0], "state": state[0]}


class Vocoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.mix = torch.nn.Conv1d(WIDTH, WIDTH, 7, padding=3)
        self.up = torch.nn.ConvTranspose1d(WIDTH, 1, SAMPLES, stride=SAMPLES)

    def forward(self, codes: torch.Tensor, overlap: int) -> Any:
        """The codes that were in the last window are only context."""
        return self.up(self.mix(self.embed(codes).T).tanh())[0, overlap * SAMPLES :]


def models(device: Any) -> tuple[Language, Vocoder]:
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    # In doubles, no token depends on how the requests were batched.
    return Language().double().to(device), Vocoder().double().to(device)


def serve() -> None:
    runner = tensorferry.Runner(device="auto")
    language, sound = models(runner.device)

    @runner.node
    def prefill(batch: list[Task]) -> Any:
        return [language.prefill(task["prompt"]) for task in batch]

    @runner.node(max_batch=32)
    def decode(batch: list[Task]) -> Any:
        tokens, states = (torch.stack([task[name] for task in batch]) for name in ("token", "state"))
        tokens, states = language(tokens, states, [task.loops["tokens"] + 1 for task in batch])
        for task, token in zip(batch, tokens.tolist(), strict=True):
            if token == END:
                task.stop("tokens")
        return [{"token": token, "state": state} for token, state in zip(tokens, states, strict=True)]

    @runner.node
    def vocoder(batch: list[Task]) -> Any:
        chunks = [(task["codes"], task.overlap("codes")) for task in batch]
        return [None if codes is None else {"audio": sound(codes, overlap)} for codes, overlap in chunks]

    runner.serve()


def in_one_process(prompt: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    language, sound = models("cpu")
    first = language.prefill(prompt)
    tokens, state = [first["token"][None]], first["state"][None]
    while len(tokens) <= MOST_TOKENS and (len(tokens) == 1 or tokens[-1] != END):
        token, state = language(tokens[-1], state, [len(tokens)])
        tokens.append(token)
    codes, audio, start = torch.cat(tokens), [], 0
    while True:
        window = codes[start : start + WINDOW]
        audio.append(sound(window, WINDOW - STRIDE if start else 0))
        if len(window) < WINDOW:
            return codes, torch.cat(audio)
        start += STRIDE


def check() -> None:
    prompts = [torch.arange(3 + i) * (7 + i) % VOCABULARY for i in range(3)]
    with tempfile.TemporaryDirectory() as folder:
        command = ["tensorferry", "graph", "run", str(Path(__file__).with_name("graph.yaml")), "--timings"]
        for i, prompt in enumerate(prompts):
            save_file({"prompt": prompt}, f"{folder}/in{i}")
            command += ["--input", f"{folder}/in{i}", "-o", f"{folder}/out{i}"]
        run(command, check=True)
        for i, prompt in enumerate(prompts):
            got, (codes, audio) = load_file(f"{folder}/out{i}"), in_one_process(prompt)
            assert [int(got.pop(f"token.{n}")) for n in range(len(codes))] == codes.tolist()
            torch.testing.assert_close(torch.cat([got[f"audio.{n}"] for n in range(len(got))]), audio)
            print(f"request {i}: {len(codes)} tokens and {len(audio)} samples equal the one-process run")


if __name__ == "__main__":
    check() if sys.argv[1:] == ["--check"] else serve()
