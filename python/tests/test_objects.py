"""Objects come back as they were sent, through to_object and through the trusting way that Queue takes."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import os
import pathlib
import pickle
import subprocess
import sys
import threading
import types
import uuid
import warnings

import numpy as np
import pytest
from support import MIB, WAIT_LIMIT, churn, expect_empty, noise, run_python

import tensorferry
from tensorferry import _objects
from tensorferry._objects import packing

Pair = collections.namedtuple("Pair", "key value")


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    number: int
    kv: list

    class Mode(enum.Enum):
        PREFILL = 1


class Labelled(np.ndarray):
    pass


def carry(client, obj, allow=(), device=None, reducers=None):
    client.send("a/in", _objects.pack(obj, reducers), timeout=WAIT_LIMIT)
    with client.recv("in", timeout=WAIT_LIMIT) as p:
        return p.to_object(device, allow=allow)


@pytest.fixture(params=["restricted", "trusted"])
def both(request, a):
    """Carries an object in each of the two ways."""
    return lambda obj, *allow: carry(a, obj, _objects.TRUSTED if request.param == "trusted" else allow)


def test_plain_values_need_no_permission(both):
    sent = [
        *(
            None,
            True,
            -7,
            1 << 100,
            0.5,
            1j,
            "té\ud800",
            b"\0",
            bytearray(b"x"),
            ...,
            range(3),
            slice(1, None),
        ),
        *((), {1, 2}, frozenset([3]), {(1, 2): [{}]}, noise(MIB).tobytes(), bytearray(noise(MIB))),
        *(
            collections.OrderedDict(b=1, a=2),
            collections.defaultdict(list, a=[1]),
            collections.Counter("aab"),
        ),
        *(collections.deque([1, 2], 5), types.SimpleNamespace(a=1), decimal.Decimal("1.10"), uuid.uuid4()),
        *(
            datetime.datetime.now(datetime.UTC),
            datetime.date.min,
            datetime.timedelta(1),
            fractions.Fraction(1, 3),
        ),
        *(
            pathlib.Path("/a"),
            np.float32,
            np.dtype(">i2"),
            np.float64(2),
            np.bool_(True),
            np.datetime64(5, "s"),
        ),
        *(np.str_("a\0"), np.str_(""), np.bytes_(b"a"), np.longdouble(1) / 3),
    ]
    got = both(sent)
    assert got == sent
    assert list(map(type, got)) == list(map(type, sent))


def test_classes_keep_their_types(both):
    sent = Step(7, [Pair(np.arange(3), Step.Mode.PREFILL)])
    got = both(sent, Step, Pair, Step.Mode)
    assert type(got) is Step and type(got.kv[0]) is Pair and got.number == 7
    assert got.kv[0].key.tolist() == [0, 1, 2] and got.kv[0].value is Step.Mode.PREFILL


def test_cycles_and_repeats_stay_one_object(both, torch):
    tensor, array = torch.ones(3, 2).T, np.ones(3)
    sent = {"twice": [tensor, array, tensor, array]}
    sent["self"] = sent
    assert len(_objects.pack(sent)) == 3
    got = both(sent)
    assert got["self"] is got and got["twice"][0] is got["twice"][2] and got["twice"][1] is got["twice"][3]


RECORD = np.dtype({"names": ["a", "b"], "formats": ["u1", ("<f8", 2)], "titles": ["A", None]}, align=True)
ARRAYS = {
    "0-d": np.array(3.5),
    "empty": np.empty((0, 3), "i2"),
    "stepped": np.arange(24).reshape(4, 6)[::-2, 1::2],
    "fortran": np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
    "read-only": np.frombuffer(b"abcd", "u1"),
    "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
    "big-endian": np.arange(6, dtype=">i4").reshape(2, 3).T,
    "text": np.array(["a", "bcd", "e"])[::2],
    "no text": np.empty((0, 2), "U3"),
    "0-d time": np.array("2020-01-02", "M8[D]"),
}


def expect_array(got, sent):
    assert (type(got), got.dtype, got.shape, got.tolist()) == (
        type(sent),
        sent.dtype,
        sent.shape,
        sent.tolist(),
    )
    assert (got.dtype.metadata, got.dtype.isalignedstruct) == (
        sent.dtype.metadata,
        sent.dtype.isalignedstruct,
    )
    assert got.flags.writeable and got.flags.fnc == sent.flags.fnc


def test_arrays_stay_arrays(both):
    for got, sent in zip(both(ARRAYS).values(), ARRAYS.values(), strict=True):
        expect_array(got, sent)
    records = np.array([(1, (2, 3)), (4, (5, 6))], RECORD)
    got = both(records)
    assert got.dtype == RECORD and got.dtype.isalignedstruct and (got == records).all()


def test_the_trusting_way_takes_any_array(a):
    sent = [
        np.array([{"a": 1}, None], object),
        np.array([(1, "x")], [("n", "i4"), ("o", "O")]),
        np.ma.array([1, 2], mask=[True, False]),
        np.rec.array([(1, 2.0)], "i4,f8"),
        np.arange(3).view(Labelled),
        np.zeros(2, np.dtype("f4", metadata={"unit": "m"})),
        np.zeros(2, "V0"),
    ]
    if hasattr(np.dtypes, "StringDType"):
        sent.append(np.array(["a", "b" * 99], np.dtypes.StringDType()))
    for got, array in zip(carry(a, sent, _objects.TRUSTED), sent, strict=True):
        expect_array(got, array)


def dense_tensors(torch):
    x = torch.arange(120.0).reshape(2, 3, 4, 5)
    with warnings.catch_warnings(action="ignore"):
        half_complex = torch.ones(3, 2, dtype=torch.complex32).T
    return {
        "plain": x,
        "0-d": torch.tensor(3),
        "0-d with grad": torch.tensor(3.0, requires_grad=True),
        "empty": torch.empty(0, 4),
        "bool": x > 7,
        "bfloat16": x.bfloat16(),
        "complex32": half_complex,
        "permuted": x.permute(2, 0, 3, 1),
        "channels last": x.contiguous(memory_format=torch.channels_last),
        "expanded": x[0, 0, 0].expand(7, 5),
        "conjugate": (x * 1j).conj(),
        "result": torch.ones(2, requires_grad=True) * 2,
        "parameter": torch.nn.Parameter(x),
        "frozen": torch.nn.Parameter(x, requires_grad=False),
    }


def test_tensors_keep_what_pickle_keeps(both, torch):
    sent = dense_tensors(torch)
    for name, got in both(sent).items():
        want = sent[name]
        assert (type(got), got.dtype, got.shape, got.stride()) == (
            type(want),
            want.dtype,
            want.shape,
            want.stride(),
        ), name
        assert got.requires_grad == want.requires_grad and got.is_leaf and got._base is None, name
        assert torch.equal(got.to(torch.complex128), want.to(torch.complex128)), name


def test_views_of_one_storage_arrive_apart_and_bring_only_their_elements(a, both, torch):
    whole = torch.arange(MIB, dtype=torch.int32)
    marked = whole[:4]
    marked.note = "first"
    sent = [whole[:4], whole[2:10:2], marked, whole[:1].expand(1 << 40)]
    assert sum(tensor.nbytes for tensor in _objects.pack(sent).values()) < 1000
    first, stepped, marked, wide = both(sent)
    first += 100
    assert stepped.tolist() == [2, 4, 6, 8] and marked.tolist() == [0, 1, 2, 3] and marked.note == "first"
    assert wide.shape == (1 << 40,)
    assert first.resize_(1000)[:4].tolist() == [100, 101, 102, 103]


def test_the_result_needs_the_pass_no_more(a, both, torch):
    sent = [torch.from_numpy(noise(MIB)), noise(MIB, 1), noise(MIB, 2).view("S8"), noise(MIB, 3).tobytes()]
    got = both(sent)
    expect_empty(a)
    churn(a)
    assert [bytes(np.asarray(item).data) for item in got] == [bytes(np.asarray(item).data) for item in sent]


@pytest.fixture
def tagged(torch, monkeypatch):
    kind = type("Tagged", (torch.Tensor,), {"__module__": __name__})
    monkeypatch.setitem(globals(), "Tagged", kind)
    return kind


def test_subclasses_and_attributes_arrive(both, torch, tagged):
    tensor = torch.arange(3.0).as_subclass(tagged)
    parameter = torch.nn.Parameter(torch.ones(2))
    sent = [tensor, parameter]
    tensor.owner = sent
    parameter.scale = torch.tensor(2)
    got = both(sent, tagged)
    assert type(got[0]) is tagged and got[0].tolist() == [0, 1, 2] and got[0].owner is got
    assert type(got[1]) is torch.nn.Parameter and got[1].scale == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_meta_tensors_and_constants_arrive(both, torch):
    eye = torch.eye(4)
    sent = [eye.to_sparse(), eye.to_sparse_csr(), eye.to_sparse_bsc((2, 2)), eye.to_sparse().requires_grad_()]
    sent.append(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,)))
    for got, want in zip(both(sent), sent, strict=True):
        assert (got.layout, got.requires_grad) == (want.layout, want.requires_grad)
        assert torch.equal(got.to_dense(), want.to_dense())
    meta = both(torch.empty(2, 3, device="meta"))
    assert meta.is_meta and meta.shape == (2, 3)
    constants = [
        torch.Size([2]),
        torch.bfloat16,
        torch.device("cuda:3"),
        torch.strided,
        torch.per_tensor_affine,
    ]
    assert both(constants) == constants


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantized_and_nested_tensors_and_storages_arrive(both, torch):
    x = torch.randn(2, 3)
    sent = [
        torch.quantize_per_tensor(x, 0.1, 3, torch.quint8),
        torch.quantize_per_channel(x, torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8),
    ]
    for got, want in zip(both(sent, "torch._utils._rebuild_qtensor"), sent, strict=True):
        assert torch.equal(got, want)
    assert both(x.untyped_storage()).tolist() == x.untyped_storage().tolist()
    if not hasattr(torch._utils, "_rebuild_nested_tensor"):
        return  # this torch cannot pickle a nested tensor at all
    nested = both(torch.nested.nested_tensor([x[0], x[1, :2]]), "torch._utils._rebuild_nested_tensor")
    assert [row.tolist() for row in nested.unbind()] == [x[0].tolist(), x[1, :2].tolist()]


def test_a_module_keeps_its_tied_weights(both, torch):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).eval()
    model[2].weight = model[0].weight
    got = both(model, nn.Sequential, nn.Linear, nn.BatchNorm1d)
    x = torch.randn(3, 4)
    assert torch.equal(got(x), model(x)) and got[2].weight is got[0].weight
    assert both(model.state_dict())._metadata == model.state_dict()._metadata


def test_tensors_past_the_limit_of_a_pass_go_inside_the_pickle(both, torch, monkeypatch):
    monkeypatch.setattr(packing, "MAX_TENSORS", 1)
    sent = [np.arange(2), np.arange(6).reshape(2, 3)[:, ::2], *dense_tensors(torch).values()]
    assert len(_objects.pack(sent)) == 2
    for got, want in zip(both(sent), sent, strict=True):
        assert (type(got), got.dtype, got.shape, got.tolist()) == (
            type(want),
            want.dtype,
            want.shape,
            want.tolist(),
        )


def test_reducers_come_before_copyreg_and_do_not_hide_it(a):
    reducers = {types.GeneratorType: lambda numbers: (list, (list(numbers),))}
    assert carry(a, [(n for n in range(2)), 1j], _objects.TRUSTED, reducers=reducers) == [[0, 1], 1j]
    with pytest.raises((TypeError, pickle.PicklingError)):
        _objects.pack(n for n in range(2))


def test_objects_without_torch_tensors_do_not_import_torch(a):
    run_python("""
        from tensorferry import _objects
        with tensorferry.connect("a") as a:
            for allow in (), _objects.TRUSTED:
                a.send("a/in", _objects.pack({"x": np.arange(3), "y": np.float32(1), "z": range(2)}))
                assert a.recv("in").to_object("cpu", allow=allow)["x"].tolist() == [0, 1, 2]
        assert "torch" not in sys.modules
    """)


def test_a_plain_pass_has_no_object(a):
    a.send("a/in", {"x": np.ones(2)})
    with a.recv("in") as p, pytest.raises(tensorferry.InvalidError, match="did not come from send_object"):
        p.to_object()


def test_objects_are_sent_published_and_awaited(a, b):
    sent = {"request": 7, "kv": [(np.arange(3), None)]}
    a.send_object(["b/in", "b/log"], sent, metadata={"step": "1"}, block=False).accepted.result(WAIT_LIMIT)
    a.publish_object("latest", sent)
    asyncio.run(a.asend_object("b/in", sent, metadata={"step": "2"}))
    passes = [b.recv("in"), b.recv("log"), b.fetch("a/latest"), b.recv("in")]
    assert [p.metadata.get("step") for p in passes] == ["1", "1", None, "2"]
    assert [repr(p.to_object()) for p in passes] == [repr(sent)] * 4


def test_what_pickle_refuses_is_invalid(a):
    for obj in lambda: 0, {"lock": threading.Lock()}:
        with pytest.raises(tensorferry.InvalidError, match="cannot be pickled"):
            a.send_object("a/in", obj)
    expect_empty(a)


def test_a_class_of_a_spawned_main_module_is_that_of_its_parent(a, tmp_path):
    (tmp_path / "main.py").write_text("""
