"""Objects with tensors on GPUs.

A torch without CUDA cannot make such tensors, so here the rig's stand in for them on both sides.
"""

import pickle
import types

import numpy as np
import pytest
from gpu_rig import WAIT_LIMIT, Cuda, noise

from tensorferry import DeviceError, _native, _objects
from tensorferry._objects import arrival, places, torch_reducers

pytestmark = pytest.mark.fake(devices=2)


class OnGpu:
    """A tensor of the rig's, with what pack asks of torch's."""

    is_cuda = True

    def __init__(self, cuda, array):
        self.tensor, self.nbytes = cuda.tensor(array), array.nbytes
        self.__dlpack__, self.__dlpack_device__ = self.tensor.__dlpack__, self.tensor.__dlpack_device__

    def cpu(self):
        return self.tensor.read_whole().view(OnHost)


class OnHost(np.ndarray):
    is_cuda = False


@pytest.fixture
def stand_in(torch, monkeypatch):
    """Has pack take an OnGpu, and unpack allocate the rig's tensors."""
    reduce = torch_reducers.reduce

    def reduce_stand_in(value, add):
        if isinstance(value, OnGpu):
            return add(places.gpu_place(value.tensor.cuda.ordinal), value)
        return reduce(value, add)

    def empty(shape, dtype, device):
        if device.type == "cpu":
            return torch.empty(shape, dtype=dtype)
        return Cuda(device.index).tensor(np.zeros(shape, "u1"))

    library = types.SimpleNamespace(empty=empty, device=torch.device)
    monkeypatch.setattr(torch_reducers, "reduce", reduce_stand_in)
    monkeypatch.setattr(arrival, "_torch", types.SimpleNamespace(load=lambda: library))


def located(tensor):
    if hasattr(tensor, "read_whole"):
        return f"cuda:{tensor.cuda.ordinal}", tensor.read_whole().tobytes()
    return "cpu", tensor.numpy().tobytes()


def test_tensors_of_two_gpus_and_the_cpu_go_back_there_or_where_they_are_told(rig, stand_in, torch):
    arrays = noise(100), noise(5000), noise(7)
    tensors = [OnGpu(rig.cuda, arrays[0]), OnGpu(Cuda(1), arrays[1]), torch.from_numpy(arrays[2])]
    sent = {
        "tensors": tensors,
        "array": np.arange(3),
        "devices": [torch.device("cuda:1"), torch.device("cuda:5")],
    }
    assert _objects.gpu_of(_objects.pack(sent)) == _native.gpu_uuid(1)  # which has more bytes
    assert _objects.gpu_of(_objects.pack(tensors[2])) is None

    rig.a.send_object("a/in", sent, timeout=WAIT_LIMIT)  # its worker has the other GPU
    with rig.a.recv("in", timeout=WAIT_LIMIT) as p:
        for device, wanted in (
            (None, ["cuda:0", "cuda:1", "cpu"]),
            ("cpu", ["cpu"] * 3),
            ("cuda:0", ["cuda:0"] * 3),
        ):
            got = p.to_object(device)
            assert list(map(located, got["tensors"])) == [
                (w, a.tobytes()) for w, a in zip(wanted, arrays, strict=True)
            ]
            assert list(map(str, got["devices"])) == [wanted[1], "cuda:5"]
            assert type(got["array"]) is np.ndarray


def send_from(client, place, array):
    """Sends as a process would that numbers its GPUs in another way."""
    name = f"{place}/0"
    reference = type("Reference", (), {"__reduce__": lambda _: (_objects.rebuild.tensor, (name,))})
    client.send("a/in", {name: array, "pickle": pickle.dumps(reference())}, timeout=WAIT_LIMIT)
    return client.recv("in", timeout=WAIT_LIMIT)


def test_a_gpu_is_found_by_its_uuid(rig, stand_in):
    array = noise(64)
    with send_from(rig.a, f"cuda:0={_native.gpu_uuid(1)}", array) as p:
        assert located(p.to_object()) == ("cuda:1", array.tobytes())
    with send_from(rig.a, "cuda:0=GPU-ffffffff-0000-0000-0000-00000000ffff", array) as p:
        with pytest.raises(DeviceError, match=r"sender's cuda:0 \(GPU-ffff.*does not see that GPU.*device="):
            p.to_object()
        assert located(p.to_object("cpu")) == ("cpu", array.tobytes())
