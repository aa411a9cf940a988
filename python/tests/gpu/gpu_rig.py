"""A model's side of the GPU, with no torch: memory, streams, and tensors that speak DLPack."""

import ctypes
import functools
import os
import struct
import time
from pathlib import Path

import numpy as np

NATIVE = Path(__file__).resolve().parents[3] / "native"
ON_REAL_DRIVER = os.environ.get("TENSORFERRY_TEST_GPU") == "1"
KIB, MIB = 1 << 10, 1 << 20
WAIT_LIMIT = 20
FOR_EVER = 40  # seconds of a stall that outlasts its test

_random = np.random.default_rng(1)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"


def noise(*shape, dtype="u1"):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(_random.bytes(size)), dtype).reshape(shape)


def eventually(condition):
    deadline = time.monotonic() + WAIT_LIMIT
    while not condition():
        assert time.monotonic() < deadline, "it never came to be"
        time.sleep(0.005)


class Cuda:
    """One GPU. It leaves no context current, so the package must bring its own."""

    def __init__(self, ordinal=0):
        self.ordinal, self._library, self._context = ordinal, ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        assert self._library.cuInit(0) == 0
        assert self._library.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), ordinal) == 0
        self._own = self.stream()
        module = self.make("cuModuleLoadData", (NATIVE / "fake/delayed_fill.ptx").read_bytes())
        self._fill = self.make("cuModuleGetFunction", module, b"delayed_fill")

    def attempt(self, name, *arguments):
        self._library.cuCtxPushCurrent_v2(self._context)
        words = [ctypes.c_uint64(one) if isinstance(one, int) else one for one in arguments]
        code = getattr(self._library, name)(*words)
        self._library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
        return code

    def call(self, name, *arguments):
        assert (code := self.attempt(name, *arguments)) == 0, f"{name} failed with {code}"

    def make(self, name, *arguments):
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def stream(self):
        """Returns a new stream that, like torch's, is not ordered with the default one."""
        return self.make("cuStreamCreate", 1)

    def sync(self, stream):
        self.call("cuStreamSynchronize", stream)

    def is_busy(self, stream):
        return all(self.attempt("cuStreamQuery", stream) for _ in range(2))  # the fake's first answer is yes

    def free_bytes(self):
        return self.make("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))

    def stall(self, stream, seconds, tensor=None, value=0):
        """Queues a kernel that waits, and then sets all bytes of the tensor's allocation."""
        address, size = (tensor.base, tensor.whole.nbytes) if tensor else (0, 0)
        words = (ctypes.c_uint64 * 4)(address, size, value, int(seconds * 1e9))
        parameters = (ctypes.c_void_p * 4)(*(ctypes.addressof(words) + 8 * i for i in range(4)))
        self.call("cuLaunchKernel", self._fill, 1, 1, 1, 1024, 1, 1, 0, stream, parameters, None)

    def fault(self, stream):
        """Queues a kernel that writes where there is no memory."""
        self.stall(stream, 0, Tensor(self, 8, *[noise(8)] * 2))

    def tensor(self, array, exportable=True, allocation=0):
        """Copies an array into an allocation of its own, of at least that size."""
        if exportable:
            # A real driver packs smaller ones into one block, and torch never makes them.
            base = self.make("cuMemAlloc_v2", max(array.nbytes, allocation, 2 * MIB * ON_REAL_DRIVER))
        else:
            base = self.make("cuMemAllocAsync", array.nbytes, self._own)
        self.write(base, array)
        return Tensor(self, base, array, array)

    def write(self, address, array):
        self.call("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes, self._own)
        self.sync(self._own)

    def read(self, address, like):
        array = np.empty_like(like)
        self.call("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes, self._own)
        self.sync(self._own)
        return array


class Tensor:
    """It lies in its allocation as the array `host` does in the array `whole`."""

    def __init__(self, cuda, base, whole, host):
        self.cuda, self.base, self.whole, self.host = cuda, base, whole, host
        self._lists = np.array([host.shape, [s // host.itemsize for s in host.strides]], np.int64)
        lists = self._lists.ctypes.data, self._lists.ctypes.data + 8 * host.ndim
        dtype = "iuf".index(host.dtype.kind), 8 * host.itemsize, 1
        offset = host.ctypes.data - whole.ctypes.data
        fields = struct.pack("QiiiBBHQQQ16x", base, 2, cuda.ordinal, host.ndim, *dtype, *lists, offset)
        self._managed = ctypes.create_string_buffer(fields)  # a DLManagedTensor

    def view(self, how):
        return Tensor(self.cuda, self.base, self.whole, how(self.host))

    def __getitem__(self, index):
        return self.view(lambda array: array[index])

    def read_whole(self):
        return self.cuda.read(self.base, self.whole)

    def free(self):
        self.cuda.call("cuMemFree_v2", self.base)

    def __dlpack_device__(self):
        return 2, self.cuda.ordinal

    def __dlpack__(self, stream=None):
        return _new_capsule(self._managed, _CAPSULE_NAME, None)


class Spy:
    """Counts, from now on, the calls of the fake driver in this process or on its main thread."""

    def __init__(self, count, main_thread):
        self._count = lambda symbol: count(symbol.encode(), main_thread)
        self._before = {symbol: self._count(symbol) for symbol in all_calls()}

    def __getitem__(self, symbol):
        return self._count(symbol) - self._before[symbol]

    def called(self):
        return {symbol for symbol in self._before if self[symbol]}


def all_calls():
    records = struct.iter_unpack("=56sQ", Path(os.environ["FAKE_CUDA_COUNTERS"]).read_bytes())
    return {name.rstrip(b"\0").decode(): count for name, count in records}


class Rig:
    """A GPU, and workers. `a` is a client of the worker "a", which runs on that GPU."""

    def __init__(self, pool):
        self.pool = pool

    @functools.cached_property
    def cuda(self):
        return Cuda()

    @functools.cached_property
    def a(self):
        return self.start("a")

    def start(self, name, *flags):
        self.pool.start(name, "--device", "cuda:0", *flags)
        return self.pool.connect(name)

    def spy(self, main_thread=False):
        """Returns a Spy, or None on a real driver."""
        library = ctypes.CDLL("libcuda.so.1")
        return Spy(library.fake_calls, main_thread) if hasattr(library, "fake_calls") else None

    def calls(self, symbol):
        """Returns how often all processes have called the fake driver."""
        return all_calls()[symbol]


def expect(client, tensors, channel="in"):
    """Receives a pass, and compares it with arrays, or with what tensors were made from."""
    with client.recv(channel, timeout=WAIT_LIMIT) as got:
        assert list(got) == list(tensors)
        for name, want in tensors.items():
            want = getattr(want, "host", want)
            assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape), name
            assert np.array_equal(got[name], want), name


def round_trip(client, tensors, **options):
    client.send(f"{client.worker}/in", tensors, timeout=WAIT_LIMIT, **options)
    expect(client, tensors)


def imports(client):
    """Returns how many export buffers the worker has open."""
    return client.status()["device"]["imports"]


def warnings(client):
    return "\n".join(client.status()["warnings"])


def await_empty(client):
    eventually(lambda: client.status()["arena"]["used_bytes"] == 0)
    assert client.status()["tensors"] == 0