import multiprocessing, tensorferry
class Item: pass
def produce():
    with tensorferry.connect("a") as a:
        a.send_object("a/in", Item())
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=produce).start()
    assert type(tensorferry.connect("a").recv("in", timeout=20).to_object(allow=[Item])) is Item
""")
    subprocess.run([sys.executable, tmp_path / "main.py"], check=True, timeout=2 * WAIT_LIMIT)


def test_large_tensors_ask_for_huge_pages_and_freed_pages_are_used_again(a, torch):
    if not pathlib.Path("/sys/kernel/mm/transparent_hugepage").exists() or "asan" in os.environ.get(
        "LD_PRELOAD", ""
    ):
        pytest.skip("it needs huge pages and glibc's allocator")
    run_python("""
        import resource, torch
        with tensorferry.connect("a") as a:
            a.send_object("a/in", [np.ones(1 << 18, "u1") for _ in range(32)])
            with a.recv("in") as p:
                for _ in range(4):
                    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                    p.to_object()
                assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 500
            a.send_object("a/in", torch.ones(1 << 20))
            middle = (got := a.recv("in").to_object()).data_ptr() + (2 << 20)
            for line in open("/proc/self/smaps"):
                first, *rest = line.split()
                if "-" in first:
                    start, end = (int(word, 16) for word in first.split("-"))
                assert first != "VmFlags:" or not start <= middle < end or "hg" in rest
    """)


def test_the_guide_runs(a, torch):
    page = (pathlib.Path(__file__).resolve().parents[2] / "docs/guides/objects.md").read_text()
    program = "".join(block.partition("```")[0] for block in page.split("```python\n")[1:])
    assert run_python(program + "print(step.number)") == "7 torch.Size([8, 64])\n1\n"
