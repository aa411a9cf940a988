"""A cache's entries, from a GPU and back."""

import numpy as np
import pytest
from gpu_rig import KIB, MIB, await_empty, eventually, noise

from tensorferry import Blocks

LAUNCHES = "cuMemcpyBatchAsync_v2", "cuMemcpyHtoDAsync_v2", "cuLaunchKernel", "cuEventRecord"


def blocks_of(layers, ids):
    return [{name: Blocks(layer, [i], 1) for name, layer in layers.items()} for i in ids]


def paged(rig):
    return {name: rig.cuda.tensor(noise(2, 64, 2 * KIB)) for name in ("layer0", "layer1")}


def test_a_put_of_many_entries_takes_one_sync(rig):
    a, layers, ids = rig.a, paged(rig), [i * 37 % 64 for i in range(48)]
    cache, keys = a.cache("m"), [str(i) for i in ids]
    cache.put({"warm": layers})
    before = a.status()["device_syncs"]
    for copied in len(ids), 0:
        assert cache.put(dict(zip(keys, blocks_of(layers, ids), strict=True))) == copied
        assert a.status()["device_syncs"] - before == 1
    with cache.get(keys) as entries:
        for i, entry in zip(ids, entries, strict=True):
            assert all(np.array_equal(entry[name], layer.host[:, [i]]) for name, layer in layers.items())


@pytest.mark.fake
def test_copy_into_calls_the_driver_no_more_for_many_entries_than_for_two(rig):
    a, layers, targets, stream = rig.a, paged(rig), paged(rig), rig.cuda.stream()
    cache, keys = a.cache("m"), [str(i) for i in range(64)]
    cache.put(dict(zip(keys, blocks_of(layers, range(64)), strict=True)))

    def load(count):
        calls = rig.spy(main_thread=True)
        with cache.get(keys[:count]) as entries:
            entries.copy_into(blocks_of(targets, reversed(range(64))), stream=stream)
        counts = {name: calls[name] for name in calls.called()}
        rig.cuda.sync(stream)
        return counts

    relays = rig.spy()
    eventually(lambda: load(2) and relays["cuMemHostRegister_v2"])
    eventually(lambda: "cuLaunchHostFunc" not in load(2))
    few, many = load(2), load(64)
    assert not [name for name in many if "Synchronize" in name]
    assert 0 < sum(many.get(name, 0) for name in LAUNCHES) <= sum(few.get(name, 0) for name in LAUNCHES)
    for name, layer in layers.items():
        assert np.array_equal(targets[name].read_whole(), layer.host[:, ::-1])


def test_entries_stay_until_their_copy_to_the_gpu_has_run(rig):
    a, stream, sent = rig.a, rig.cuda.stream(), noise(MIB)
    cache, target = a.cache("m"), rig.cuda.tensor(noise(MIB))
    for _ in range(2):  # before the arena is pinned, and after
        cache.put({"a": {"x": sent}})
        rig.cuda.stall(stream, 0.3, target)
        with cache.get(["a"]) as entries:
            entries.copy_into([{"x": target}], stream=stream)
        cache.clear()
        cache.put({str(i): {"x": noise(MIB)} for i in range(4)})
        rig.cuda.sync(stream)
        assert np.array_equal(target.read_whole(), sent)
        cache.clear()
        await_empty(a)


def test_a_put_from_a_gpu_keeps_the_head_that_fits(rig):
    a, rows = rig.start("a", "--arena", "16MiB"), rig.cuda.tensor(noise(8, MIB))
    cache, keys = a.cache("m"), list("abcdefgh")
    with a.reserve({"filler": (13 * MIB, "U8")}):
        assert cache.put({key: {"x": rows[i]} for i, key in enumerate(keys)}) == 2
    with cache.get(keys) as entries:
        assert np.array_equal([entry["x"] for entry in entries], rows.host[:2])
