"""What a node may do to its tensors, wherever its neighbours run."""

import contextlib
import itertools
import threading

import numpy as np
import pytest
from support import WAIT_LIMIT

import tensorferry

X = np.arange(4, dtype="f4")


@pytest.fixture(params=["together", "apart"])
def placement(request):
    return request.param


@pytest.fixture(params=["numpy", "torch"])
def device(request, need):
    return need("torch").device("cpu") if request.param == "torch" else None


@pytest.fixture
def run(a, tmp_path):
    """Runs requests that wait for the runners, and returns what each gave, or its error."""

    def run(walks, nodes, placement="together", device=None, inputs=(X,), around=contextlib.nullcontext):
        text = f"{{name: g, inputs: x, placement: {{nodes: [{', '.join(nodes)}], workers: a}}, {walks}}}"
        (tmp_path / "g").write_text(text)
        a.deploy(tmp_path / "g")
        requests = [a.submit("g", {"x": x}, timeout=WAIT_LIMIT) for x in inputs]
        with contextlib.ExitStack() as stack:
            for names in [nodes] if placement == "together" else [[name] for name in nodes]:
                runner = tensorferry.Runner("g", "a", device=device)
                for name in names:
                    runner.node(name)(nodes[name])
                thread = threading.Thread(target=serve, args=(runner, around))
                thread.start()
                stack.callback(runner.client.close)
                stack.callback(thread.join)
                stack.callback(runner.stop)
            return [outcome(request) for request in requests]

    return run


def serve(runner, around):
    with around():
        runner.serve()


def outcome(request):
    try:
        return {name: [one.tolist() for one in tensors] for name, tensors in request.result().items()}
    except tensorferry.Error as error:
        return str(error)


def each(function):
    return lambda batch: [function(task) for task in batch]


def plus(*numbers):
    return [(X + number).tolist() for number in numbers]


@each
def make(task):
    return {"y": task["x"] + 1}


@each
def bump(task):
    y = task["y"]
    y += 10
    return {"z": y}


@each
def bump_items(task):
    for item in task.tensors("y"):
        item += 10
    return {"z": task.tensors("y")}


@each
def look(task):
    return {"z": task.tensors("y")}


BUMP = "{node: bump, inputs: y, outputs: {z: client.bumped}}"
LOOK = "{node: look, inputs: y, outputs: {z: client.seen}}"
#: By who else needs the tensor: the graph, and what it gives.
NEEDED = {
    "a second reader": (
        (
            "walks: {w: [{node: make, inputs: x, outputs: {y: [bump, look]}},"
            " {node: bump, inputs: y, outputs: {z: [look.after, client.bumped]}},"
            " {node: look, inputs: [y, after], outputs: {z: client.seen}}]}"
        ),
        {"bumped": plus(11), "seen": plus(1)},
    ),
    "a later walk": (
        f"walks: {{v: [{{node: make, inputs: x, outputs: {{y: [bump, persist]}}}}, {BUMP}], w: [{LOOK}]}}",
        {"bumped": plus(11), "seen": plus(1)},
    ),
    "the next iteration": (
        (
            "walks: {w: [{node: make, inputs: x, outputs: {y: bump}}, "
            f"{{loop: l, max: 3, body: [{BUMP}]}}]}}"
        ),
        {"bumped": plus(11, 11, 11)},
    ),
    "an accumulator": (
        (
            "walks: {w: [{loop: l, max: 2, accumulate: {y: look}, "
            f"body: [{{node: make, inputs: x, outputs: {{y: bump}}}}, {BUMP}]}}, {LOOK}]}}"
        ),
        {"bumped": plus(11, 11), "seen": plus(1, 1)},
    ),
    "the next chunk": (
        (
            "walks: {v: [{loop: l, max: 2, body: [{node: make, inputs: x, outputs: {y: items.y}}]}],"
            " w: [{node: items, inputs: y, outputs: {z: client.bumped}}]},"
            " partitions: {p: v, q: w}, streams: {items.y: {sliding: [2, 1]}}"
        ),
        {"bumped": plus(11, 11, 11)},
    ),
    "a speculating reader's neighbour": (
        (
            "walks: {w: [{node: make, speculate: true, inputs: x, outputs: {y: [bump, look]}},"
            " {node: bump, speculate: true, inputs: y, outputs: {z: [look.after, client.bumped]}},"
            " {node: look, inputs: [y, after], outputs: {z: client.seen}}]}"
        ),
        {"bumped": plus(11), "seen": plus(1)},
    ),
}


