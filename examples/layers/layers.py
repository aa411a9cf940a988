"""A language model whose layers a pool splits over three workers, with the tokens of one process."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers  # type: ignore[import-not-found,unused-ignore]
from huggingface_hub import snapshot_download  # type: ignore[import-not-found,unused-ignore]

import tensorferry
from tensorferry import Layers, Task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRAPH = Path(__file__).with_name("graph.yaml")
MEMORY = {"small": "100MiB", "medium": "200MiB", "large": "300MiB"}  # by worker
MAX_TOKENS = 32  # as in the graph's loop
library: Any = transformers


class Stage:
    """Some layers of the model. The first stage also embeds the tokens, and the last chooses the next one."""

    def __init__(self, weights: tensorferry.Weights, layers: Layers, device: Any) -> None:
        self.is_first = layers.start == 0
        self.is_last = layers.stop == layers.total
        self.config = library.AutoConfig.for_model(**json.loads(weights.files["config.json"]))
        self.config.num_hidden_layers = layers.stop - layers.start
        with torch.device("meta"):  # so that no parameter is allocated
            self.model = library.AutoModel.from_config(self.config).eval()
        self.model.rotary_emb = type(self.model.rotary_emb)(self.config)  # it is computed, and not stored
        if not self.is_last:
            self.model.norm = torch.nn.Identity()
        if not self.is_first and not self.is_last:  # the last stage's output layer is the embedding too
            self.model.embed_tokens = None
        views = {name: weights.torch_view(stored_name(name, layers)) for name in self.model.state_dict()}
        self.model.load_state_dict(views, assign=True)
        self.model.to(device)
        self.bytes = sum(view.nbytes for view in views.values())

    def run(self, task: Task, cache: Any) -> dict[str, torch.Tensor]:
        given = {"input_ids": task["tokens"]} if self.is_first else {"inputs_embeds": task["hidden"]}
        hidden = self.model(**given, cache=cache, use_cache=True).last_hidden_state
        if not self.is_last:
            return {"hidden": hidden}
        token = torch.nn.functional.linear(hidden[:, -1:], self.model.embed_tokens.weight).argmax(-1)
        if token == self.config.eos_token_id:
            task.stop()
        return {"tokens": token}


def stored_name(name: str, layers: Layers) -> str:
    """Returns the checkpoint's name for a parameter of a stage, which numbers its layers from zero."""
    if not name.startswith("layers."):
        return f"model.{name}"
    _, number, rest = name.split(".", 2)
    return f"model.layers.{layers.start + int(number)}.{rest}"


def serve(digest: str) -> None:
    runner = tensorferry.Runner(device="auto")
    caches: dict[str, Any] = {}  # each request's keys and values, for this stage's layers

    def load(layers: Layers) -> Stage:
        with runner.client.weights(digest) as weights:
            stage = Stage(weights, layers, runner.device)
        own = f"layers {layers.start} to {layers.stop - 1}"
        print(f"{runner.client.worker} maps {stage.bytes >> 20} MiB for {own}\n", end="", flush=True)
        return stage

    @runner.node(load=load)
    def model(batch: list[Task]) -> Any:
        stage = batch[0].loaded
        for task in batch:
            if task.id not in caches:
                caches[task.id] = library.DynamicCache(config=stage.config)
        return [stage.run(task, caches[task.id]) for task in batch]

    runner.gone(lambda request: caches.pop(request, None))
    runner.serve()


@contextlib.contextmanager
def running(*command: Any, **env: str) -> Iterator[None]:
    with subprocess.Popen(command, env={**os.environ, **env}) as process:
        try:
            yield
        finally:
            process.kill()


def print_plan(state: list[str]) -> None:
    """Prints the pool's choice, once it knows all the workers."""
    command = ["tensorferry", "graph", "plan", str(GRAPH), *state]
    for _ in range(300):
        plan = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if plan.returncode == 0:
            print(plan.stdout, end="", flush=True)
            return
        time.sleep(0.1)
    sys.exit(plan.stdout)


def generate_in_pool(checkpoint: str, prompt: torch.Tensor) -> list[int]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["TENSORFERRY_DIR"] = f"{folder}/run"
        state, listen = ["--state", f"{folder}/state"], ["--listen", "127.0.0.1:0"]
        stack.enter_context(running("tensorferry", "coordinator", "--stable-window", "0", *state, *listen))
        token = subprocess.check_output(["tensorferry", "token", "create", "--uses", "3", *state], text=True)
        for name, memory in MEMORY.items():
            worker = ["tensorferry", "worker", "--name", name, "--memory", memory, "--first-segment", "16MiB"]
            stack.enter_context(running(*worker, *listen, "--log-level", "warn", TENSORFERRY_JOIN=token))
        for name in MEMORY:
            client = stack.enter_context(tensorferry.connect(name, wait=60))
        digest = client.put_weights(checkpoint)
        print_plan(state)
        for name in MEMORY:
            runner = [sys.executable, __file__, "--serve", digest]
            stack.enter_context(running(*runner, TENSORFERRY_GRAPH="layers", TENSORFERRY_WORKER=name))
        client.deploy(GRAPH)
        outputs = client.submit("layers", {"tokens": prompt}, timeout=240)
        return [int(output.tensor.item()) for output in outputs]


def generate_alone(checkpoint: str, prompt: torch.Tensor) -> list[int]:
    model = library.AutoModelForCausalLM.from_pretrained(checkpoint)
    model.to("cuda:0" if torch.cuda.is_available() else "cpu")
    tokens = model.generate(prompt.to(model.device), do_sample=False, max_new_tokens=MAX_TOKENS)
    return list(tokens[0, prompt.shape[1] :].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="What is the capital of France, and what is it known for?")
    parser.add_argument("--check", action="store_true", help="compare with the tokens of one process")
    parser.add_argument("--serve", metavar="HASH", help="be a runner, with the weights of that hash")
    arguments = parser.parse_args()
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    if arguments.serve:
        serve(arguments.serve)
        return

    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    checkpoint = snapshot_download(MODEL, allow_patterns=files)
    tokenizer = library.AutoTokenizer.from_pretrained(checkpoint)
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    tokens = generate_in_pool(checkpoint, prompt)
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    if arguments.check:
        alone = generate_alone(checkpoint, prompt)
        if tokens != alone:
            sys.exit(f"the pool gives {tokens}, and one process gives {alone}")
        print(f"These {len(tokens)} tokens equal the one-process run.")


if __name__ == "__main__":
    main()
