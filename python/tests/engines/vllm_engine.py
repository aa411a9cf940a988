"""Real vLLM engines, each in a process that is forked from one which has imported vLLM."""

import multiprocessing
import os
import signal
import threading
import traceback

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONNECTOR = {
    "kv_connector": "TensorferryConnector",
    "kv_connector_module_path": "tensorferry.integrations.vllm",
    "kv_role": "kv_both",
}
BLOCK = 32
TIMEOUT = 240

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["vllm_inside"])


class Engine:
    """Its methods are those of vllm_inside.Inside. It starts in the background."""

    def __init__(self, model, connector=CONNECTOR, env=None, **options):
        self._pipe, theirs = _processes.Pipe()
        options = {"model": str(model), "kv_transfer_config": connector, **options}
        self._process = _processes.Process(
            target=_serve, args=(theirs, {**os.environ, **(env or {})}, options)
        )
        self._process.start()
        theirs.close()

    def __getattr__(self, method):
        def call(*arguments, **options):
            self._pipe.send((method, arguments, options))
            assert self._pipe.poll(TIMEOUT), f"the engine is stuck in {method}"
            failure, result = self._pipe.recv()
            if failure:
                raise RuntimeError(failure)
            return result

        return call

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Kills the engine and its ranks."""
        try:
            os.killpg(self._process.pid, signal.SIGKILL)
        except ProcessLookupError:
            self._process.kill()
        self._process.join()
        self._pipe.close()


def _end_with_the_test():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _serve(pipe, env, options):
    import vllm_inside

    os.setpgid(0, 0)
    threading.Thread(target=_end_with_the_test, daemon=True).start()
    os.environ.pop("TENSORFERRY_WORKER", None)
    os.environ.update(env)
    inside = failure = None
    try:
        inside = vllm_inside.Inside(options)
    except Exception:  # noqa: BLE001
        failure = traceback.format_exc()
    while True:
        try:
            method, arguments, keywords = pipe.recv()
        except EOFError:
            _end_with_the_test()
        try:
            pipe.send((failure, inside and getattr(inside, method)(*arguments, **keywords)))
        except Exception:  # noqa: BLE001
            pipe.send((traceback.format_exc(), None))
