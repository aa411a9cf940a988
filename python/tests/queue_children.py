"""What the children of the queue tests run. It imports little, so that they start quickly."""

import os
import signal
import time

import numpy as np


def produce(q, producer, count):
    for number in range(count):
        q.put((producer, number, np.full(100, number)))


def relay(source, target):
    while (item := source.get()) is not None:
        target.put((os.getpid(), item))


def work(q, results):
    while (item := q.get()) is not None:
        results.put(item)
        q.task_done()


def get_later(q, pipe):
    pipe.recv()
    pipe.send(q.get())


def get_and_die(q):
    q.get()
    os.kill(os.getpid(), signal.SIGKILL)


def answer_on_the_pipe_that_comes(q):
    q.get().send("through the pipe")


def produce_for_ever(q):
    while True:
        q.put(np.full(50_000, os.getpid()))


def consume_for_ever(q):
    while True:
        q.get()


class Stalls:
    """It takes for ever to unpickle in another process."""

    def __reduce__(self):
        return _stall_in_a_child, (os.getpid(),)


def _stall_in_a_child(parent):
    if os.getpid() != parent:
        time.sleep(600)
    return "unpickled"
