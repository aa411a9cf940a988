"""What differs between releases of torch. CI runs this with an old one and a new one too."""

import gc

import numpy as np
import pytest
from support import MIB, WAIT_LIMIT, churn, expect_empty, full_arena, run_python

from tensorferry import Blocks, InvalidError, Rows

DTYPES = (
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 float8_e4m3fn float8_e5m2"
)


def through(a, tensors):
    a.send("a/in", tensors)
    with a.recv("in", timeout=WAIT_LIMIT) as p:
        return p.to_torch()


@pytest.mark.parametrize("name", DTYPES.split())
def test_dtypes_and_layouts(a, torch, name):
    dtype = getattr(torch, name)
    size = torch.empty(0, dtype=dtype).element_size()
    bits = torch.randint(2 if name == "bool" else 256, (4, 6, 8 * size), dtype=torch.uint8)
    x, words = bits.view(dtype), bits.numpy().view(f"u{size}")
    layouts = {"dense": lambda t: t, "swapped": lambda t: t.swapaxes(0, 2), "cut": lambda t: t[1::2, 2, 3:]}
    layouts |= {"one": lambda t: t[1, 2, 3, ...], "none": lambda t: t[:0]}
    tensors = {key: make(x) for key, make in layouts.items()} | {"blocks": Blocks(x, torch.tensor([5, 0]), 1)}
    want = {key: make(words) for key, make in layouts.items()} | {"blocks": words[:, [5, 0]]}
    got = through(a, tensors | {"row": Rows(x)})
    for key, array in (want | {"row.3": words[3]}).items():
        assert (got[key].dtype, got[key].shape) == (dtype, array.shape), key
        assert (
            not array.size or got[key].reshape(-1).view(torch.uint8).numpy().tobytes() == array.tobytes()
        ), key


def test_lazy_views_parameters_and_subclasses_give_their_values(a, torch):
    class Tagged(torch.Tensor):
        pass

    z, weight = torch.randn(3, 4, dtype=torch.complex64), torch.nn.Parameter(torch.randn(3, 4))
    tensors = {
        "conj": z.conj(),
        "neg": z.conj().imag,
        "dense neg": z[:1, :1].conj().imag,
        "parameter": weight,
    }
    tensors |= {"computed": (weight * 2).T, "subclass": torch.randn(5).as_subclass(Tagged)[1:]}
    with torch.inference_mode():
        tensors["inference"] = torch.randn(7)
    for name, got in through(a, tensors).items():
        assert got.tolist() == tensors[name].tolist(), name


def test_a_plain_tensor_takes_no_python(a, torch, monkeypatch):
    monkeypatch.setattr("tensorferry._tensors.torch.convert", None)
    assert through(a, {"x": torch.arange(6.0).view(2, 3).T})["x"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_send_keeps_the_storage_that_a_parameter_had(a, torch):
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)))
    want = {name: value.detach().clone() for name, value in model.named_parameters()}
    with full_arena(a):
        a.send("a/in", dict(model.named_parameters()), block=False)
        model.half()
        gc.collect()
        litter = [torch.full((512, 512), 7.0) for _ in range(12)]
    with a.recv("in", timeout=WAIT_LIMIT) as p:
        assert litter and all(torch.equal(got, want[name]) for name, got in p.to_torch().items())


