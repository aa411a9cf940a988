"""Jobs routed by labels to runners that the workers start, with weights asked for by hash.

A front worker has the weights and no runner. Two others have the configuration beside
this file. One of those is killed on the way, and every job still gives the right result.
"""

import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import tensorferry
import tensorferry.testing

JOBS = 60


def serve() -> None:
    client = tensorferry.connect()  # to the worker that started this process
    table = client.weights(os.environ["EMBEDDER_WEIGHTS"])["table"]  # shared memory, not a copy

    def embed(job: tensorferry.Assignment) -> dict[str, Any]:
        job.step("lookup")
        vectors = table[job.input["ids"]]
        job.step("pool")
        time.sleep(0.02)  # as a model would
        job.log(f"embedded {len(vectors)} tokens")
        return {"embedding": vectors.mean(axis=0)}

    client.serve_jobs(embed)


def main() -> None:
    random = np.random.default_rng(0)
    table = random.standard_normal((4096, 256), dtype=np.float32)
    with tensorferry.testing.workers("front") as pool, pool.connect("front") as front:
        with tempfile.TemporaryDirectory() as folder:
            save_file({"table": table}, f"{folder}/model.safetensors")
            os.environ["EMBEDDER_WEIGHTS"] = front.put_weights(f"{folder}/model.safetensors")
        for name in ("left", "right"):
            pool.start(name, "--config", str(Path(__file__).with_name("worker.yaml")))

        inputs = [random.integers(0, len(table), 32) for _ in range(JOBS)]
        jobs = [
            front.submit_job({"ids": ids}, channel="embed", labels=["model=tiny-embedder"]) for ids in inputs
        ]
        for number, (ids, job) in enumerate(zip(inputs, jobs, strict=True)):
            result = job.result(timeout=120)
            assert result is not None
            np.testing.assert_array_equal(result["embedding"], table[ids].mean(axis=0))
            if number == JOBS // 3:
                pool.kill("right")

        ran = Counter(job.status()["worker"] for job in jobs)
        retries = front.status()["jobs"]["retries"]
        print(f"{JOBS} jobs gave the right result: {dict(ran)}; {retries} were tried again")


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
