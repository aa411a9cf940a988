"""What becomes of a client's open passes when its connection breaks and the worker lives."""

from support import WAIT_LIMIT, numbered, run_python


def test_an_open_pass_comes_again_as_redelivered(a, b):
    a.send("a/first", numbered(1))
    b.send("a/second", numbered(2))
    output = run_python("""
        import resource
        client = tensorferry.connect("a")
        kept = client.recv("first")
        os.close(lowest := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest, lowest))  # so that b's segment breaks the connection
        try:
            client.recv("second")
        except tensorferry.WorkerLostError as error:
            print(error)
    """)
    assert "ulimit -n" in output
    with a.recv("first", timeout=WAIT_LIMIT) as again:
        assert again.redelivered
    a.recv("second", timeout=WAIT_LIMIT).close()
