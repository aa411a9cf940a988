"""From the arena into tensors on a GPU."""

import numpy as np
import pytest
from gpu_rig import MIB, WAIT_LIMIT, await_empty, eventually, noise, warnings

import tensorferry
from tensorferry import Blocks

VIEWS = [
    lambda x: x,
    lambda x: x[2],
    lambda x: x[:0],
    lambda x: x.T,
    lambda x: x[::-2, 1:, ::3],
    lambda x: x.transpose(3, 0, 5, 1, 6, 2, 4),
]


def deliver(client, arrays):
    client.send(f"{client.worker}/in", arrays, timeout=WAIT_LIMIT)
    return client.recv("in", timeout=WAIT_LIMIT)


@pytest.mark.parametrize(
    "warning",
    [
        "",
        pytest.param("", marks=pytest.mark.fake(read_only_pins=0), id="no read-only pins"),
        pytest.param("one by one", marks=pytest.mark.fake(version=12040), id="12.4"),
        pytest.param("one by one", marks=pytest.mark.fake(host_pointers=0), id="no host pointers"),
        pytest.param("could not pin", marks=pytest.mark.fake(fail="cuMemHostRegister_v2:0:801")),
    ],
)
def test_copy_into_writes_its_targets_and_nothing_else(rig, warning):
    a, cuda, ids = rig.start("a", "--device", "cpu"), rig.cuda, [7, 0, 1, 4]
    for stream in [None, cuda.stream()] * 2:  # before the arena is pinned, and after
        targets = {
            str(i): cuda.tensor(noise(5, 3, 7, 2, 3, 2, 5, dtype="i2")).view(v) for i, v in enumerate(VIEWS)
        }
        targets["large"] = cuda.tensor(noise(MIB + 9))[3:]
        caches = {
            "blocks": cuda.tensor(noise(2, 9, 6, 40)),
            "strided": cuda.tensor(noise(2, 9, 6, 40))[..., 1:],
        }
        sent = {name: noise(*one.host.shape, dtype=one.host.dtype) for name, one in targets.items()}
        sent |= {name: noise(*one.host[:, ids].shape) for name, one in caches.items()}
        on_host = np.zeros(77, "u1")
        with deliver(a, {"host": np.full(77, 5, "u1"), "unwanted": noise(3), **sent}) as got:
            blocks = {name: Blocks(cache, ids, 1) for name, cache in caches.items()}
            got.copy_into({**blocks, "host": on_host, **targets}, stream=stream)
        cuda.sync(stream or 0)
        assert (on_host == 5).all()
        for name, tensor in (targets | caches).items():
            tensor.host[(slice(None), ids) if name in caches else ...] = sent[name]
            assert np.array_equal(tensor.read_whole(), tensor.whole), name
    await_empty(a)
    ours = [line for line in a.status()["warnings"] if "client" in line]
    assert warning in warnings(a) if warning else not ours, ours


def test_copy_into_does_not_wait_and_holds_the_bytes_until_they_land(rig):
    a, cuda, stream = rig.start("a", "--device", "cpu", "--arena", "16MiB"), rig.cuda, rig.cuda.stream()
    x, sent, watcher = cuda.tensor(noise(9 * MIB)), noise(9 * MIB), rig.pool.connect("a")
    with deliver(a, {"x": noise(9 * MIB)}) as got:
        got.copy_into({"x": x}, stream=stream)
    await_empty(a)

    got, calls = deliver(a, {"x": sent}), rig.spy()
    cuda.stall(stream, 1.5)
    got.copy_into({"x": x}, stream=stream)
    got.close()
    a.close()
    with pytest.raises(tensorferry.FullError):
        watcher.send("a/in", {"x": x.host}, timeout=0.05)
    assert cuda.is_busy(stream)
    await_empty(watcher)
    assert np.array_equal(x.read_whole(), sent)
    if calls:
        assert not [name for name in calls.called() if "Ipc" in name or name == "cuEventSynchronize"]
        eventually(lambda: calls["cuMemHostUnregister"] == 1)


