"""TensorferryStorage, made by SGLang's factory and driven by its cache controller, on its host pools."""

import importlib.machinery
import os
import re
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch._inductor.compile_fx
import torch._inductor.lowering
import transformers.modeling_utils  # noqa: F401
from support import eventually, expect_used


class AbsentPackages:
    """Stands in for large packages that SGLang imports, and that storage never calls.

    torch and transformers are imported before this, so that they find the packages absent.
    """

    def find_spec(self, name, path=None, target=None):
        if name.split(".")[0] in ("triton", "torchvision"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__version__="3.0.0")

    def exec_module(self, module):
        pass


sys.meta_path.append(AbsentPackages())

from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache import device_pool_info
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolTransfer,
)
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context

GUIDE = Path(__file__).resolve().parents[4] / "docs/guides/sglang.md"
PAGE = 4
HASHES = [f"{number:064x}" for number in range(6)]
SOURCE_PAGES, TARGET_PAGES = [5, 0, 3, 7, 1, 2], [1, 6, 2, 0, 4, 5]


def options_of_the_guide():
    """Runs the guide's example, with a stand-in for the engine, and returns the options for the back end."""
    (code,) = re.findall(r"^```py\n(.*?)^```", GUIDE.read_text(), re.DOTALL | re.MULTILINE)
    names = {}
    with mock.patch("sglang.Engine", dict):
        exec(code, names)  # noqa: S102
    with get_context().override_server_args(**names["engine"]):  # It refuses names that SGLang lacks.
        return names["storage"]


OPTIONS = options_of_the_guide()


@pytest.fixture(autouse=True)
def server(monkeypatch):
    torch.set_num_threads(1)  # The threads of torch do not survive a fork.
    monkeypatch.setenv("TENSORFERRY_WORKER", "a")
    with get_context().override_server_args(model_path="makers/model"):
        yield


def host_pool(layout="page_first", dtype=torch.bfloat16, seed=None):
    layers = tuple(torch.zeros(16, 2, 8, dtype=dtype) for _ in range(3))
    pointers = torch.zeros(3, dtype=torch.uint64)
    buffers = device_pool_info.KVBuffers(
        k=layers,
        v=layers,
        k_data_ptrs=pointers,
        v_data_ptrs=pointers,
        layout=device_pool_info.KVBufferLayout.NHD,
    )
    info = device_pool_info.MHABufferInfo(
        buffers=buffers,
        page_size=PAGE,
        head_num=2,
        head_dim=8,
        v_head_dim=8,
        dtype=dtype,
        device=torch.device("cpu"),
    )
    pool = MHATokenToKVPoolHost(
        info, 2, 0, PAGE, layout, False, device_capacity_tokens=16, start_layer=0, end_layer=3
    )
    pool.kv_buffer.zero_()
    if seed is not None:
        pool.kv_buffer.view(torch.uint8).random_(generator=torch.Generator().manual_seed(seed))
    return pool


def storage(pool=None, options=(), **settings):
    defaults = {
        "tp_rank": 0,
        "tp_size": 2,
        "pp_rank": 0,
        "pp_size": 1,
        "attn_cp_rank": 0,
        "attn_cp_size": 1,
        "is_mla_model": False,
        "enable_storage_metrics": False,
        "is_page_first_layout": True,
        "model_name": "served",
    }
    config = HiCacheStorageConfig(**{**defaults, **settings}, extra_config={**OPTIONS, **dict(options)})
    pool = pool or host_pool(seed=1)
    backend = StorageBackendFactory.create_backend("dynamic", config, pool)
    backend.register_mem_pool_host(pool)
    backend.on_host_pools_registered()
    return backend


def controller(backend, interface_v1=True):
    """Makes as much of a controller as moves pages, since its constructor needs a GPU."""
    made = HiCacheController.__new__(HiCacheController)
    made.storage_backend, made.storage_host_pool, made.page_size = backend, backend.mem_pool_host, PAGE
    made.storage_stop_event = threading.Event()
    made.page_get_func = made._page_get_zero_copy if interface_v1 else made._generic_page_get
    made.page_set_func = made._page_set_zero_copy if interface_v1 else made._generic_page_set
    return made


