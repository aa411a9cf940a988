import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support import numbered, run_python, take

import tensorferry

ROOT = Path(__file__).resolve().parents[2]


def test_the_wheel_works_outside_the_tree(a, need, tmp_path, monkeypatch):
    if int(need("setuptools").__version__.split(".")[0]) < 71:  # later ones build wheels unaided
        need("wheel")
    source, site = tmp_path / "source", tmp_path / "site"
    unwanted = shutil.ignore_patterns("tests", ".*", "__pycache__", "build", "*.so")
    shutil.copytree(ROOT / "python", source, ignore=unwanted)
    shutil.copytree(ROOT / "native", tmp_path / "native")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, stdout=subprocess.DEVNULL)
    (wheel,) = tmp_path.glob(f"tensorferry-{tensorferry.__version__}-cp311-abi3-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert all(
        (site / "tensorferry" / name).exists() for name in ("py.typed", "_native.pyi", "_native.abi3.so")
    )

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    a.send("a/in", numbered(1))
    output = run_python("""
        with tensorferry.connect("a") as client, client.recv("in") as p:
            client.send("a/inbox", {"x": p["x"] + 1})
        print(tensorferry.__file__)
    """)
    assert output.startswith(str(site)) and take(a) == 2


def test_the_program_has_the_version_of_the_package(program):
    printed = subprocess.run([program, "version", "--json"], check=True, capture_output=True).stdout
    assert json.loads(printed)["version"] == tensorferry.__version__
