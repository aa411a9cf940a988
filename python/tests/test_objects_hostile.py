"""to_object runs no code of the sender's. Each pickle here would leave a mark if it ran."""

import contextlib
import copyreg
import dataclasses
import enum
import os
import pickle
import sys
import typing

import numpy as np
import pytest
from support import WAIT_LIMIT

from tensorferry import InvalidError
from tensorferry._objects import rebuild

HERE = __name__


@dataclasses.dataclass
class Safe:
    value: object = None
    calls: typing.ClassVar = []

    def __call__(self):
        self.calls.append("called")

    @staticmethod
    def reset():
        Safe.calls.append("reset")

    @staticmethod
    def append(item):
        Safe.calls.append(item)


class Other:
    pass


class Colour(enum.Enum):
    RED = 1


def helper(value=0):
    return value


class Call:
    def __init__(self, function, *arguments):
        self.reduction = function, arguments

    def __reduce__(self):
        return self.reduction


def named(module, name):
    return (
        b"".join(pickle.SHORT_BINUNICODE + bytes([len(s)]) + s.encode() for s in (module, name))
        + pickle.STACK_GLOBAL
    )


def value(obj):
    return pickle.dumps(obj, 3)[2:-1]


def program(*parts):
    return b"\x80\x05" + b"".join(parts) + pickle.STOP


@pytest.fixture
def load(a):
    def run(data, allow=(Safe, Colour, helper)):
        a.send("a/in", {"pickle": data}, timeout=WAIT_LIMIT)
        with contextlib.closing(a.recv("in", timeout=WAIT_LIMIT)) as p:  # an error does not put it back
            return p.to_object(allow=allow)

    yield run
    assert not Safe.calls


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_no_function_is_called(load, tmp_path, protocol):
    mark = tmp_path / "mark"
    for words, call in {
        "posix.system": Call(os.system, f"touch {mark}"),
        "eval": Call(eval, f"open({str(mark)!r}, 'w')"),
        "getattr": Call(getattr, Safe, "reset"),
        "open": Call(open, str(mark), "w"),
    }.items():
        with pytest.raises(InvalidError, match=f"needs .*{words}"):
            load(pickle.dumps(call, protocol))
    assert not mark.exists()


def test_torch_does_not_load_a_pickle_within(load, torch, tmp_path):
    inner = pickle.dumps(Call(os.mkdir, str(tmp_path / "mark")), 2)
    with pytest.raises(InvalidError, match=r"needs torch\.storage\._load_from_bytes"):
        load(pickle.dumps(Call(torch.storage._load_from_bytes, inner)))
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (HERE, "Safe.reset"),
        (f"{HERE}.Safe", "reset"),
        (HERE, "helper.__globals__"),
        (HERE, "os.getpid"),
        ("collections", "_sys.exit"),
        ("collections", "OrderedDict.fromkeys"),
        ("numpy", "load"),
        ("numpy", "ndarray"),
        ("numpy", "float32.mro"),
        ("torch", "load"),
        ("torch", "os.getpid"),
        (rebuild.__name__, "np.load"),
        (rebuild.__name__, "_torch.load"),
    ],
)
def test_no_name_leads_through_what_is_allowed(load, torch, module, name):
    with pytest.raises(InvalidError, match=f"needs {module}.{name};"):
        load(program(named(module, name), pickle.EMPTY_TUPLE, pickle.REDUCE))


def test_no_module_is_imported(load, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InvalidError, match=r"needs planted\.Thing"):
        load(program(named("planted", "Thing")))
    for opcode in pickle.REDUCE, pickle.NEWOBJ:
        with pytest.raises(InvalidError, match=r"calls builtins\.str"):
            load(program(named("builtins", "str"), value((b"x", "cp1026")), opcode))
    assert not {"planted", "encodings.cp1026"} & set(sys.modules)


def test_an_instance_is_not_called(load):
    with pytest.raises(InvalidError, match="calls a .*Safe"):
        load(program(named(HERE, "Safe"), b")", pickle.NEWOBJ, b")", pickle.REDUCE))


