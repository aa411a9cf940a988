"""Every dtype and layout, from Python through the Go program and back, bit for bit."""

import json
import struct

import numpy as np
import pytest
from support import KIB, MIB, WAIT_LIMIT, cli, expect_empty, noise

import tensorferry

NUMPY = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
ML_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
TORCH = {**NUMPY, **ML_DTYPES, "F4": "float4_e2m1fn_x2"}

# Each takes a 4 x 6 x 8 array of either library.
LAYOUTS = {
    "dense": lambda x: x,
    "rank 0": lambda x: x[1, 2, 3, ...],
    "empty": lambda x: x[:, :0],
    "offset": lambda x: x.reshape(-1)[3:],
    "transposed": lambda x: x.swapaxes(0, 2),
    "heads": lambda x: x.swapaxes(0, 1),
    "stepped": lambda x: x[1::2, ::3, 1::2],
    "column": lambda x: x[:, :, 5],
    "narrow": lambda x: x[:, 1:2, 2:4],
}
NUMPY_LAYOUTS = {
    **LAYOUTS,
    "reversed": lambda x: x[::-1, :, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], (3, 6, 5)),
    "fortran": np.asfortranarray,
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1)[::2],
    "scalar": lambda x: x[1, 2, 3],
}
TORCH_LAYOUTS = {**LAYOUTS, "broadcast": lambda x: x[:1, :, :1].expand(3, 6, 5)}


def bits(name, item):
    return noise(4 * 6 * 8 * item) & (1 if name == "BOOL" else 0xFF)


def numpy_cases(dtypes):
    """Returns tensors by name, and what each should arrive as: (dtype, shape, bytes)."""
    tensors, want = {}, {}
    for name, dtype in dtypes.items():
        array = bits(name, dtype.itemsize).view(dtype).reshape(4, 6, 8)
        for layout, make in NUMPY_LAYOUTS.items():
            tensors[f"{name} {layout}"] = value = make(array)
            want[f"{name} {layout}"] = name, np.shape(value), np.asarray(value).tobytes()
    return tensors, want


def torch_cases(torch):
    tensors, want = {}, {}
    for name, own in TORCH.items():
        dtype = getattr(torch, own)
        raw = bits(name, dtype.itemsize)
        tensor = torch.from_numpy(raw).view(dtype).reshape(4, 6, 8)
        twin = raw.view(f"u{dtype.itemsize}").reshape(4, 6, 8)
        for layout, make in TORCH_LAYOUTS.items():
            same = NUMPY_LAYOUTS[layout](twin)
            shape = same.shape
            if name == "F4":  # torch counts pairs
                shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
            tensors[f"{name} {layout}"] = make(tensor)
            want[f"{name} {layout}"] = name, shape, same.tobytes()
    return tensors, want


def contents(p):
    return {name: (*p.info(name)[:2], p.raw(name).tobytes()) for name in p}


