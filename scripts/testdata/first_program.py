"""A new user's first program, which must run after one `pip install`."""

import multiprocessing as mp

import torch

import tensorferry


def decode(q):
    item = q.get()
    print(item["request"], item["kv"][0][0].shape)


if __name__ == "__main__":
    q = tensorferry.Queue(maxsize=8)
    child = mp.get_context("spawn").Process(target=decode, args=(q,))
    child.start()
    q.put({"request": 7, "kv": [(torch.randn(8, 64), torch.randn(8, 64))]})
    child.join()
