"""Files that NumPy writes go in, and files that NumPy reads come out."""

import os
import subprocess

import numpy as np
import pytest
from support import WAIT_LIMIT, cli, expect_empty

GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    **{order + code: GRID.astype(order + code) for order in "<>" for code in ("u2", "i4", "i8", "f2", "f8")},
    **{code: (GRID + 1j / (GRID + 1)).astype(code) for code in ("<c8", ">c8", "<c16", ">c16")},
    "fortran": np.asfortranarray(GRID.astype(">f4")),
    "layer/é.weight": GRID % 2 == 0,
    "scalar": np.array(7, ">i2"),
    "empty": np.zeros((3, 0), ">f4"),
}


def check(got, want):
    assert list(got) == list(want)
    for name, array in want.items():
        np.testing.assert_array_equal(got[name], array.astype(array.dtype.newbyteorder("<")), strict=True)


def complaint(*words):
    line = [os.environ["TENSORFERRY_BIN"], *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=WAIT_LIMIT, check=False)
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("arrays", [ARRAYS, {}])
def test_npz_goes_in_and_comes_out(a, tmp_path, save, arrays):
    save(tmp_path / "in.npz", **arrays)
    cli("put", tmp_path / "in.npz", "--worker", "a", "--to", "a/python", "--to", "a/go")
    with a.recv("python", timeout=WAIT_LIMIT) as p:
        check(p, arrays)
    cli("get", "--worker", "a", "--channel", "go", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as out:
        check(out, arrays)


def test_big_endian_npy_is_swapped(a, tmp_path):
    for name in ">i4", ">c16", "fortran":
        np.save(tmp_path / "x.npy", ARRAYS[name])
        cli("put", tmp_path / "x.npy", "--worker", "a", "--to", "a/inbox")
        cli("get", "--worker", "a", "--channel", "inbox", "-o", tmp_path / "out.npy")
        check({"x": np.load(tmp_path / "out.npy")}, {"x": ARRAYS[name]})


def test_only_safetensors_refuses_complex128(a, tmp_path):
    arrays = {"z": ARRAYS["<c16"], "strided": ARRAYS["<c16"].T[::2]}
    a.send("a/inbox", arrays)
    said = complaint("get", "--worker", "a", "--channel", "inbox", "-o", tmp_path / "out.safetensors")
    assert "complex128" in said and "npz" in said and not list(tmp_path.iterdir())
    with a.recv("inbox", timeout=WAIT_LIMIT) as p:
        check(p, arrays)
        assert p.info("z").dtype == "C128"
    del p
    expect_empty(a)


def test_torch_sends_and_receives_complex128(a, torch):
    z = torch.randn(3, 4, dtype=torch.complex128)
    tensors = {"z": z, "transposed": z.T, "conjugate": z.conj()}
    a.send("a/inbox", tensors)
    with a.recv("inbox", timeout=WAIT_LIMIT) as p:
        for name, copy in p.to_torch().items():
            target = torch.zeros_like(copy)
            p.copy_into({name: target})
            for got in copy, target, p.torch_view(name):
                assert got.dtype == z.dtype and torch.equal(got, tensors[name])


def test_archives_of_other_things_are_refused_by_name(a, torch, tmp_path):
    torch.save({"x": torch.ones(3)}, tmp_path / "in.pt")
    np.savez(tmp_path / "in.npz", x=GRID, labels=np.array([{}], object))
    assert "torch.save" in complaint("put", tmp_path / "in.pt", "--worker", "a", "--to", "a/inbox")
    said = complaint("put", tmp_path / "in.npz", "--worker", "a", "--to", "a/inbox")
    assert "labels" in said and "Python objects" in said
