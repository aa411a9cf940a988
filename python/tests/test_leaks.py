"""The compiled module keeps no object and no memory of a call that has ended."""

from support import run_python


def test_calls_leave_nothing_on_either_heap(a):
    growth = run_python("""
        import contextlib, ctypes, gc, logging
        logging.getLogger("tensorferry").addHandler(logging.NullHandler())
        from tensorferry import Blocks, Message, Raw, Rows
        client, x = tensorferry.connect("a"), np.zeros((4, 6), np.float32)

        def calls(n):
            tensors = {"x": x, "t": x.T, "r": Rows(x), "b": Blocks(x, [1], 1), "raw": Raw(b"ab", "U8", [2]), "l": [n]}
            client.send("a/in", tensors, metadata={"n": str(n)}, timeout=9).done.add_done_callback(id)
            client.send_batch([Message("a/in", {"x": np.zeros(1 << 16)}, key="k")], block=False).accepted.result()
            with client.reserve({"x": (n % 9, "U8")}) as space:
                space["x"][:] = 1
                space.send("a/in")
            for p in client.recv_many("in"):
                dict(p.items()), p.metadata, p.info("x"), p.release("x"), p.fail("why")
            client.fetch("a/k").copy_into({"x": np.zeros(1 << 16)})
            for call in (
                lambda: client.send("a/in", {"x": x, "bad": None}),
                lambda: client.send("nobody/in", {"x": x}),
                lambda: client.recv("empty", timeout=0),
                lambda: client.fetch("a/k")["missing"],
            ):
                with contextlib.suppress(tensorferry.Error):
                    call()
            if n % 10 == 0:
                tensorferry.connect("a").close()

        class Heap(ctypes.Structure):
            _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]

        def measure(count):
            for n in range(count):
                calls(n)
            time.sleep(0.1)
            gc.collect()
            sys._clear_type_cache()  # it keeps some thousand names
            info = ctypes.CDLL(None).mallinfo2
            info.restype = Heap
            return sys.getallocatedblocks(), info().used + info().mapped

        before, after = measure(200), measure(1000)
        print(after[0] - before[0], after[1] - before[1])
    """)
    objects, size = map(int, growth.split())
    assert objects < 300 and size < 24_000, growth