def indices(pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])


def back_up(backend, interface_v1=True, pages=6):
    operation = SimpleNamespace(
        hash_value=HASHES[:pages],
        host_indices=indices(SOURCE_PAGES[:pages]),
        prefix_keys=None,
        completed_tokens=0,
    )
    controller(backend, interface_v1)._page_backup(operation)
    return operation.completed_tokens // PAGE


def prefetch(backend, interface_v1=True):
    operation = SimpleNamespace(request_id="request", is_terminated=lambda: False)
    return controller(backend, interface_v1).page_get_func(operation, HASHES, indices(TARGET_PAGES))


def page_bytes(pool, pages):
    return [pool.get_data_page(page * PAGE).view(torch.uint8).tolist() for page in pages]


@pytest.mark.parametrize("interface_v1", [False, True])
@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
def test_pages_outlive_the_process_that_saved_them(layout, interface_v1, a, in_another_process):
    def save_and_crash():
        backend = storage(host_pool(layout, seed=1))
        assert back_up(backend, interface_v1, pages=4) == 4
        held = backend._client._connected().cache("sglang:served").get(backend._keys("kv", HASHES))
        assert len(held) == 4
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_another_process(save_and_crash) == -signal.SIGKILL
    target = host_pool(layout)
    backend = storage(target)
    assert backend.batch_exists(HASHES) == prefetch(backend, interface_v1) == 4
    assert page_bytes(target, TARGET_PAGES[:4]) == page_bytes(host_pool(layout, seed=1), SOURCE_PAGES[:4])
    assert page_bytes(target, TARGET_PAGES[4:]) == page_bytes(host_pool(layout), [0, 0])
    backend.clear()
    assert backend.batch_exists(HASHES) == 0
    expect_used(a, 0)


def test_single_pages(a):
    backend = storage()
    page = backend.mem_pool_host.get_data_page(0)
    assert not backend.exists("key") and backend.get("key", torch.empty_like(page)) is None
    assert backend.set("key", page) and backend.set("key", page) and backend.exists("key")
    for got in backend.get("key", torch.empty_like(page)), backend.get("key"):
        assert torch.equal(got.view(torch.uint8), page.view(torch.uint8))
    assert backend.get("key", torch.empty(3)) is None


def test_whatever_changes_the_bytes_changes_the_keys(a):
    assert back_up(storage()) == storage(dp_rank=1).batch_exists(HASHES) == 6
    others = [
        *(storage(model_name="other"), storage(tp_rank=1), storage(tp_size=4), storage(pp_rank=1)),
        *(storage(attn_cp_rank=1), storage(options={"weights_id": "2"})),
        *(storage(host_pool("layer_first")), storage(host_pool(dtype=torch.float16))),
    ]
    assert [other.batch_exists(HASHES) for other in others] == [0] * len(others)
    for settings in {"model_path": "makers/tuned"}, {"revision": "v2"}, {"quantization": "fp8"}:
        with get_context().override_server_args(**{"model_path": "makers/model", **settings}):
            assert storage().batch_exists(HASHES) == 0, settings


def test_other_weights_at_one_path_share_nothing(a, tmp_path, in_another_process):
    def save():
        assert back_up(storage()) == 6

    def expect(pages):
        def check():
            assert storage().batch_exists(HASHES) == pages

        assert in_another_process(check) == 0

    (tmp_path / "model.safetensors").write_bytes(b"first")
    os.utime(tmp_path / "model.safetensors", (1, 1))
    with get_context().override_server_args(model_path=str(tmp_path)):
        assert in_another_process(save) == 0
        expect(6)
        (tmp_path / "model.safetensors").write_bytes(b"other")
        expect(0)


def test_another_commit_on_the_hub_shares_nothing(a, tmp_path, in_another_process):
    def download(commit):
        for name, text in ("refs/main", commit), (f"snapshots/{commit}/config.json", "{}"):
            path = tmp_path / "models--makers--model" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    with get_context().override_server_args(model_path="makers/model", download_dir=str(tmp_path)):
        download("1" * 40)
        assert in_another_process(lambda: sys.exit(back_up(storage()))) == 6
        assert in_another_process(lambda: sys.exit(storage().batch_exists(HASHES))) == 6
        download("2" * 40)
        assert in_another_process(lambda: sys.exit(storage().batch_exists(HASHES))) == 0


