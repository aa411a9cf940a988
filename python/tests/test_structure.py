"""The package's imports, and what its compiled module assumes and links."""

import ast
import graphlib
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np

import tensorferry

PACKAGE = Path(tensorferry.__file__).parent
NATIVE = Path(__file__).resolve().parents[1] / "native"


def imports_of(path, modules):
    """Yields the package's modules that a file imports anywhere, even only for its types."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.relative_to(PACKAGE).parts[: -node.level] + tuple(filter(None, [node.module]))
            for alias in node.names:
                inner = ".".join([*base, alias.name])
                yield inner if inner in modules else ".".join(base)


def test_no_import_goes_in_a_circle():
    paths = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {name: set(imports_of(path, {*paths, "_native"})) for name, path in paths.items()}
    graph["_native"] = set(re.findall(r'FROM\("tensorferry\.([\w.]+)"', (NATIVE / "module.c").read_text()))
    assert "_errors" in graph["_native"] and "_io.session" in graph["_client"]
    assert set().union(*graph.values()) <= set(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_the_module_links_neither_torch_nor_cuda_and_exports_one_name():
    module = tensorferry._native.__file__
    assert module.endswith(".abi3.so")
    needed = re.findall(r"NEEDED +lib(\w+)", subprocess.check_output(["objdump", "-p", module], text=True))
    assert set(needed) <= {"c", "m", "dl", "pthread", "gcc_s", "asan", "ubsan"}
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", module], text=True).split()
    assert [name for name in exported if not name.startswith("_")] == ["PyInit__native"]


def test_our_declarations_match_the_headers_of_numpy_and_torch(torch):
    folders = [sysconfig.get_path("include"), np.get_include(), NATIVE]
    folders += [Path(torch.__file__).parent / "include", Path(sys.prefix) / "include"]
    command = [os.environ.get("CC", "cc"), "-fsyntax-only", *(f"-I{folder}" for folder in folders)]
    subprocess.run([*command, Path(__file__).with_name("abi_check.c")], check=True)

    theirs = (Path(np.get_include()) / "numpy/__multiarray_api.h").read_text()
    names = {"ARRAY_TYPE": "Type", "NEW_FROM_DESCR": "NewFromDescr", "SET_BASE_OBJECT": "SetBaseObject"}
    for ours, name in names.items():
        (index,) = re.findall(rf"#define PyArray_{name}\s[^#]*?PyArray_API\[(\d+)\]", theirs)
        assert f"NUMPY_{ours} = {index}" in (NATIVE / "abi.h").read_text()
