"""Faults of the producer's own kernels, and a GPU that is out of memory."""

import numpy as np
import pytest
from gpu_rig import KIB, MIB, WAIT_LIMIT, await_empty, expect, noise, round_trip, warnings

import tensorferry


@pytest.mark.parametrize("block", [True, False])
@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
@pytest.mark.parametrize(
    "_",
    [
        pytest.param(None, id="pending for others", marks=pytest.mark.fake()),
        pytest.param(None, id="done for others", marks=pytest.mark.fake(faults_fire=1)),
    ],
)
def test_a_fault_before_a_send_fails_it(rig, _, device, block):
    a, cuda, stream = rig.start("a", "--device", device), rig.cuda, rig.cuda.stream()
    x = cuda.tensor(noise(MIB))
    round_trip(a, {"warm": x})
    cuda.stall(stream, 0.05)
    cuda.fault(stream)
    with pytest.raises(tensorferry.DeviceError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        a.send("a/in", {"x": x}, stream=stream, block=block, timeout=WAIT_LIMIT).accepted.result()
    await_empty(a)
    assert not a.status()["channels"]
    round_trip(a, {"host": noise(8)})


@pytest.mark.fake(pageable_waits=1)
@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_with_no_memory_for_a_snapshot_a_send_is_ordered_all_the_same(rig, device):
    a, cuda, stream = rig.start("a", "--device", device, "--arena", "256MiB"), rig.cuda, rig.cuda.stream()
    x = cuda.tensor(noise(130, MIB))
    round_trip(a, {"warm": x[0]})
    cuda.tensor(noise(8), allocation=cuda.free_bytes() - MIB)
    tensors = {"dense": x, "strided": x[:, 1 : 4 * KIB], "host": noise(9)}
    cuda.stall(stream, 0.5)
    a.send("a/in", tensors, stream=stream, block=False)
    assert cuda.is_busy(stream)
    cuda.stall(stream, 0, x, 0)
    cuda.sync(stream)
    assert not np.any(x.read_whole())
    expect(a, tensors)
    assert "no memory for a copy" in warnings(a)


@pytest.mark.fake
def test_sends_that_wait_take_a_bounded_part_of_the_gpu(rig):
    a, cuda = rig.start("a", "--arena", "256MiB", "--channel-limit", "1MiB"), rig.cuda
    x = cuda.tensor(noise(130, MIB))
    round_trip(a, {"warm": x[0]})
    a.send("a/in", {"first": noise(MIB)})
    free = cuda.free_bytes()
    transfers = [a.send("a/in", {"x": x}, block=False) for _ in range(5)]
    assert free - cuda.free_bytes() <= 512 * MIB
    assert "through host memory" in warnings(a)
    for transfer in transfers:
        transfer.cancel()