def await_pin(got, target, calls):
    """Uploads until a copy goes straight from the arena."""

    def is_direct():
        relayed = calls["cuLaunchHostFunc"]
        got.copy_into({"x": target})
        return calls["cuMemHostRegister_v2"] and calls["cuLaunchHostFunc"] == relayed

    eventually(is_direct)


@pytest.mark.parametrize("_", [pytest.param(n, marks=pytest.mark.fake(read_only_pins=n)) for n in (0, 1)])
def test_a_segment_is_registered_once_in_the_background_and_until_it_is_retired(rig, _):
    a, calls = rig.start("a", "--device", "cpu", "--segment", "1MiB", "--retire-after", "50ms"), rig.spy()
    x, sent, mine = rig.cuda.tensor(noise(3 * MIB)), noise(3 * MIB), rig.spy(main_thread=True)
    with deliver(a, {"x": sent}) as got:
        await_pin(got, x, calls)
        assert (calls["cuMemHostRegister_v2"], calls["cuMemHostUnregister"]) == (1, 0)
        rig.cuda.sync(0)
        x.whole[:] = 0
        rig.cuda.write(x.base, x.whole)
        got.copy_into({"x": x})
    eventually(lambda: calls["cuMemHostUnregister"] == 1)
    assert not mine["cuMemHostRegister_v2"] and not mine["cuMemHostUnregister"]
    assert np.array_equal(x.read_whole(), sent)


@pytest.mark.fake
def test_a_copy_is_cut_where_two_registrations_meet(rig):
    a, calls = rig.start("a", "--device", "cpu", "--arena", "1032MiB", "--segment", "1032MiB"), rig.spy()
    x, sent = rig.cuda.tensor(noise(4 * MIB)), noise(4 * MIB)
    with a.reserve({"filler": (1022 * MIB, "U8")}), deliver(a, {"x": sent}) as got:
        await_pin(got, x, calls)
        assert calls["cuMemHostRegister_v2"] == 2
    rig.cuda.sync(0)
    assert np.array_equal(x.read_whole(), sent)


@pytest.mark.fake(pageable_waits=1, interleave=1)
def test_a_spill_file_is_relayed_without_a_wait_and_never_pinned(rig, tmp_path):
    a = rig.start("a", "--device", "cpu", "--arena", "4MiB", "--spill", str(tmp_path), "--spill-after", "1ms")
    cuda, calls, sent = rig.cuda, rig.spy(), [noise(20 * MIB), noise(20 * MIB)]
    passes = [deliver(a, {"x": one}) for one in sent]
    targets, streams = [cuda.tensor(noise(20 * MIB)) for _ in sent], [cuda.stream() for _ in sent]
    eventually(lambda: passes[0].copy_into({"x": targets[1]}) or calls["cuLaunchHostFunc"])
    cuda.sync(0)
    for got, target, stream in zip(passes, targets, streams, strict=True):  # they share the bounce buffer
        cuda.stall(stream, 0.5)
        got.copy_into({"x": target}, stream=stream)
    assert all(map(cuda.is_busy, streams))
    for target, stream, want in zip(targets, streams, sent, strict=True):
        cuda.sync(stream)
        assert np.array_equal(target.read_whole(), want)
    assert not calls["cuMemHostRegister_v2"]


def test_a_refused_copy_holds_nothing(rig):
    a, x = rig.start("a", "--device", "cpu"), rig.cuda.tensor(noise(4, 8))
    with deliver(a, {"x": noise(2, 8)}) as got:
        for target, why in [(x, "its target is U8"), (Blocks(x, [1, 1]), "more than once")]:
            with pytest.raises(tensorferry.InvalidError, match=f"'x'.*{why}"):
                got.copy_into({"x": target})
    await_empty(a)
    assert np.array_equal(x.read_whole(), x.whole)
