"""What only torch on a real GPU can show."""

import os
import subprocess
import sys

import pytest

import tensorferry.testing
from tensorferry import Blocks, Rows

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")

GPU, MIB, WAIT_LIMIT = "cuda:0", 1 << 20, 20
MILLISECOND = 2_000_000  # roughly, in cycles


@pytest.fixture(scope="module")
def a(program):
    workers = tensorferry.testing.workers("a", arena="1GiB", flags=["--device", GPU])
    with workers, tensorferry.connect(device=GPU) as client:
        yield client


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, device=GPU)


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def deliver(client, tensors):
    client.send("a/in", tensors, timeout=WAIT_LIMIT)
    return client.recv("in", timeout=WAIT_LIMIT)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float32", "int64"])
def test_a_mixed_dict_comes_back_bit_for_bit(a, dtype):
    x = (noise(512, 1024) & 0x3F).view(getattr(torch, dtype))  # no NaN, whose bits a copy may change
    tensors = {"large": x, "row": x[3], "transposed": x.T, "stepped": x[1::2, 5::3], "one": x[1, 2]}
    tensors |= {"host": x.cpu(), "mask": noise(9) > 99, "grad": torch.ones(3, device=GPU, requires_grad=True)}
    with deliver(a, tensors) as got:
        for device in GPU, "cpu":
            for name, own in got.to_torch(device).items():
                assert own.device == torch.device(device)
                assert bits(own) == bits(tensors[name]), name


def test_rows_and_blocks(a):
    cache, h, ids = noise(2, 64, 16, 128), noise(8, 4096), torch.tensor([9, 3, 40], device=GPU)
    target = torch.zeros_like(cache)
    with deliver(a, {"kv": Blocks(cache, ids, 1), "h": Rows(h)}) as got:
        got.copy_into({"kv": Blocks(target, [0, 5, 6], 1)})
        assert torch.equal(got.to_torch(GPU, ["h.7"])["h.7"], h[7])
    assert torch.equal(target[:, [0, 5, 6]], cache[:, ids])
    assert not target[:, 7:].any()


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_send_follows_the_current_stream(a, on_side_stream):
    x = noise(512, 1024)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else torch.cuda.default_stream()):
        for i in range(200):
            torch.cuda._sleep(MILLISECOND)
            x.fill_(i)
            with deliver(a, {"large": x, "small": x[0], "also small": x[9], "strided": x[:, ::64]}) as got:
                assert all((view == i).all() for view in got.values()), i


@pytest.mark.parametrize("size", [4096, 4 * MIB])
def test_the_caching_allocator_cannot_reuse_a_source_too_early(a, size):
    for i in range(20):
        x = torch.full((size,), i, dtype=torch.uint8, device=GPU)
        torch.cuda._sleep(5 * MILLISECOND)
        a.send("a/in", {"x": x}, block=False)
        del x
        torch.full((size,), 255, dtype=torch.uint8, device=GPU)
        with a.recv("in", timeout=WAIT_LIMIT) as got:
            assert (got["x"] == i).all()


@pytest.mark.parametrize("size", [4096, 4 * MIB, 160 * MIB])
def test_the_replay_of_a_graph_does_not_change_what_was_sent(a, size):
    out, graph = torch.zeros(size, dtype=torch.uint8, device=GPU), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out.add_(1)
    for _ in range(4):
        graph.replay()
        a.send("a/in", {"out": out, "strided": out[::64]}, block=False)
    out.zero_()
    for step in range(1, 5):
        with a.recv("in", timeout=WAIT_LIMIT) as got:
            assert all((view == step).all() for view in got.values()), step


@pytest.mark.parametrize("block", [True, False])
def test_torch_recovers_from_running_out_of_memory_after_a_send(a, block):
    torch.cuda.empty_cache()
    most = torch.cuda.mem_get_info()[0] * 2 // 3
    for more in range(3):  # each is too large for the last one's block, which torch must give back
        x = torch.empty(most + more * 64 * MIB, dtype=torch.uint8, device=GPU)
        a.send("a/in", {"x": x[: 4 * MIB].fill_(more)}, block=block)
        with a.recv("in", timeout=WAIT_LIMIT) as got:
            assert (got["x"] == more).all()
        del x
    torch.cuda.empty_cache()
    assert a.status()["device"]["imports"] == 1


