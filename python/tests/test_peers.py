"""The peer benchmark delivers the right bytes and reports what it measured. Speed is not tested."""

import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BENCH = Path(__file__).resolve().parents[2] / "bench"


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module("peers")


def contender(peers, name):
    return next(one for one in peers.CONTENDERS if one.name == name)


def small_passes(peers):
    return peers.rotation(np.arange(1 << 14, dtype=np.uint64), 4, 8192)


def test_tiny_run(program, torch, need, peers, tmp_path_factory):
    need("zmq")
    scratch = tmp_path_factory.mktemp("peers")
    # An eighth of kv is still large enough for the peers' threads and separate frames.
    flags = ["--json", "--quick", "--shrink", "8", "--workload", "decode", "--workload", "kv"]
    output = subprocess.check_output(
        [sys.executable, BENCH / "peers.py", *flags], env={**os.environ, "TMPDIR": str(scratch)}, timeout=300
    )
    report = json.loads(output)
    assert [path for path in scratch.iterdir() if not path.name.startswith("torch")] == []

    for workload in "decode", "kv":
        ours, _, *others = results = [r for r in report["results"] if r["workload"] == workload]
        assert ours["contender"] == "tensorferry, from torch" and len(others) == 5
        for r in results:
            assert r["keeps"] == ("reused" not in r["contender"])
            assert len(r["rounds"]) == 3 and r["verified_passes"] == 4
            assert r["passes_per_s"] == statistics.median(r["rounds"])
        rate = ours["passes_per_s"]
        assert ours["ratio_to_best"] == rate / max(r["passes_per_s"] for r in others)
        assert ours["ratio_to_best_keeping"] == rate / max(r["passes_per_s"] for r in others if r["keeps"])
        target = next(t for t in report["targets"] if t["workload"] == workload)
        assert target["ratio"] == rate / max(r["passes_per_s"] for r in others if not r["keeps"])

    rows = [line for line in peers.table(report).splitlines() if line.startswith(("decode ", "kv "))]
    for row, r in zip(rows, report["results"], strict=True):
        assert r["contender"] in row and (" yes " in row) == r["keeps"]
        assert row.endswith(f"{r['ratio_to_best_keeping']:.2f}")


def test_sources_cover_the_pool_once(peers):
    pool = np.arange(1 << 14, dtype=np.uint64)
    arrays = [array for tensors in peers.rotation(pool, 4, 8192) for array in tensors.values()]
    assert {array.nbytes for array in arrays} == {8192}
    assert np.array_equal(np.sort(np.concatenate([array.view(np.uint64) for array in arrays], None)), pool)


def test_a_wrong_bit_is_caught(peers):
    honest, passes = contender(peers, "shared_memory, segment per pass"), small_passes(peers)

    def producer(link, passes):
        damaged = [{name: array.copy() for name, array in tensors.items()} for tensors in passes]
        damaged[1]["request.3"].view(np.uint8)[-1, -1] ^= 1
        return honest.producer(link, damaged)

    with contextlib.ExitStack() as cleanup:
        pair = peers.Pair(honest._replace(producer=producer), passes, cleanup)
        pair.verify()
        with pytest.raises(RuntimeError, match="delivered other tensors"):
            pair.verify()
