"""The peer benchmark delivers the right bytes and reports what it measured. Speed is not tested."""

import contextlib
import importlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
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
    need("iceoryx2")
    scratch = tmp_path_factory.mktemp("peers")
    # An eighth of kv is still large enough for the peers' threads and separate frames.
    flags = ["--json", "--quick", "--shrink", "8", "--workload", "decode", "--workload", "kv"]
    output = subprocess.check_output(
        [sys.executable, BENCH / "peers.py", *flags], env={**os.environ, "TMPDIR": str(scratch)}, timeout=300
    )
    report = json.loads(output)
    assert [path for path in scratch.iterdir() if not path.name.startswith("torch")] == []
    assert report["left_out"] == {}

    for workload in "decode", "kv":
        ours, _, *others = results = [r for r in report["results"] if r["workload"] == workload]
        assert ours["contender"] == "tensorferry, from torch" and len(others) == 7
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


def test_token_rows_of_chosen_contenders(program, need, peers):
    need("zmq")
    flags = ["--json", "--quick", "--shrink", "64", "--workload", "token", "--workload", "token-busy"]
    flags += ["--contender", "tensorferry numpy", "--contender", "pyzmq"]
    report = json.loads(subprocess.check_output([sys.executable, BENCH / "peers.py", *flags], timeout=300))

    ours, theirs, ours_busy, theirs_busy = results = report["results"]
    assert [r["contender"] for r in results] == ["tensorferry, from NumPy", "pyzmq, copy=False"] * 2
    rows = [line for line in peers.table(report).splitlines() if line.startswith(("token ", "token-busy "))]
    for row, r in zip(rows, results, strict=True):
        assert len(r["rounds_p50_us"]) == len(r["rounds_p99_us"]) == 3
        assert r["p50_us"] == statistics.median(r["rounds_p50_us"])
        assert r["p99_us"] == statistics.median(r["rounds_p99_us"])
        assert row.split()[-5:-3] == [f"{r['p50_us']:.1f}", f"{r['p99_us']:.1f}"]
    assert [(t["workload"], t["ratio"]) for t in report["targets"]] == [
        ("token", ours["passes_per_s"] / theirs["passes_per_s"]),
        ("token", ours["p99_us"] / theirs["p99_us"]),
        ("token-busy", ours_busy["passes_per_s"] / theirs_busy["passes_per_s"]),
    ]


def test_a_round_follows_from_the_times_of_its_passes(peers):
    latencies = np.random.default_rng(0).permutation(np.arange(1, 101)) / 1e6
    times = [5.0, *(5 + np.cumsum(latencies))]
    assert peers.Round.from_times(times) == pytest.approx((100 / 5050e-6, 50, 99))


def test_verdicts(peers):
    def verdicts(workload, *rows):
        keys = "contender", "passes_per_s", "p99_us"
        results = [{"workload": workload, **dict(zip(keys, row, strict=False))} for row in rows]
        return [(t["peer"], t["ratio"], t["met"]) for t in peers.check_targets(results)]

    ours, zmq, iceoryx = "tensorferry, from NumPy", "pyzmq, copy=False", "iceoryx2, blocking"
    met = verdicts("token", (ours, 30, 5), (zmq, 10, 10), (iceoryx, 30, 1))
    assert met == [(zmq, 3, True), (zmq, 0.5, True), (iceoryx, 1, True)]
    assert verdicts("token", (ours, 20, 20), (zmq, 10, 10)) == [(zmq, 2, False), (zmq, 2, False)]

    slow, fast = "shared_memory, reused buffer", "torch.multiprocessing, reused buffer"
    assert verdicts("kv", (ours, 10), (slow, 5), (fast, 20)) == [(fast, 0.5, False)]
    assert verdicts("kv", (ours, 10), (slow, 5)) == []


def test_a_peer_that_is_not_installed_is_left_out(program, peers, monkeypatch):
    monkeypatch.setattr(peers, "installed_versions", lambda: {"numpy": "2", "torch": "2"})
    monkeypatch.setattr(peers.gc, "freeze", lambda: None)
    report = peers.run(["token"], peers.select(["iceoryx2", "from NumPy"]), 1, 0.001, 64)
    assert [(r["contender"], r["ratio_to_best"]) for r in report["results"]] == [
        ("tensorferry, from NumPy", None)
    ]
    assert report["targets"] == []
    assert "iceoryx2, blocking is left out, because iceoryx2 is not installed." in peers.table(report)


def test_words_that_match_no_contender_are_refused(peers):
    with pytest.raises(ValueError, match="no contender's name has the words 'pyzmq gloo'"):
        peers.select(["iceoryx2", "pyzmq gloo"])


def test_iceoryx2_leaves_nothing_behind(torch, need, peers, monkeypatch, tmp_path):
    need("iceoryx2")
    monkeypatch.setattr(peers.tempfile, "tempdir", str(tmp_path))
    with contextlib.ExitStack() as cleanup:
        pair = peers.Pair(contender(peers, "iceoryx2, blocking"), small_passes(peers), cleanup)
        pair.verify()
        (directory,) = tmp_path.iterdir()
        assert list(directory.iterdir()) and list(Path("/dev/shm").glob(f"{directory.name}*"))
    assert list(tmp_path.iterdir()) == []
    assert list(Path("/dev/shm").glob(f"{directory.name}*")) == []


def test_a_spinner_is_ended(peers):
    with peers.spinner() as pid:
        os.kill(pid, 0)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_spinner_ends_when_the_benchmark_is_killed(peers):
    script = "import peers, sys\nwith peers.spinner() as pid: print(pid, flush=True); sys.stdin.read()"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=env, **pipes) as benchmark:
        pid = int(benchmark.stdout.readline())
        benchmark.kill()

    def running():
        try:
            return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return False

    deadline = time.monotonic() + 30
    while running():
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
            pytest.fail("the spinner outlived the benchmark")
        time.sleep(0.01)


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


def test_tiny_run_of_the_queues(program, torch):
    flags = ["--json", "--quick", "--shrink", "64", "--workload", "kv", "--workload", "dict"]
    rows = json.loads(
        subprocess.check_output([sys.executable, BENCH / "peers_queues.py", *flags], timeout=300)
    )
    assert [(row["workload"], row["streamed"], row["peer"]) for row in rows] == [
        (workload, streamed, peer)
        for workload, peer in [("kv", "torch.multiprocessing.Queue"), ("dict", "multiprocessing.Queue")]
        for streamed in (False, True)
    ]
    assert all(row["ratio"] > 0 for row in rows)