def test_a_tensor_without_bytes_of_its_own_is_refused_by_name(a, torch):
    class Wrapper(torch.Tensor):
        """It is built as DTensor is."""

        @staticmethod
        def __new__(cls, offset):
            return torch.Tensor._make_wrapper_subclass(cls, (4, 4), (4, 1), offset)

        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    shrunk, freed = torch.ones(MIB), torch.ones(MIB)
    tails = shrunk[MIB // 2 :], freed[8:]
    shrunk.untyped_storage().resize_(16)
    freed.untyped_storage().resize_(0)  # as FSDP does to a parameter
    a.send("a/in", {"bad": torch.ones(MIB // 2)})
    with a.recv("in") as p:
        for bad in Wrapper(0), Wrapper(16), *tails, Blocks(shrunk, [0]):
            with pytest.raises(InvalidError, match="tensor 'bad': .*(no memory of its own|its storage has)"):
                a.send("a/in", {"bad": bad})
        with pytest.raises(InvalidError, match="tensor 'bad': .*storage"):
            p.copy_into({"bad": tails[0]})
    expect_empty(a)


def test_a_slice_of_a_real_dtensor_is_refused_by_name(a, torch, tmp_path):
    if not torch.distributed.is_available() or torch.__version__ < "2.5":
        pytest.skip("this torch has no DTensor")
    output = run_python(f"""
        import torch.distributed.tensor as dt
        from torch import arange, distributed
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", init_method="file://{tmp_path}/group", rank=0, world_size=1)
        whole = dt.distribute_tensor(arange(64.0), dt.init_device_mesh("cpu", (1,)))
        try:
            tensorferry.connect("a").send("a/in", {{"shard": whole[8:]}})
        except tensorferry.InvalidError as error:
            print(error)
        distributed.destroy_process_group()
    """)
    assert "tensor 'shard': this DTensor has no memory of its own" in output


def test_a_list_of_like_tensors_stacks_and_any_other_is_refused(a, torch):
    rows = [torch.randn(3, requires_grad=True).bfloat16() for _ in range(4)]
    got = through(a, {"x": [rows[:2], rows[2:]]})["x"]
    assert got.dtype == torch.bfloat16 and torch.equal(got, torch.stack(rows).view(2, 2, 3))
    for unlike in (
        [torch.ones(2).half(), torch.ones(2).long()],
        [torch.ones(2), np.ones(2, "f4")],
        [torch.ones(()), 1],
    ):
        with pytest.raises(InvalidError, match="tensor 'x': .*unlike things"):
            a.send("a/in", {"x": unlike})
    with pytest.raises(InvalidError, match="tensor 'x': .*not a regular array"):
        a.send("a/in", {"x": [torch.ones(2), torch.ones(3)]})


@pytest.mark.parametrize("target", [lambda saved: saved, lambda saved: Blocks(saved, [0, 1, 2])])
def test_autograd_notices_a_copy_into_what_it_has_saved(a, torch, target):
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    with torch.inference_mode():
        untracked = torch.zeros(3)
    a.send("a/in", {"x": torch.full((3,), 2.0)})
    with a.recv("in") as p:
        p.copy_into({"x": target(saved)})
        p.copy_into({"x": untracked})
    assert untracked.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("size", [5, MIB + 5])
def test_writing_to_a_torch_view_changes_that_view_alone(a, torch, size):
    a.send(["a/in", "a/in"], {"before": torch.ones(3), "x": torch.ones(size), "after": torch.ones(3)})
    with a.recv("in") as first, a.recv("in") as second:
        earlier, written = first.torch_view("x"), first.torch_view("x").add_(1)
        for other in earlier, first.torch_view("x"), second.torch_view("x"), first["x"], first["after"]:
            assert (other == 1).all()
    churn(a)
    assert (written == 2).all() and (earlier == 1).all()
    del written, earlier, other
    expect_empty(a)


def test_integers_of_fewer_bits_are_not_taken_for_bytes(a, torch):
    for name in "uint4", "int4":
        if hasattr(torch, name):
            with pytest.raises(InvalidError, match=name):
                a.send("a/inbox", {"x": torch.empty(4, dtype=getattr(torch, name))})


def test_a_target_whose_elements_share_memory_is_refused(a, torch):
    a.send("a/inbox", {"x": torch.ones(3, 3)})
    with a.recv("inbox") as p, pytest.raises(InvalidError):
        p.copy_into({"x": torch.zeros(9).as_strided((3, 3), (2, 2))})


@pytest.mark.parametrize("size", [8, MIB])
def test_writing_to_the_torch_view_of_a_sent_reservation_changes_that_view_alone(a, torch, size):
    with a.reserve({"x": (size, "U8")}) as r:
        view = r.torch_view("x")
        with pytest.raises(InvalidError):
            r.send("a/in", metadata={1: 2})
        view.fill_(1)
        r.send("a/in")
    with a.recv("in") as p:
        view[::2] = 2
        assert (p["x"] == 1).all() and view[:2].tolist() == [2, 1]
    del view
    expect_empty(a)