@pytest.mark.parametrize(
    ("target", "change"),
    [
        (named(HERE, "Safe"), value((None, {"value": 1})) + pickle.BUILD),
        (named(HERE, "Safe"), value(1) + pickle.APPEND),
        (named(HERE, "Safe"), pickle.MARK + value(1) + pickle.APPENDS),
        (named(HERE, "helper"), value((None, {"__defaults__": (1,)})) + pickle.BUILD),
        (named(rebuild.__name__, "sparse"), value({"mark": 1}) + pickle.BUILD),
        (named("fractions", "Fraction"), value((None, {"mark": 1})) + pickle.BUILD),
        (named(HERE, "Colour") + value((1,)) + pickle.REDUCE, value({"_value_": 2}) + pickle.BUILD),
    ],
)
def test_what_the_receiver_has_is_not_changed(load, target, change):
    with pytest.raises(InvalidError, match="tries to change"):
        load(program(target, change))
    assert (Safe.value, helper(), Colour.RED.value, vars(rebuild.sparse)) == (None, 0, 1, {})


def test_an_extension_code_is_refused_even_if_pickle_has_cached_it(load, tmp_path):
    copyreg.add_extension("posix", "mkdir", 240)
    try:
        assert pickle.loads(pickle.dumps(os.mkdir)) is os.mkdir
        with pytest.raises(InvalidError, match="opcode EXT1"):
            load(pickle.dumps(Call(os.mkdir, str(tmp_path / "mark"))))
    finally:
        copyreg.remove_extension("posix", "mkdir", 240)
    assert not (tmp_path / "mark").exists()


def test_bytes_never_become_pointers(load):
    for description in "O", [("a", "O")], ("O", (1,)), "T":
        dtype = Call(rebuild.numpy_dtype, description)
        for call in (
            Call(rebuild.numpy_array, b"A" * 16, dtype, (-1,)),
            Call(rebuild.numpy_scalar, b"A" * 8, dtype),
        ):
            with pytest.raises(InvalidError, match="cannot be built"):
                load(pickle.dumps(call))
    dtype = named(rebuild.__name__, "numpy_dtype") + value(("V8",)) + pickle.REDUCE
    with pytest.raises(InvalidError, match=r"needs numpy\.dtype"):
        load(program(dtype, value((3, "|", None, None, None, 8, 1, 63)), pickle.BUILD))


def test_sparse_indices_are_checked(a, torch):
    parts = torch.tensor([[1 << 40]]), torch.ones(1), (2,), False
    a.send_object("a/in", Call(rebuild.sparse, torch.sparse_coo, parts, False))
    with a.recv("in") as p, pytest.raises(InvalidError, match="cannot be built"):
        p.to_object()


def test_a_damaged_pickle_is_an_error(load):
    whole = pickle.dumps({"a": [1, "two", bytearray(3)]}, 5)
    damaged = [whole[:size] for size in range(len(whole))]
    damaged += [
        b"\xff",
        program(pickle.BYTEARRAY8, (1 << 50).to_bytes(8, "little")),
        program(pickle.NEXT_BUFFER),
    ]
    damaged.append(pickle.dumps(Call(rebuild.tensor, "cpu/0")))
    for data in damaged:
        with pytest.raises(InvalidError):
            load(data)


def test_the_error_names_all_that_is_missing_and_the_pass_can_be_read_again(a):
    a.send_object("a/in", [Safe(Other()), {"x": np.ones(2), "colour": Colour.RED}, Other(), helper])
    with a.recv("in") as p:
        with pytest.raises(
            InvalidError, match=f"needs {HERE}.Colour, {HERE}.Other, {HERE}.helper; add to allow="
        ):
            p.to_object(allow=[Safe])
        assert p.to_object(allow=[Safe, Other, Colour, f"{HERE}.helper"])[3] is helper
        for bad, words in ([3], "takes classes"), (None, "takes classes"), (["no.such"], "cannot be found"):
            with pytest.raises(InvalidError, match=words):
                p.to_object(allow=bad)


@pytest.mark.parametrize(("kind", "text"), [(np.str_, b"a"), (np.bytes_, "a")])
def test_numpy_text_imports_no_codec(load, kind, text):
    with pytest.raises(InvalidError):
        load(pickle.dumps(Call(kind, text, "mac_farsi"), 5))
    assert "encodings.mac_farsi" not in sys.modules
