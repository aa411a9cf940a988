"""Safetensors files, shared by their hash."""

import asyncio
import hashlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import WAIT_LIMIT, cli, eventually, expect_empty, pause

import tensorferry

ENTRIES = {
    "w": {"dtype": "F32", "shape": [2], "data_offsets": [3, 11]},
    "none": {"dtype": "I64", "shape": [0], "data_offsets": [3, 3]},
    "é": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
    "__metadata__": {"format": "pt"},
}
DATA = b"abc" + np.float32([1, 2]).tobytes()


def content(entries=ENTRIES, data=DATA):
    header = json.dumps(entries, indent=1).encode()
    return len(header).to_bytes(8, "little") + header + data


def test_a_file_is_put_and_asked_for_by_its_hash(a, b, tmp_path):
    (tmp_path / "in").write_bytes(content())
    digest = a.put_weights(tmp_path / "in")
    assert digest == hashlib.sha256(content()).hexdigest() == a.put_weights(tmp_path / "in")
    assert a.status()["passes_staged"] == 1
    for weights in a.weights(digest), asyncio.run(b.aweights(digest, timeout=WAIT_LIMIT)):
        with weights:
            assert (list(weights), weights.metadata) == (["é", "none", "w"], {"format": "pt"})
            assert weights["w"].tolist() == [1, 2] and weights["w"].flags.aligned
    cli("get", "--worker", "b", "--cache", digest, "-o", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == content()

    b.drop(f"a/sha256/{digest}")
    with pytest.raises(tensorferry.NotFoundError, match=f"no worker has weights {digest}"):
        b.weights(digest, timeout=WAIT_LIMIT)
    with pytest.raises(tensorferry.InvalidError, match="not a SHA-256"):
        b.weights("model")
    expect_empty(a, b)


def test_what_is_not_a_safetensors_file_is_refused(a, tmp_path):
    wrong_size = {**ENTRIES, "w": {**ENTRIES["w"], "shape": [3]}}
    bad_metadata = {**ENTRIES, "__metadata__": {"n": 1}}
    for bad in [b"", b"some text", content()[:-1], content() + b"x"] + [
        content(entries) for entries in ([], {"w": 1}, wrong_size, bad_metadata)
    ]:
        (tmp_path / "in").write_bytes(bad)
        with pytest.raises(tensorferry.InvalidError):
            a.put_weights(tmp_path / "in")
    expect_empty(a)


def test_a_wait_names_its_runner_and_can_time_out(a, b, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_RUNNER", "llm-1")
    pid = a.status()["pid"]
    pause(pid)
    try:
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(b.weights, "5e" * 32, timeout=1)
            eventually(lambda: [d["runners"] for d in b.status()["cache"]["downloads"]] == [["llm-1"]])
            with pytest.raises(tensorferry.Timeout, match='worker "a" has not answered'):
                call.result()
    finally:
        os.kill(pid, signal.SIGCONT)
    assert b.status()["cache"]["downloads"] == []
