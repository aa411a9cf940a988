"""Prints the time from `import tensorferry` to the first tensor received, when no worker runs yet."""

import time


def receive_first():
    import numpy as np

    import tensorferry

    q = tensorferry.Queue()
    q.put(np.arange(512))
    return q.get(timeout=60)


start = time.perf_counter()
received = receive_first()
elapsed = time.perf_counter() - start
assert received.tolist() == list(range(512))
print(
    f"{elapsed:.2f} s from `import tensorferry` to the first tensor, with NumPy's import and the worker's start"
)