def torch_bytes(torch, tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


@pytest.fixture
def through_go(a, b, tmp_path):
    """Checks tensors sent together and alone, and after `get` and `put`. Returns the file and the pass."""

    def check(tensors, want):
        path = tmp_path / "pass.safetensors"
        a.send("b/out", tensors, metadata={"request": "7"})
        cli("get", "--worker", "b", "--channel", "out", "-o", path)
        for name, value in tensors.items():
            a.send("a/alone", {name: value})
            with a.recv("alone", timeout=WAIT_LIMIT) as p:
                assert contents(p) == {name: want[name]}
        cli("put", path, "--worker", "b", "--to", "a/back")
        p = a.recv("back", timeout=WAIT_LIMIT)
        assert contents(p) == want
        assert p.metadata == {"request": "7"}
        return path, p

    return check


def read_file(safetensors, path):
    entries = safetensors.deserialize(path.read_bytes())
    return {name: (e["dtype"], tuple(e["shape"]), bytes(e["data"])) for name, e in entries}


def check_views(p, tensors):
    for name, value in tensors.items():
        view, value = p[name], np.asarray(value)
        assert (view.dtype, view.shape, view.tobytes()) == (value.dtype, value.shape, value.tobytes()), name
        assert view.flags.c_contiguous and view.flags.aligned and not view.flags.writeable, name


def test_numpy(through_go):
    tensors, want = numpy_cases({name: np.dtype(own) for name, own in NUMPY.items()})
    check_views(through_go(tensors, want)[1], tensors)


def test_numpy_and_ml_dtypes_as_safetensors_reads_them(through_go, ml_dtypes, safetensors):
    dtypes = {name: np.dtype(getattr(ml_dtypes, own, own)) for name, own in {**NUMPY, **ML_DTYPES}.items()}
    tensors, want = numpy_cases(dtypes)
    path, p = through_go(tensors, want)
    assert read_file(safetensors, path) == want
    check_views(p, tensors)


def test_torch_as_safetensors_reads_it(through_go, torch, safetensors):
    tensors, want = torch_cases(torch)
    path, p = through_go(tensors, want)
    assert read_file(safetensors, path) == want
    for name, own in p.to_torch().items():
        for got in own, p.torch_view(name):
            shape = (1,) if name == "F4 rank 0" else tensors[name].shape
            assert (got.dtype, got.shape) == (tensors[name].dtype, shape), name
            assert torch_bytes(torch, got) == want[name][2], name


def test_what_safetensors_writes(a, b, torch, need, tmp_path):
    tensors = {
        f"{name} {shape}": torch.from_numpy(bits(name, 8)).view(getattr(torch, own))[:count].reshape(shape)
        for name, own in TORCH.items()
        for shape, count in [((3, 4), 12), ((0, 2), 0), ((1,) if name == "F4" else (), 1)]
    }
    need("safetensors.torch").save_file(tensors, tmp_path / "in.safetensors", {"from": "safetensors"})
    cli("put", tmp_path / "in.safetensors", "--worker", "a", "--to", "b/inbox")
    with b.recv("inbox", timeout=WAIT_LIMIT) as p:
        assert p.metadata == {"from": "safetensors"}
        got = p.to_torch()
    assert got.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch_bytes(torch, got[name]) == torch_bytes(torch, tensor), name


PACKED = {"F4": (3, 8), "F6_E2M3": (2, 8), "F6_E3M2": (16,), "BF16": (6,)}


def test_raw(through_go):
    data = noise(24)[::2]
    tensors = {name: tensorferry.Raw(data, name, shape) for name, shape in PACKED.items()}
    path, p = through_go(tensors, {name: (name, shape, data.tobytes()) for name, shape in PACKED.items()})
    (size,) = struct.unpack_from("<Q", path.read_bytes())
    assert json.loads(path.read_bytes()[8 : 8 + size])["F6_E2M3"]["shape"] == [2, 8]
    with pytest.raises(tensorferry.InvalidError, match=r"'F6_E2M3'.*raw\(\)"):
        p["F6_E2M3"]


def test_raw_as_safetensors_reads_it(through_go, safetensors):
    data = noise(12).tobytes()
    want = {name: (name, shape, data) for name, shape in PACKED.items()}
    path, _ = through_go({name: tensorferry.Raw(data, name, shape) for name, shape in PACKED.items()}, want)
    assert read_file(safetensors, path) == want


def test_tensors_whose_bytes_are_not_plainly_their_values(through_go, torch):
    z = torch.randn(3, 4, dtype=torch.complex64)
    weight = torch.nn.Parameter(torch.randn(3, 4))
    tensors = {"conj": z.conj(), "neg": z.conj().imag, "parameter": weight, "computed": (weight * 2).T}
    tensors["dense neg"] = z[:1, :1].conj().imag
    plain = {name: t.detach().resolve_conj().resolve_neg().numpy() for name, t in tensors.items()}
    through_go(
        tensors, {n: ("C64" if n == "conj" else "F32", x.shape, x.tobytes()) for n, x in plain.items()}
    )


class Foreign:
    """A tensor of a library that this package does not know."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_dlpack(through_go):
    tensors, want = numpy_cases({name: np.dtype(own) for name, own in NUMPY.items() if name != "BOOL"})
    names = [name for name in tensors if name.split(" ", 1)[1] in (*LAYOUTS, "reversed")]
    through_go({name: Foreign(tensors[name]) for name in names}, {name: want[name] for name in names})


def test_dlpack_of_types_that_numpy_lacks(through_go, torch):
    tensors, want = torch_cases(torch)
    names = [name for name in tensors if name.split()[0] in ("BOOL", *ML_DTYPES)]
    through_go({name: Foreign(tensors[name]) for name in names}, {name: want[name] for name in names})


def test_python_values_and_odd_names(through_go):
    tensors = {"": [[1, 2]], "é/ 中": 1.5, "%d": b"abc", "flag": True, "buffer": bytearray(b"xy")}
    want = {
        "": ("I64", (1, 2), struct.pack("<2q", 1, 2)),
        "é/ 中": ("F64", (), struct.pack("<d", 1.5)),
        "%d": ("U8", (3,), b"abc"),
        "flag": ("BOOL", (), b"\1"),
        "buffer": ("U8", (2,), b"xy"),
    }
    through_go(tensors, want)


@pytest.mark.parametrize("size", [192 * KIB, 9 * MIB])
@pytest.mark.parametrize("layout", ["dense", "offset", "transposed", "heads", "reversed"])
def test_large_layouts_both_ways(a, layout, size):
    source = NUMPY_LAYOUTS[layout](noise(size).view(np.uint32).reshape(12, 64, -1))
    target = NUMPY_LAYOUTS[layout](np.zeros(size, np.uint8).view(np.uint32).reshape(12, 64, -1))
    a.send("a/inbox", {"before": noise(3), "x": source, "after": noise(5)})
    with a.recv("inbox") as p:
        assert np.array_equal(p["x"], source) and np.array_equal(p["after"], noise(5))
        p.copy_into({"x": target})
    assert np.array_equal(target, source)
    expect_empty(a)