@pytest.mark.parametrize("update", [{"weight_version": "2"}, {"model_path": "makers/tuned"}])
def test_a_server_that_is_given_other_weights_misses(update, a):
    backend = storage()
    assert back_up(backend) == 6
    get_context().override("test", **update)
    assert backend.batch_exists(HASHES) == 0


def hybrid(seed=None, **settings):
    backend = storage(**settings)
    for number, name in enumerate(["indexer", "mamba", "draft"]):
        backend.register_mem_host_pool_v2(host_pool(seed=seed and seed + number), name)
    return backend


def transfer(name, numbers, policy=PoolHitPolicy.ALL_PAGES):
    return PoolTransfer(
        name, indices(numbers), keys=[HASHES[number] for number in numbers], hit_policy=policy
    )


def test_a_hybrid_model_resumes_only_where_every_pool_has_its_pages(a):
    first, second = hybrid(seed=2), hybrid()
    back_up(first)
    saved = first.batch_set_v2([transfer("indexer", [0, 1, 2, 3, 4]), transfer("mamba", [1, 3, 5])])
    assert saved == {"indexer": [True] * 5, "mamba": [True] * 3}
    wanted = [transfer("indexer", range(6)), transfer("mamba", [5], PoolHitPolicy.TRAILING_PAGES)]
    found = second.batch_exists_v2(HASHES, wanted)
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (4, [2, 4])
    assert found.extra_pool_hit_pages == {"kv": 6, "indexer": 5, "mamba": 6}
    assert (
        second.batch_exists_v2(HASHES, [transfer("mamba", [4, 5], PoolHitPolicy.TRAILING_PAGES)]).kv_hit_pages
        == 0
    )
    got = second.batch_get_v2([transfer("indexer", [3, 4, 5]), transfer("mamba", [3])])
    assert got == {"indexer": [True, True, False], "mamba": [True]}
    for name in "indexer", "mamba":
        assert page_bytes(second.registered_pools[name], [3]) == page_bytes(first.registered_pools[name], [3])


def test_ranks_share_only_the_pools_that_are_replicated(a):
    first, second = hybrid(seed=2, is_mla_model=True), hybrid(is_mla_model=True, tp_rank=1)
    transfers = [transfer(name, [0]) for name in ("indexer", "mamba", "draft")]
    back_up(first)
    first.batch_set_v2(transfers)
    assert second.batch_exists(HASHES) == 6
    assert second.batch_get_v2(transfers) == {"indexer": [True], "mamba": [False], "draft": [False]}


@pytest.mark.parametrize("interface_v1", [False, True])
def test_a_pool_whose_pages_are_only_markers(interface_v1, a):
    backend = storage(LogicalHostPool(32, PAGE))
    assert back_up(backend, interface_v1, pages=4) == prefetch(backend, interface_v1) == 4


@pytest.mark.parametrize("interface_v1", [False, True])
def test_a_lost_worker_or_entry_is_a_miss(interface_v1, pool):
    backend = storage()
    assert back_up(backend, interface_v1) == 0
    pool.start("a")
    eventually(lambda: back_up(backend, interface_v1) == 6)
    pool.kill("a")
    assert (
        backend.batch_exists(HASHES) == prefetch(backend, interface_v1) == back_up(backend, interface_v1) == 0
    )
    backend.clear()
    pool.start("a")
    assert prefetch(backend, interface_v1) == 0
    eventually(lambda: back_up(backend, interface_v1) == 6)
    backend.close()
    backend.close()
    assert backend.batch_exists(HASHES) == 0


def test_a_full_cache_reports_the_pages_that_it_left_out(pool):
    pool.start("b", "--cache", "256KiB")
    backend = storage(options={"worker": "b"})
    assert not backend.batch_set(HASHES, [torch.zeros(64 << 10, dtype=torch.uint8)] * 6)
    assert 0 < backend.batch_exists(HASHES) <= 4
