"""Graphs on two hosts of a pool."""

import concurrent.futures
import contextlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import WAIT_LIMIT

import tensorferry

SPEECH = Path(__file__).resolve().parents[2] / "examples/speech"

CHAIN = """
name: g
inputs: [x]
walks:
  main:
    - {node: p, inputs: [x], outputs: {m: q}}
    - {node: q, inputs: [m], outputs: {y: client}}
placement: [{nodes: [p], workers: [llm-cpu0]}, {nodes: [q], workers: [codec-cpu0]}]
"""

STREAM = """
name: g
inputs: [x]
walks:
  make: [{loop: l, max: 48, body: [{node: p, inputs: [x], outputs: {m: q.m}}]}]
  use: [{node: q, inputs: [m], outputs: {y: client}}]
partitions: {maker: make, user: use}
streams: {q.m: {fixed: 1}}
placement: [{nodes: [p], workers: [llm-cpu0]}, {nodes: [q], workers: [codec-cpu0]}]
"""

FAST_THEN_SLOW = """
import time, numpy, tensorferry
runner = tensorferry.Runner()

@runner.node(max_batch=1)
def p(batch):
    return [{"m": numpy.full(1 << 20, batch[0]["x"], "u1")}]

@runner.node(max_batch=1)
def q(batch):
    time.sleep(0.02)
    return [None if batch[0]["m"] is None else {"y": batch[0]["m"] + 1}]

runner.serve()
"""


@pytest.fixture
def deploy(program, tmp_path):
    """Runs a graph and a Python runner on llm-cpu0 and codec-cpu0, and returns a client of either."""
    state = ["--state", tmp_path / "state"]
    with contextlib.ExitStack() as stack:

        def start(*command, **env):
            process = stack.enter_context(subprocess.Popen(command, env={**os.environ, **env}))
            stack.callback(process.kill)

        def deploy(name, graph, *runner, on="llm"):
            start(program, "coordinator", "--listen", "127.0.0.1:0", "--stable-window", "0", *state)
            token = subprocess.check_output([program, "token", "create", "--uses", "2", *state], text=True)
            for host in "llm", "codec":
                up = f"up --cpu 1 --arena 16MiB --listen 127.0.0.1:0 --name-prefix {host}".split()
                here = {"TENSORFERRY_DIR": tmp_path / host}
                start(program, *up, "--state", tmp_path, TENSORFERRY_JOIN=token, **here)
                start(
                    sys.executable, *runner, TENSORFERRY_GRAPH=name, TENSORFERRY_WORKER=f"{host}-cpu0", **here
                )
            for host in "llm", "codec":
                tensorferry.connect(f"{host}-cpu0", dir=tmp_path / host, wait=WAIT_LIMIT).close()
            client = stack.enter_context(tensorferry.connect(f"{on}-cpu0", dir=tmp_path / on))
            (tmp_path / "graph.yaml").write_text(graph)
            client.deploy(tmp_path / "graph.yaml")
            return client

        yield deploy


def test_speech_across_two_hosts_equals_one_process(deploy, torch, safetensors):
    graph = (SPEECH / "graph.yaml").read_text().replace("llm", "llm-cpu0").replace("codec", "codec-cpu0")
    llm, prompt = deploy("speech", graph, SPEECH / "speech.py"), torch.arange(4) * 8
    with torch.no_grad():
        codes, audio = runpy.run_path(SPEECH / "speech.py")["in_one_process"](prompt)
    got = llm.submit("speech", {"prompt": prompt}, timeout=4 * WAIT_LIMIT).result()
    assert len(got["audio"]) > 1
    assert [int(token) for token in got["token"]] == codes.tolist()
    assert b"".join(chunk.tobytes() for chunk in got["audio"]) == audio.numpy().tobytes()
    assert llm.status()["bytes_pulled"] == audio.numpy().nbytes


def read(client, x):
    return [int(output.tensor.flat[-1]) for output in client.submit("g", {"x": x}, timeout=WAIT_LIMIT)]


def test_many_requests_leave_the_far_node_room(deploy):
    llm = deploy("g", CHAIN, "-c", FAST_THEN_SLOW)
    with concurrent.futures.ThreadPoolExecutor(48) as pool:
        assert list(pool.map(lambda x: read(llm, x), range(48))) == [[x + 1] for x in range(48)]


def test_a_stream_that_runs_ahead_leaves_the_far_node_room(deploy):
    assert read(deploy("g", STREAM, "-c", FAST_THEN_SLOW, on="codec"), 1) == [2] * 48