def test_a_send_that_does_not_block_waits_for_no_kernel(a):
    x = noise(160, MIB)
    torch.cuda.synchronize()
    torch.cuda._sleep(1000 * MILLISECOND)
    for tensors in {"small": x[0], "strided": x[:, :9]}, {"large": x}:
        a.send("a/in", tensors, block=False)
    assert not torch.cuda.current_stream().query()
    for _ in range(2):
        a.recv("in", timeout=WAIT_LIMIT).close()


def run_program(program, **variables):
    env = {**os.environ, **variables}
    env.pop("PYTORCH_ALLOC_CONF", None)
    subprocess.run([sys.executable, "-c", program], env=env, check=True, timeout=60)


def test_a_fault_in_the_model_fails_the_send(a):
    run_program("""
import pytest, tensorferry, torch
x, wrong = torch.zeros(1 << 20, device="cuda:0"), torch.tensor([1 << 30], device="cuda:0")
a = tensorferry.connect("a")
a.send("a/fault", {"x": x}, timeout=20)
x[wrong.clamp(max=0)]  # which loads the kernel
torch.cuda._sleep(100_000_000)
y = x[wrong]
with pytest.raises(tensorferry.DeviceError):
    a.send("a/fault", {"x": x, "y": y}, timeout=20)
""")
    assert a.purge("a/fault") == 1


def test_copy_into_follows_the_current_stream_and_does_not_wait(a):
    x, side = noise(512, 1024), torch.cuda.Stream()
    dense, strided = torch.zeros_like(x), noise(1024, 512).T
    with deliver(a, {"dense": x, "strided": x}) as got, torch.cuda.stream(side):
        for stall in 0, 1000:  # the first round pins, and loads the kernels
            torch.cuda.synchronize()
            torch.cuda._sleep(stall * MILLISECOND)
            dense.zero_()
            got.copy_into({"dense": dense, "strided": strided})
    assert not side.query()
    side.synchronize()
    assert torch.equal(dense, x) and torch.equal(strided, x)


def test_a_graph_can_be_captured_beside_a_copy_but_not_around_one(a):
    x, y, slow, capturing = noise(MIB), noise(MIB), torch.cuda.Stream(), torch.cuda.Stream()
    count, graph = torch.zeros(1, device=GPU).add_(1), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with deliver(a, {"x": x}) as got:
        with torch.cuda.stream(slow):
            torch.cuda._sleep(500 * MILLISECOND)
            got.copy_into({"x": y})
        with torch.cuda.stream(capturing):
            graph.capture_begin()
            count.add_(1)
            with pytest.raises(tensorferry.Timeout):
                a.recv("nothing", timeout=0.1)  # meanwhile the copy is being watched
            with pytest.raises(tensorferry.InvalidError, match="captured"):
                got.copy_into({"x": y})
            graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    assert count.item() == 2 and torch.equal(x, y)


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_allocators_whose_memory_has_no_ipc_handle(a, setting):
    program = """
import tensorferry, torch
x = torch.randint(256, (150, 1 << 20), dtype=torch.uint8, device="cuda:0")
with tensorferry.connect("a") as a:
    for rows, block in (70, True), (70, False), (150, True), (150, False):
        tensors = {"large": x[:rows], "small": x[3, :99], "strided": x[::9, 1:]}
        a.send("a/child", tensors, timeout=20, block=block)
        with a.recv("child", timeout=20) as got:
            assert all(torch.equal(own, tensors[name]) for name, own in got.to_torch("cuda:0").items())
"""
    run_program(program, PYTORCH_CUDA_ALLOC_CONF=setting)


def test_a_queue_keeps_each_tensors_device_unless_get_names_one(a, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_WORKER", "a")
    q, x = tensorferry.Queue(2), noise(MIB)
    expected = x.cpu()
    q.put({"gpu": x, "host": expected})
    q.put([x])
    x.zero_()
    first, (second,) = q.get(), q.get(device="cpu")
    assert [t.device.type for t in (first["gpu"], first["host"], second)] == ["cuda", "cpu", "cpu"]
    assert all(torch.equal(t.cpu(), expected) for t in (first["gpu"], first["host"], second))


def test_an_object_goes_back_to_its_devices(a):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    sent = [
        noise(64, 32).T,
        noise(9).to(last),
        noise(5).cpu(),
        torch.nn.Parameter(torch.randn(3, device=GPU)),
    ]
    a.send_object("a/in", sent, timeout=WAIT_LIMIT)
    with a.recv("in", timeout=WAIT_LIMIT) as p:
        for device in None, "cpu", GPU:
            for got, want in zip(p.to_object(device), sent, strict=True):
                assert got.device == torch.device(device or want.device)
                assert (type(got), got.stride(), bits(got)) == (type(want), want.stride(), bits(want))
