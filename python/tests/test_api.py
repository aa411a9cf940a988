"""The package's names and signatures, against api/python.txt. `make api` rewrites that."""

import ast
import dataclasses
import enum
import inspect
import os
import textwrap
from pathlib import Path

import pytest

import tensorferry
import tensorferry.testing

RECORD = Path(__file__).resolve().parents[2] / "api/python.txt"

# Users get these from a call and never make one, so their constructors are no promise.
HANDED_OUT = {
    *("Assignment", "Client", "Events", "Job", "Operation", "Output", "Pass", "Passes"),
    *("Request", "Reservation", "Runner", "Step", "Task", "Transfer", "Workers"),
}


def is_public(name):
    return (
        not name.startswith("_")
        or name.endswith("__")
        and name not in ("__slots__", "__del__", "__getattr__")
    )


def parse(thing):
    """Reads the source, since what inspect makes of annotations differs between Pythons."""
    if thing.__module__ == "tensorferry._native":
        stub = ast.parse((Path(tensorferry.__file__).parent / "_native.pyi").read_text())
        return next(node for node in stub.body if getattr(node, "name", "") == thing.__name__)
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def signature(node):
    decorators = "".join(f"@{ast.unparse(d)} " for d in node.decorator_list)
    kind = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return f"{decorators}{kind}({ast.unparse(node.args)}){returns}"


def members(cls):
    """Yields the methods, fields and attributes that the class's own source defines."""
    body = parse(cls).body
    for node in ast.walk(ast.Module(body, [])):
        assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if assigned and ast.unparse(node.value) == "self":
            yield node.attr, "attribute"
    fields = [node for node in body if isinstance(node, ast.AnnAssign)]
    for position, node in enumerate(fields):
        default = f" = {ast.unparse(node.value)}" if node.value else ""
        kind = f"field {position}" if issubclass(cls, tuple) or dataclasses.is_dataclass(cls) else "attribute"
        yield node.target.id, f"{kind} {ast.unparse(node.annotation)}{default}"
    for node in body:
        if isinstance(node, ast.Assign):
            name = node.targets[0].id
            yield name, f"member {cls[name].value!r}" if issubclass(cls, enum.Enum) else "attribute"
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            setter = any(ast.unparse(d).endswith(".setter") for d in node.decorator_list)
            yield node.name + "=" * setter, signature(node)


def describe_class(name, cls, made_by_users):
    bases = [
        base.__name__
        for base in cls.__bases__
        if base.__module__ != "tensorferry._native" and base is not object
    ]
    found = {name: f"class({', '.join(bases)})"}
    for base in reversed(cls.__mro__):
        if (
            base is cls
            or base.__module__.startswith("tensorferry")
            and base.__name__ not in tensorferry.__all__
        ):
            found |= {f"{name}.{member}": text for member, text in members(base) if is_public(member)}
    if not made_by_users:
        found.pop(f"{name}.__init__", None)
    return found


def describe():
    found = {"tensorferry.__version__": type(tensorferry.__version__).__name__}
    for module in tensorferry, tensorferry.testing:
        for short in module.__all__:
            name, thing = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isclass(thing):
                found |= describe_class(name, thing, made_by_users=short not in HANDED_OUT)
            else:
                found[name] = signature(parse(thing)) if callable(thing) else type(thing).__name__
    return dict(sorted(found.items()))


def parameters(text):
    """Splits a signature into its positional parameters, its others, and the rest of it."""
    head, _, tail = text.partition("def(")
    node = ast.parse(f"def f({tail}: ...").body[0]
    args = node.args
    ordered = args.posonlyargs + args.args
    defaults = [None] * (len(ordered) - len(args.defaults)) + args.defaults

    def pairs(names, values):
        return [(ast.unparse(n), v and ast.unparse(v)) for n, v in zip(names, values, strict=True)]

    rest = [part and ast.unparse(part) for part in (args.vararg, args.kwarg, node.returns)]
    return (
        pairs(ordered, defaults),
        pairs(args.kwonlyargs, args.kw_defaults),
        [head, len(args.posonlyargs), *rest],
    )


def extends(before, now):
    """Tells whether a function has only gained optional parameters, where they shift no other."""
    if "def(" not in before or "def(" not in now:
        return False
    (ordered, named, rest), (now_ordered, now_named, now_rest) = parameters(before), parameters(now)
    gained = set(now_ordered + now_named) - set(ordered + named)
    shifted = now_ordered[: len(ordered)] != ordered or rest[2] and now_ordered != ordered
    return rest == now_rest and not shifted and set(named) <= set(now_named) and all(d for _, d in gained)


def compare(recorded, current):
    """Words the differences as internal/testutil/record does."""
    breaks = additions = ""
    for name, before in recorded.items():
        now = current.get(name)
        if now is None:
            breaks += f"  removed  {name}: {before}\n"
        elif now != before and extends(before, now):
            additions += f"  extended {name}: {before}\n        to {name}: {now}\n"
        elif now != before:
            breaks += f"  changed  {name}: {before}\n       to  {name}: {now}\n"
    additions += "".join(
        f"  added    {name}: {now}\n" for name, now in current.items() if name not in recorded
    )
    return (breaks and f"BREAKS, for those who rely on the record:\n{breaks}") + (
        additions and f"Additions, which break nobody:\n{additions}"
    )


def test_python_api_is_recorded():
    current = describe()
    report = compare(dict(line.split(": ", 1) for line in RECORD.read_text("utf-8").splitlines()), current)
    if os.environ.get("UPDATE_RECORDS"):
        RECORD.write_text("".join(f"{name}: {text}\n" for name, text in current.items()), "utf-8")
        print(report and f"rewrote {RECORD}\n{report}", end="")
    elif report:
        advice = "If that is meant, run `make api` and commit the result."
        pytest.fail(f"{RECORD} is out of date\n{report}{advice}", pytrace=False)


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        ("def(a, b=1, *, c=2) -> int", ""),
        ("def(a, b=1, d=None, *, e=3, c=2) -> int", "Additions"),
        ("def(a, d=None, b=1, *, c=2) -> int", "BREAKS"),
        ("def(a, b=1, *, c=2, d) -> int", "BREAKS"),
        ("def(a, b=0, *, c=2) -> int", "BREAKS"),
        ("def(a, b=1) -> int", "BREAKS"),
        ("def(a, *, b=1, c=2) -> int", "BREAKS"),
        ("def(a, b=1, *, c=2) -> str", "BREAKS"),
        ("async def(a, b=1, *, c=2) -> int", "BREAKS"),
        ("attribute", "BREAKS"),
        (None, "BREAKS"),
    ],
)
def test_breaks_are_told_from_additions(now, verdict):
    report = compare({"f": "def(a, b=1, *, c=2) -> int"}, {"f": now} if now else {})
    assert report.partition(",")[0] == verdict