@pytest.mark.parametrize("who", NEEDED)
def test_a_change_in_place_reaches_nobody_else(run, who, placement, device):
    walks, want = NEEDED[who]
    functions = {"make": make, "bump": bump, "look": look, "items": bump_items}
    nodes = {name: function for name, function in functions.items() if f"node: {name}," in walks}
    (got,) = run(walks, nodes, placement, device)
    if device is None:
        assert "read-only" in got and ('node "bump"' in got or 'node "items"' in got)
    else:
        assert got == want


def test_a_dropped_speculative_step_changes_no_final_value(run, torch):
    @each
    def step(task):
        if task.loops["l"] == 1:
            task.stop()
        return {"x": task["x"].add_(1)}

    walks = (
        "walks: {w: [{loop: l, max: 9, final: {x: look.y},"
        f" body: [{{node: step, speculate: true, inputs: x, outputs: {{x: step}}}}]}}, {LOOK}]}}"
    )
    assert run(walks, {"step": step, "look": look}, device="cpu") == [{"seen": plus(2)}]


PAIR = "walks: {w: [{node: make, inputs: x, outputs: {y: bump}}, " + BUMP + "]}"
GATHER = (
    "walks: {w: [{loop: l, max: 3, accumulate: {y: look},"
    " body: [{node: make, inputs: x, outputs: {y: nowhere}}]}, " + LOOK + "]}"
)


