"""Folders of shards and small files, shared under one hash."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import MIB, WAIT_LIMIT, cli, eventually, expect_empty

import tensorferry

INDEX = "model.safetensors.index.json"


def shard(**arrays):
    entries, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in arrays.items():
        end = len(data) + 4 * len(values)
        entries[name] = {"dtype": "F32", "shape": [len(values)], "data_offsets": [len(data), end]}
        data += np.float32(values).tobytes()
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + data


def index(**weight_map):
    return json.dumps({"metadata": {}, "weight_map": weight_map}).encode()


FILES = {
    "config.json": b'{"model_type": "tiny"}',
    "empty": b"",
    "model-1.safetensors": shard(embed=[1, 2, 3], bias=[4]),
    "model-2.safetensors": shard(head=[5, 6]),
    INDEX: index(embed="model-1.safetensors", bias="model-1.safetensors", head="model-2.safetensors"),
    "tokenizer é.model": bytes(range(256)),
    "vae.txt": b"sorts before the folder",
    "vae/model.safetensors": shard(head=[7]),
}
TENSORS = {"embed": [1, 2, 3], "bias": [4], "head": [5, 6], "vae/head": [7]}


def snapshot(tmp_path, files):
    """Makes a folder of links to blobs, as a model hub's cache does."""
    for number, (name, content) in enumerate(files.items()):
        blob, link = tmp_path / f"blob{number}", tmp_path / "model" / name
        blob.write_bytes(content)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)
    return tmp_path / "model"


def hash_of(files):
    lines = (f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def run_put(path):
    line = [os.environ["TENSORFERRY_BIN"], "put", path, "--worker", "a", "--cache"]
    return subprocess.run(line, capture_output=True, text=True, timeout=WAIT_LIMIT, check=False)


def test_a_folder_is_shared_under_one_hash(a, b, tmp_path):
    folder = snapshot(tmp_path, FILES)
    digest = a.put_weights(folder)
    assert digest == hash_of(FILES) == a.put_weights(folder / INDEX) == run_put(folder).stdout.strip()
    assert a.status()["passes_staged"] == 1
    for w in a.weights(digest), asyncio.run(b.aweights(digest, timeout=WAIT_LIMIT)):
        with w:
            assert isinstance(w, tensorferry.Pass) and w.metadata["format"] == "pt"
            assert {name: view.tolist() for name, view in w.items()} == TENSORS
            assert (list(w), len(w), len(w.values())) == (list(TENSORS), 4, 4)
            assert "head" in w and "file:empty" not in w
            assert w.files == {name: data for name, data in FILES.items() if not name.endswith("tensors")}
    cli("get", "--worker", "b", "--cache", digest, "-o", tmp_path / "copy")
    assert {name: (tmp_path / "copy" / name).read_bytes() for name in FILES} == FILES
    b.drop(f"a/sha256/{digest}")
    expect_empty(a, b)


def test_torch_gets_the_tensors_alone(a, torch, tmp_path):
    with a.weights(a.put_weights(snapshot(tmp_path, FILES))) as w:
        states = w.to_torch(), {name: w.torch_view(name) for name in w}
    for state in states:
        assert {name: tensor.tolist() for name, tensor in state.items()} == TENSORS


def test_both_clients_leave_out_the_same_files_and_say_so(a, tmp_path, caplog):
    others = {".git/config": b"", "consolidated.safetensors": shard(embed=[0]), "optimizer.pt": b""}
    folder = snapshot(tmp_path, {**FILES, **others})
    os.truncate(folder / "optimizer.pt", 64 * MIB + 1)
    os.mkfifo(folder / "pipe")
    put = run_put(folder)
    assert put.stdout.strip() == a.put_weights(folder) == hash_of(FILES)
    for said in put.stderr, caplog.text:
        assert "consolidated.safetensors, optimizer.pt, pipe" in said


def test_an_index_chooses_among_variants(a, tmp_path):
    variant = {
        "model.safetensors.index.fp16.json": index(head="half.safetensors"),
        "half.safetensors": shard(head=[8]),
    }
    folder = snapshot(tmp_path, {**FILES, **variant})
    assert run_put(folder / INDEX).stdout.strip() == a.put_weights(folder / INDEX) == hash_of(FILES)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"config.json": b"{}"}, "no safetensors file"),
        ({"a.safetensors": shard(x=[1]), "b.safetensors": shard(x=[2])}, "b.safetensors"),
        ({"a.safetensors": shard(x=[1])[:-1]}, "a.safetensors"),
        (
            {"a.safetensors": shard(x=[1]), INDEX: index(x="a.safetensors", y="b.safetensors")},
            "b.safetensors",
        ),
        ({"a.safetensors": shard(x=[1]), INDEX: index(x="../model/a.safetensors")}, "../model"),
        ({"a.safetensors": shard(x=[1]), INDEX: b"[]"}, INDEX),
        ({"a.safetensors": shard(**{"file:x": [1]})}, "file:x"),
        ({"a.safetensors": shard(x=[1]), "two\nlines": b""}, "lines"),
    ],
)
def test_both_clients_refuse_a_broken_checkpoint_by_name(a, tmp_path, files, words):
    folder = snapshot(tmp_path, files)
    with pytest.raises(tensorferry.InvalidError, match=words):
        a.put_weights(folder)
    put = run_put(folder)
    assert put.returncode == 1 and words in put.stderr
    expect_empty(a)


def test_a_dangling_link_or_a_loop_is_refused(a, tmp_path):
    folder = snapshot(tmp_path, FILES)
    for target in "nowhere", ".":
        (folder / "link").symlink_to(target)
        with pytest.raises((OSError, tensorferry.TooLargeError), match="link"):
            a.put_weights(folder)
        put = run_put(folder)
        assert put.returncode == 1 and "link" in put.stderr
        (folder / "link").unlink()


@pytest.mark.parametrize("whole_folder", [False, True])
@pytest.mark.parametrize("cause", ["cut short", "changed"])
def test_a_file_that_changes_during_put_weights_is_named(a, tmp_path, whole_folder, cause):
    path = snapshot(tmp_path, {"big.safetensors": shard(x=np.ones(MIB))}) / "big.safetensors"
    os.utime(path, (0, 0))
    program = "import sys, tensorferry; tensorferry.connect('a').put_weights(sys.argv[1])"
    line = [sys.executable, "-c", program, path.parent if whole_folder else path]
    with a.reserve({"hog": (15 * MIB, "U8")}):
        child = subprocess.Popen(line, stderr=subprocess.PIPE, text=True)
        eventually(lambda: a.status()["waiting_sends"] == 1)
        path.write_bytes(b"" if cause == "cut short" else shard(x=np.zeros(MIB)))
    said = child.communicate(timeout=WAIT_LIMIT)[1]
    assert child.returncode == 1
    assert "InvalidError" in said and "big.safetensors" in said and cause in said
    expect_empty(a)
