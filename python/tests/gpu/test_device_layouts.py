"""Every way that a tensor can lie on a GPU, by every way that its bytes can take."""

import threading

import numpy as np
import pytest
from gpu_rig import KIB, MIB, WAIT_LIMIT, Cuda, await_empty, expect, imports, noise, round_trip, warnings

import tensorferry
from tensorferry import Blocks, Message, Rows

VIEWS = {
    "whole": lambda x: x,
    "offset": lambda x: x[1:3],
    "element": lambda x: x[1, 2, 3, 1, 1, 1, 2, ...],
    "empty": lambda x: x[:0],
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, 1:, ::3],
    "reversed": lambda x: x[::-1, :, ::-1],
    "repeated": lambda x: np.broadcast_to(x[0], (3, *x.shape[1:])),
    "seven strides": lambda x: x.transpose(3, 0, 5, 1, 6, 2, 4),
}


def send_all_layouts(cuda, client):
    tensors = {"host": noise(1001), "large": cuda.tensor(noise(300 * KIB + 7))[3:]}
    for dtype in "u1", "i2", "i8":
        tensor = cuda.tensor(noise(5, 3, 7, 2, 3, 2, 5, dtype=dtype))
        tensors.update({f"{dtype} {name}": tensor.view(how) for name, how in VIEWS.items()})
    tensors["host too"] = noise(9, 5).T
    round_trip(client, tensors)

    cache, ids = cuda.tensor(noise(2, 9, 6, 40, dtype="i2")), [7, 0, 1, 7]
    swapped, large = cache.view(lambda x: x.swapaxes(2, 3)), cuda.tensor(noise(8, 256 * KIB))
    blocks = {"dense": Blocks(cache, ids, 1), "strided": Blocks(swapped, ids, 1), "large": Blocks(large, ids)}
    client.send(f"{client.worker}/in", {**blocks, "rows": Rows(swapped)}, timeout=WAIT_LIMIT)
    want = {name: np.take(one.cache.host, ids, one.dim) for name, one in blocks.items()}
    expect(client, {**want, "rows.0": swapped[0], "rows.1": swapped[1]})
    await_empty(client)


@pytest.mark.parametrize("pack", ["copy", "kernel"])
def test_layouts(rig, monkeypatch, pack):
    monkeypatch.setenv("TENSORFERRY_PACK", pack)
    for _ in range(2):  # in pieces, while the buffer is being made, and then whole
        send_all_layouts(rig.cuda, rig.a)

    pool, calls = rig.cuda.tensor(noise(3000, 100)), rig.spy()
    round_trip(rig.a, {str(i): pool[i, i % 17 : 99] for i in range(3000)})
    assert not calls or calls["cuLaunchKernel"] == (pack == "kernel")


@pytest.mark.parametrize("block", [True, False])
@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_tensors_bigger_than_the_buffer_with_no_ipc_handle(rig, device, block):
    a = rig.start("a", "--arena", "256MiB", "--device", device)
    pooled = rig.cuda.tensor(noise(1800, 32 * KIB + 1, dtype="i2"), exportable=False)
    round_trip(a, {"warm": pooled[:, :2]})
    calls, free = rig.spy(), rig.cuda.free_bytes()
    deep = pooled[:, 1:].view(
        lambda x: x.reshape(-1, 2, 2, 2, 2, 2, 2, 512).transpose(6, 0, 4, 2, 5, 1, 3, 7)
    )
    round_trip(
        a,
        {"dense": pooled, "strided": pooled[::4, 1:], "small": pooled[5], "deep": deep[:, :100]},
        block=block,
    )
    assert not calls or not calls["cuMemHostAlloc"], "the kernels' tables were made ahead"
    await_empty(a)
    if calls and not block:
        assert calls["cuMemAllocAsync"] == calls["cuMemFreeAsync"] == 1
    rig.cuda.call("cuCtxSynchronize")
    assert rig.cuda.free_bytes() > free - 64 * MIB


def test_one_sync_for_a_pass_and_for_a_batch(rig):
    a, rows = rig.a, rig.cuda.tensor(noise(256, 8 * KIB))
    round_trip(a, {"warm": rows})
    calls = rig.spy()

    def cost(*messages):
        before = a.status()
        a.send_batch(messages, timeout=WAIT_LIMIT)
        after = a.status()
        assert after["device_syncs"] - before["device_syncs"] == 1
        assert after["passes_staged"] - before["passes_staged"] == len(messages)
        return after["device_copies"] - before["device_copies"]

    assert cost(Message("a/in", {"h": Rows(rows)})) == 1
    expect(a, {f"h.{i}": rows[i] for i in range(256)})
    scattered = {str(i): rows[i * 77 % 256] for i in range(256)}
    assert cost(Message("a/in", scattered)) == 1
    expect(a, scattered)
    assert cost(*(Message("a/in", {"h": rows[i : i + 4]}) for i in range(0, 256, 4))) == 1
    for i in range(0, 256, 4):
        expect(a, {"h": rows[i : i + 4]})
    if calls:
        assert calls["cuEventRecord"] == 3
        assert not [name for name in calls.called() if "Synchronize" in name]


