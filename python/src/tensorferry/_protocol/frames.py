"""The numbers of docs/internals/protocol.md that Python uses. The compiled module has the others."""

from typing import Any

#: A decoded frame: its kind, and then its fields.
Frame = tuple[Any, ...]

#: The kind of the frame (NO_ANSWER, failure), with which an inbox says that its connection has ended.
NO_ANSWER = 0

VERSION = 2
MIN_VERSION = 1

HELLO, WELCOME, BYE = range(1, 4)
CANCEL, REPLY, INSPECT = range(9, 12)
PROGRESS = 17
RECV, FETCH, DELIVER = range(21, 24)
PURGE, DROP = 27, 28
SUBSCRIBE, EVENTS, BEGIN, EMIT, CONCLUDE = range(40, 45)
DEPLOY, UNDEPLOY, SUBMIT, SUBMITTED, OUTPUT, TURN, STEER, ACCOUNT = range(45, 53)
ATTACH, WORK, COMPLETE, STAGE, FORGET, DETACHED = range(53, 59)
WEIGHTS = 60
JOB, JOB_NEWS, JOB_QUERY, ENLIST, ASSIGN, JOB_REPORT, JOB_RESULT, HALT = range(67, 75)
EXPLAIN = 79
OPEN_QUEUE, QUEUE_CALL, CACHE_CALL, CACHE_PUT = range(85, 89)
EXISTS, LIST_KEYS = 91, 92

STAGED, ACCEPTED, DONE = range(3)  # the steps of a send
TASK_DONE, TASK_FAILED, TASK_NOT_YET, TASK_SKIPPED = range(4)
COMPLETED, FAILED, INTERRUPTED = range(2, 5)  # how a runner ends a job
GRACEFULLY, AT_ONCE = 2, 3  # how one is stopped
QUEUE_SIZE, QUEUE_RESERVE, QUEUE_GIVE_BACK, QUEUE_TASK_DONE, QUEUE_JOIN, QUEUE_EXIT = range(1, 7)  # verbs
CACHE_MATCH, CACHE_MISSING, CACHE_GET, CACHE_CLEAR = range(1, 5)

MAX_DESCRIPTION = 32 << 20
MAX_TENSORS = 1 << 18
MAX_PASSES = 1 << 16
MAX_PARAMS = 1 << 20
MAX_RESOURCES, MAX_RESOURCE_BYTES = 256, 64 << 10
MAX_REASON = 4096
MAX_NAME = 255
MAX_WORKER_NAME = 64
MAX_WEIGHTS_HEADER = 16 << 20
