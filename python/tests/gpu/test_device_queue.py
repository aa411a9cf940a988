"""A queue's item whose tensors are on a GPU."""

import queue

import numpy as np
import pytest
from gpu_rig import MIB, eventually, noise

import tensorferry
from tensorferry._queues import items


def test_an_item_is_staged_by_the_worker_of_its_gpu(rig, monkeypatch):
    rig.pool.start("home")
    monkeypatch.setenv("TENSORFERRY_WORKER", "home")
    gpu, pack = rig.a.status()["device"]["uuid"], items.pack

    def pack_on_the_gpu(item):  # torch cannot use the fake driver, so an array's bytes go there in its place
        tensors, _ = pack(item)
        return {**tensors, "numpy/0": rig.cuda.tensor(item)}, gpu

    monkeypatch.setattr(items, "pack", pack_on_the_gpu)
    q, sent = tensorferry.Queue(2), [noise(MIB), noise(MIB)]
    q.put(sent[0])
    q.put_nowait(sent[1])
    with pytest.raises(queue.Full):
        q.put_nowait(noise(MIB))
    with rig.pool.connect("home") as home:
        assert home.status()["passes_staged"] == 0
    assert rig.a.status()["passes_staged"] == 2
    assert np.array_equal(q.get(), sent[0])
    del q
    eventually(lambda: rig.a.status()["arena"]["used_bytes"] == 0)