@pytest.mark.fake
def test_the_driver_sees_one_sync_and_none_of_the_whole_device(rig):
    x = rig.cuda.tensor(noise(1024, KIB))
    round_trip(rig.a, {"warm": x})
    symbols = "cuStreamSynchronize", "cuEventSynchronize", "cuIpcOpenMemHandle_v2", "cuIpcOpenEventHandle"
    before = list(map(rig.calls, symbols))
    round_trip(rig.a, {"large": x, "small": x[3], "strided": x[:, :7], "host": noise(5)})
    assert [rig.calls(symbol) - old for symbol, old in zip(symbols, before, strict=True)] == [1, 0, 0, 0]
    assert rig.calls("cuCtxSynchronize") == 0


def test_neighbours_in_two_allocations(rig):
    round_trip(rig.a, {str(i): rig.cuda.tensor(noise(2 * MIB)) for i in range(3)})


@pytest.mark.parametrize(
    "why",
    [
        pytest.param("cuIpcGetEventHandle", marks=pytest.mark.fake(no_ipc=1)),
        pytest.param("cuIpcGetMemHandle", marks=pytest.mark.fake(fail="cuIpcGetMemHandle:0:1")),
        pytest.param("event", marks=pytest.mark.fake(fail="cuIpcOpenEventHandle:0:801")),
        "CPU mode",
    ],
)
def test_without_ipc_the_client_copies_by_one_batch_into_pinned_memory(rig, why):
    a, calls = rig.start("a", *["--device", "cpu"] * (why == "CPU mode")), rig.spy()
    for _ in range(2):
        send_all_layouts(rig.cuda, a)
    assert "copies its GPU tensors itself" in warnings(a) and why in warnings(a)
    assert imports(a) == 0
    if not calls:
        return
    assert not calls["cuMemHostRegister_v2"], "a GPU that could write the arena might outlive its process"

    rows, calls = rig.cuda.tensor(noise(128, 512)), rig.spy()
    round_trip(a, {str(i): rows[i * 77 % 128] for i in range(128)})
    assert (calls["cuMemcpyBatchAsync_v2"], calls["cuMemcpyDtoHAsync_v2"], calls["cuEventRecord"]) == (
        1,
        0,
        1,
    )


@pytest.mark.fake
@pytest.mark.parametrize("setting", [None, "0"])
def test_batches_ask_to_overlap_with_compute(rig, monkeypatch, setting):
    if setting:
        monkeypatch.setenv("TENSORFERRY_COPY_OVERLAP", setting)
    send_all_layouts(rig.cuda, rig.start("a", "--copy-path", "batch"))
    assert rig.calls("cuMemcpyBatchAsync_v2") > 1
    assert rig.calls("hinted batch") == (0 if setting else rig.calls("cuMemcpyBatchAsync_v2"))


@pytest.mark.parametrize(
    "looped",
    [
        pytest.param(False, marks=pytest.mark.fake(version=12080), id="12.8"),
        pytest.param(True, marks=pytest.mark.fake(version=12040), id="12.4"),
        pytest.param(True, marks=pytest.mark.fake(fail="cuMemcpyBatchAsync_v2:0:801"), id="refused"),
    ],
)
def test_drivers_with_other_batch_calls(rig, looped):
    send_all_layouts(rig.cuda, rig.a)
    assert ("makes them one by one" in warnings(rig.a)) == looped


@pytest.mark.fake(devices=2)
def test_finding_a_worker_by_its_gpu_and_refusing_another(rig):
    first, second = rig.cuda.tensor(noise(64)), Cuda(1).tensor(noise(MIB))
    with pytest.raises(
        tensorferry.InvalidError, match=r"'y' is on cuda:1 \(GPU-.*01\).*'a' runs on GPU-.*00"
    ):
        rig.a.send("a/in", {"x": noise(4), "y": second})
    with pytest.raises(tensorferry.InvalidError, match="'y' is on cuda:1, but 'x' is on cuda:0"):
        rig.a.send("a/in", {"x": first, "y": second})
    await_empty(rig.a)
    with pytest.raises(tensorferry.UnreachableError, match="no worker for GPU-.*01.*a is on GPU-"):
        tensorferry.connect(device="cuda:1", wait=0)
    with pytest.raises(tensorferry.DeviceError, match="cuda:2"):
        tensorferry.connect(device="cuda:2")

    late = threading.Timer(0.1, rig.pool.start, ["b", "--device", "cuda:1"])
    late.start()
    with tensorferry.connect(device="cuda:1", wait=WAIT_LIMIT) as b:
        late.join()
        assert b.worker == "b"
        round_trip(b, {"y": second, "small": second[:9], "strided": second[::3]})


@pytest.mark.fake(version=11020)
def test_a_driver_that_is_too_old_is_named(rig):
    with pytest.raises(tensorferry.DeviceError, match="too old.*cuDeviceGetUuid_v2"):
        tensorferry.connect(device="cuda:0")
