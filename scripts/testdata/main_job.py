"""A file, a pass and a pass between two hosts of a pool, with the PATH's `tensorferry` and this Python's package.

An argument names a program that sends [7, 8, 9] to b/go.
"""

import contextlib
import importlib.metadata
import json
import os
import random
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tensorferry

FLAGS = ["--device=cpu", "--arena=32MiB", "--segment=16MiB", "--log-level=error"]


def run(line):
    return subprocess.run(["tensorferry", *line.split()], check=True, stdout=subprocess.PIPE).stdout


def put_and_get():
    header = b'{"w":{"dtype":"F32","shape":[1024,1024],"data_offsets":[0,4194304]}}'.ljust(72)
    content = struct.pack("<Q", len(header)) + header + random.randbytes(4 << 20)
    Path("model.safetensors").write_bytes(content)
    run("put model.safetensors --worker a --to b/inbox")
    run("get --worker b --channel inbox -o out.safetensors")
    assert Path("out.safetensors").read_bytes() == content


def send_and_recv():
    hidden = np.random.default_rng().random((256, 256))
    with tensorferry.connect("a") as a:
        a.send("b/inbox", {"hidden": hidden}, metadata={"request": "7"}, timeout=60)
    with tensorferry.connect("b") as b, b.recv("inbox", timeout=60) as p:
        assert np.array_equal(p["hidden"], hidden) and p.metadata == {"request": "7"}


def send_through_a_pool(folder):
    """Runtime directories stand for the hosts. Their link needs a libzmq that has CURVE."""
    with contextlib.ExitStack() as stack:

        def start(line, **env):
            command = ["tensorferry", *line.split(), "--listen=127.0.0.1:0"]
            process = stack.enter_context(subprocess.Popen(command, env={**os.environ, **env}))
            stack.callback(process.kill)

        start(f"coordinator --state {folder}/pool --stable-window 0")
        token = run(f"token create --state {folder}/pool --uses 2").decode()
        for name in "cd":
            line = f"worker --name {name} --state {folder}/{name} {' '.join(FLAGS)}"
            start(line, TENSORFERRY_JOIN=token, TENSORFERRY_DIR=f"{folder}/host-{name}")
        c, d = (stack.enter_context(tensorferry.connect(n, dir=f"{folder}/host-{n}", wait=60)) for n in "cd")
        c.send("d/inbox", {"ids": np.arange(3)}, timeout=60)
        with d.recv("inbox", timeout=60) as p:
            assert p["ids"].tolist() == [0, 1, 2]


def receive_from(program):
    subprocess.run([program], check=True)
    with tensorferry.connect("b") as b, b.recv("go", timeout=60) as p:
        assert p["ids"].tolist() == [7, 8, 9]


assert Path(tensorferry.__file__).is_relative_to(sys.prefix), tensorferry.__file__
version = json.loads(run("version --json"))["version"]
assert version == tensorferry.__version__ == importlib.metadata.version("tensorferry")
requirements = " ".join(importlib.metadata.requires("tensorferry"))
assert "numpy" in requirements

workers = [subprocess.Popen(["tensorferry", "worker", "--name", name, *FLAGS]) for name in "ab"]
try:
    put_and_get()
    send_and_recv()
    for program in sys.argv[1:]:
        receive_from(program)
finally:
    for worker in workers:
        worker.terminate()
assert [worker.wait(60) for worker in workers] == [0, 0]

with tempfile.TemporaryDirectory() as folder:
    send_through_a_pool(folder)
