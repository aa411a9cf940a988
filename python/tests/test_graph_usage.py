"""A request's tokens, its streams' use, and the resources that its runners attach."""

import contextlib
import json
import threading

import numpy as np
import pytest
from support import WAIT_LIMIT, cli, eventually

import tensorferry

GRAPH = """
name: g
inputs: [prompt]
walks:
  prompt: [{node: prefill, inputs: [prompt], outputs: {token: persist, hidden: client}}]
  generate:
    - loop: tokens
      max: 100
      body:
        - {node: decode, speculate: true, inputs: [token], outputs: {token: [decode, client, speak.codes]}}
      accumulate: {token: client.all}
  speak: [{node: speak, inputs: [codes], outputs: {audio: client}}]
partitions: {language: [prompt, generate], sound: speak}
streams: {speak.codes: {sliding: [4, 2]}}
placement: [{nodes: [prefill, speak], workers: [b]}, {nodes: [decode], workers: [a]}]
"""
PROMPT = {"prompt": np.arange(5)}


class Model:
    """Makes three tokens a step for seven steps, and lists one more KV block in each."""

    def __init__(self):
        self.seen, self.spoken, self.twist = [], [], lambda task: None
        self.make = np.array

    def prefill(self, batch):
        for task in batch:
            task.attach("kv", "[0]")
            task.attach("draft", b"\xff")
        return [{"token": self.make([1]), "hidden": np.zeros((5, 8), "f4")} for _ in batch]

    def decode(self, batch):
        for task in batch:
            blocks = json.loads(task.resources["kv"])
            self.seen.append(dict(task.resources))
            task.attach("kv", json.dumps([*blocks, len(blocks)]))
            task.attach("draft", "")
            if task.loops["tokens"] == 6:
                task.stop()
            self.twist(task)
        return [{"token": self.make([1, 2, 3])} for _ in batch]

    def speak(self, batch):
        self.spoken += [len(json.loads(task.resources["kv"])) for task in batch]
        return [{"audio": np.zeros(10, np.int16)} for _ in batch]


@pytest.fixture
def model(a, b, tmp_path):
    (tmp_path / "graph.yaml").write_text(GRAPH)
    a.deploy(tmp_path / "graph.yaml")
    eventually(lambda: b.status()["graphs"])
    model = Model()
    with contextlib.ExitStack() as stack:
        for worker, node in ("b", "prefill"), ("a", "decode"), ("b", "speak"):
            runner = tensorferry.Runner("g", worker)
            runner.node(getattr(model, node))
            thread = threading.Thread(target=runner.serve)
            thread.start()
            stack.callback(runner.client.close)
            stack.callback(thread.join)
            stack.callback(runner.stop)
        yield model


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_request_reports_its_usage_and_later_steps_get_its_resources(model, a, b, library, need):
    if library == "torch":
        model.make = need("torch").tensor
    for client in a, b:
        model.seen, model.spoken = [], []
        request = client.submit("g", PROMPT, timeout=WAIT_LIMIT)
        request.result()
        assert request.tokens == {"prefill.token": 1, "decode.token": 21}
        assert request.streams == {"speak.codes": tensorferry.StreamUsage(items=7, consumed=7)}
        assert request.resources == {"kv": b"[0, 1, 2, 3, 4, 5, 6, 7]"}  # without the step that was dropped
        later = [{"kv": json.dumps(list(range(n))).encode()} for n in range(2, 8)]
        assert model.seen[:7] == [{"kv": b"[0]", "draft": b"\xff"}, *later]
        assert all(blocks >= least for blocks, least in zip(model.spoken, [5, 7, 8], strict=True))
    assert a.status()["graphs"][0]["discarded"] > 0


def test_status_shows_a_running_request_and_a_cancelled_one_reports(model, a, b):
    model.twist = lambda task: task.loops["tokens"] == 3 and task.not_yet()
    request = b.submit("g", PROMPT, timeout=WAIT_LIMIT)
    assert [next(request).name for _ in range(4)] == ["hidden", "token", "token", "token"]
    [status] = b.status()["graphs"][0]["requests"]
    assert status["tokens"] == [
        {"output": "decode.token", "tokens": 9},
        {"output": "prefill.token", "tokens": 1},
    ]
    assert status["resources"] == [{"name": "kv", "text": "[0, 1, 2, 3]"}]
    [status] = a.status()["graphs"][0]["requests"]
    assert status["streams"] == [{"stream": "speak.codes", "items": 3, "consumed": 0}]
    assert "output decode.token has had 9 tokens" in cli("graph", "list")
    request.cancel()
    with pytest.raises(tensorferry.CancelledError):
        request.result()
    assert request.tokens == {"prefill.token": 1, "decode.token": 9}


@pytest.mark.parametrize(
    ("twist", "cause"),
    [
        (lambda task: task.attach("big", bytes(70_000)), "limits are 256 and 65536"),
        (lambda task: task.attach(str(task.loops), bytes(20_000)), "above the limit of 65536"),
        (lambda task: [task.attach(f"{task.loops}{i}", "x") for i in range(100)], "more than 256 names"),
        (lambda task: task.attach("kv", [1]), "must be bytes or a str, not list"),
        (lambda task: task.attach("\ud800", "x"), "surrogates"),
    ],
)
def test_bad_resources_fail_their_request_alone(model, b, twist, cause):
    model.twist = twist
    with pytest.raises(tensorferry.Error, match=cause):
        b.submit("g", PROMPT, timeout=WAIT_LIMIT).result()
    model.twist = lambda task: None
    assert len(b.submit("g", PROMPT, timeout=WAIT_LIMIT).result()["token"]) == 7


class Attributes(dict):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


class Jagged:
    """Has no fixed shape, like a nested tensor of PyTorch, the first of which takes seconds to make."""

    dtype, shape = np.dtype("int64"), (2, None)

    def numel(self):
        return 5


@pytest.mark.parametrize(("state", "tokens"), [(Attributes(step=1), {}), (Jagged(), {"first.state": 5})])
def test_counting_does_not_fail_what_stays_in_a_runner(a, tmp_path, state, tokens):
    (tmp_path / "graph.yaml").write_text("""
name: g
inputs: [prompt]
walks:
  w:
    - {node: first, inputs: [prompt], outputs: {state: second}}
    - {node: second, inputs: [state], outputs: {y: client}}
placement: [{nodes: [first, second], workers: [a]}]
""")
    a.deploy(tmp_path / "graph.yaml")
    runner = tensorferry.Runner("g", "a")
    runner.node("first")(lambda batch: [{"state": state} for _ in batch])
    runner.node("second")(lambda batch: [{"y": np.zeros(1)} for _ in batch])
    thread = threading.Thread(target=runner.serve)
    thread.start()
    try:
        request = a.submit("g", PROMPT, timeout=WAIT_LIMIT)
        assert len(request.result()["y"]) == 1
        assert request.tokens == tokens
    finally:
        runner.stop()
        thread.join()
        runner.client.close()