class Foreign:
    """An array of another library."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("how", ["itself", "a view", "a buffer", "foreign", "torch", "detached", "wrapped"])
def test_a_reused_buffer_keeps_no_later_value(run, need, how, placement, device):
    buffer = np.zeros(4, "f4")
    if how in ("torch", "detached"):
        buffer = need("torch").zeros(4)
    foreign = Foreign(buffer)
    give = {
        "a view": lambda: buffer[:],
        "a buffer": lambda: np.frombuffer(memoryview(buffer), "f4"),
        "foreign": lambda: foreign,
        "detached": lambda: buffer.detach(),
        "wrapped": lambda: need("torch").from_numpy(buffer),
    }.get(how, lambda: buffer)
    if how == "wrapped":
        need("torch")

    @each
    def fill(task):
        buffer[:] = task.loops["l"]
        return {"y": give()}

    got = run(GATHER, {"make": fill, "look": look}, placement, device)
    assert got == [{"seen": [[0] * 4, [1] * 4, [2] * 4]}]


@pytest.mark.parametrize("how", ["the same", "overlapping", "expanded"])
def test_outputs_that_share_memory_are_changed_apart(run, torch, how, placement):
    def zeros(batch):
        shared = torch.zeros(4 + len(batch))
        views = {
            "the same": lambda i: shared[:4],
            "overlapping": lambda i: shared[i : i + 4],
            "expanded": lambda i: shared[i].expand(4),
        }
        return [{"y": views[how](i)} for i in range(len(batch))]

    got = run(PAIR, {"make": zeros, "bump": bump}, placement, "cpu", [X] * 3)
    assert got == [{"bumped": [[10] * 4]}] * 3


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
def test_a_task_that_is_put_off_must_leave_its_inputs_alone(run, torch, placement, mode):
    offers = itertools.count()

    @each
    def hesitate(task):
        task["y"].add_(10)
        if next(offers) == 0:
            task.not_yet()
        return {"z": task["y"]}

    def rows(batch):
        return [{"y": row} for row in torch.stack([task["x"] for task in batch])]

    nodes = {"make": rows, "bump": hesitate}
    first, second = run(PAIR, nodes, placement, "cpu", [X] * 2, getattr(torch, mode))
    assert 'node "bump"' in first and "changed input 'y' in place" in first
    assert second == {"bumped": plus(10)}


def test_a_task_that_is_put_off_gets_its_inputs_again(run, device, placement):
    offers = itertools.count()

    @each
    def hesitate(task):
        return task.not_yet() if next(offers) < 2 else {"z": task["y"]}

    assert run(PAIR, {"make": make, "bump": hesitate}, placement, device) == [{"bumped": plus(1)}]


def test_an_output_of_inference_mode_can_be_changed(run, torch, placement):
    nodes = {"make": torch.inference_mode()(make), "bump": bump}
    assert run(PAIR, nodes, placement, "cpu") == [{"bumped": plus(11)}]


def test_a_speculating_node_may_reuse_a_buffer_that_leaves(run):
    buffer = np.zeros(1 << 16)

    @each
    def step(task):
        buffer[:] = task.loops["l"]
        return {"x": task["x"], "out": buffer}

    node = "{node: step, speculate: true, inputs: x, outputs: {x: step, out: client}}"
    (got,) = run(f"walks: {{w: [{{loop: l, max: 20, body: [{node}]}}]}}", {"step": step})
    assert [set(out) for out in got["out"]] == [{i} for i in range(20)]


def address(tensor):
    return tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr()


@pytest.mark.parametrize("speculate", ["false", "true"])
@pytest.mark.parametrize("how", ["its own", "rows of one", "transposed", "passed on"])
def test_a_fresh_output_reaches_its_one_reader_without_a_copy(run, need, device, speculate, how):
    given, same = {}, []

    def step(batch):
        same.extend(address(task["x"]) == given[task.id] for task in batch if task.id in given)
        outputs = [(task["x"] + 1).T if how == "transposed" else task["x"] + 1 for task in batch]
        if how == "rows of one":
            stack = np.stack if device is None else need("torch").stack
            outputs = list(stack(outputs))
        if how == "passed on":
            outputs = [
                task["x"] if task.id in given else new for task, new in zip(batch, outputs, strict=True)
            ]
        given.update((task.id, address(x)) for task, x in zip(batch, outputs, strict=True))
        return [{"x": x} for x in outputs]

    node = f"{{node: step, speculate: {speculate}, inputs: x, outputs: {{x: step}}}}"
    walks = f"walks: {{w: [{{loop: l, max: 4, body: [{node}]}}]}}"
    assert run(walks, {"step": step}, device=device, inputs=[X.reshape(2, 2)] * 3) == [{}] * 3
    assert same == [True] * 9


ALONE = "walks: {w: [{node: make, inputs: x, outputs: {y: client}}]}"


def test_a_node_that_forgets_to_return_fails_by_name(run):
    (got,) = run(ALONE, {"make": lambda batch: None})
    assert 'node "make"' in got and "returned None" in got


def test_a_node_may_give_nothing(run):
    offers = itertools.count()

    def hesitate(batch):
        return batch[0].not_yet() if next(offers) == 0 else [None]

    walks = "walks: {w: [{node: make, inputs: x, outputs: {y: client}}, {node: sink, inputs: x}]}"
    assert run(walks, {"make": hesitate, "sink": lambda batch: None}) == [{}]


def test_a_request_that_fails_for_its_batch_says_so(run):
    @each
    def picky(task):
        return {"y": task["x"][3]}

    for got in run(ALONE, {"make": picky}, inputs=[X, X[:1], X]):
        assert "a batch of 3 requests" in got and "another" in got and "IndexError" in got


def test_a_request_that_fails_by_itself_blames_no_batch(run):
    (got,) = run(ALONE, {"make": each(lambda task: 1 / 0)})
    assert "failed the request: ZeroDivisionError" in got


def test_outputs_that_do_not_fit_together_blame_their_batch(run):
    @each
    def inflate(task):
        return {"y": np.zeros(int(task["x"][0]) << 20, "u1")}

    for got in run(ALONE, {"make": inflate}, inputs=[X, X + 32]):
        assert "a batch of 2 requests" in got and "another" in got
