"""A runner whose outputs are in device memory."""

import threading

from gpu_rig import KIB, WAIT_LIMIT, noise

import tensorferry

GRAPH = """
name: g
walks:
  w: [{loop: l, max: 3, body: [{node: n, outputs: {out: client, kept: m}}, {node: m, inputs: [kept]}]}]
placement: [{nodes: [n, m], workers: [a]}]
"""


def test_a_step_takes_one_sync_and_what_stays_is_not_staged(rig, tmp_path):
    a, out, kept, seen = rig.a, rig.cuda.tensor(noise(8, KIB)), rig.cuda.tensor(noise(KIB)), []
    copy = rig.cuda.tensor(kept.host)
    kept.__deepcopy__ = lambda memo: copy  # which is how a library other than torch is asked for one
    (tmp_path / "g").write_text(GRAPH)
    a.deploy(tmp_path / "g")
    requests = [a.submit("g", timeout=WAIT_LIMIT) for _ in range(8)]
    runner, before = tensorferry.Runner("g", "a"), a.status()
    runner.node("n")(lambda batch: [{"out": out[i], "kept": kept} for i in range(len(batch))])
    runner.node("m")(lambda batch: seen.extend(task["kept"] for task in batch))
    thread = threading.Thread(target=runner.serve)
    thread.start()
    try:
        for i, request in enumerate(requests):
            assert [(got == out.host[i]).all() for got in request.result()["out"]] == [True] * 3
    finally:
        runner.stop()
        thread.join()
    after = a.status()
    assert (after["device_syncs"] - before["device_syncs"], after["bytes_staged"]) == (3, 3 * 8 * KIB)
    assert len(seen) == 24 and all(tensor is copy for tensor in seen)
