"""Builds the compiled module, and puts the program and its libraries into the package.

TENSORFERRY_BUNDLE may name a folder that scripts/bundle-program.sh has written. It is then used as it is.
"""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import ExecError, PlatformError

# go-nvml calls functions that NVIDIA's header has deprecated. The Makefile has the same flags.
CGO_CFLAGS = "-O2 -g -Wno-deprecated-declarations"


def output_of(*command: str) -> str | None:
    """Returns what a command prints, or None if it is missing or fails."""
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None


def missing_for_module() -> dict[str, str]:
    """Returns what the module's build lacks, with the Debian package that has each."""
    missing = {}
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    if output_of(*compiler, "-E", "-include", "stdio.h", "-") is None:
        missing[f"a C compiler ({compiler[0]}) with the C library's headers"] = "gcc libc6-dev"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing["Python's headers"] = f"python{sysconfig.get_python_version()}-dev"
    return missing


def missing_for_program() -> dict[str, str]:
    """Returns what the program's build lacks, with the Debian package that has each, if one does."""
    missing = {}
    needed = re.findall(r"^go 1\.(\d+)", Path("go.mod").read_text(), re.MULTILINE)[0]
    found = re.search(r"go1\.(\d+)", output_of("go", "version") or "")
    if not found or int(found[1]) < int(needed):
        missing[f"Go 1.{needed} or later, from https://go.dev/dl/"] = ""
    pkg_config = os.environ.get("PKG_CONFIG", "pkg-config")
    if shutil.which(pkg_config):
        has_libzmq = output_of(pkg_config, "--exists", "libzmq") is not None
    else:
        missing["pkg-config"] = "pkg-config"
        has_libzmq = Path("/usr/include/zmq.h").exists()
    if not has_libzmq:
        missing["libzmq with its headers"] = "libzmq3-dev"
    return missing


def require(missing: dict[str, str]) -> None:
    if not missing:
        return
    lines = ["building tensorferry from source needs these, which are missing:"]
    lines += [f"  - {tool}" for tool in missing]
    packages = " ".join(filter(None, missing.values()))
    if packages:
        lines.append(f"On Debian and Ubuntu, run: sudo apt-get install {packages}")
    lines.append("A wheel of tensorferry needs none of them.")
    raise PlatformError("\n".join(lines))


def run_build(*command: str) -> None:
    env = {"CGO_CFLAGS": CGO_CFLAGS, **os.environ, "CGO_ENABLED": "1"}
    if subprocess.call(command, env=env) != 0:
        raise ExecError("the tensorferry program could not be built; the lines above say why")


def link_to_checkout(bundle: Path) -> None:
    """Makes an editable install run bin/tensorferry, which `make build` keeps up to date."""
    run_build("go", "build", "-o", "bin/tensorferry", "./cmd/tensorferry")
    link = bundle / "bin/tensorferry"
    link.parent.mkdir(parents=True)
    link.symlink_to(os.path.relpath("bin/tensorferry", link.parent))


class BuildModuleAndProgram(build_ext):
    def run(self) -> None:
        prebuilt = os.environ.get("TENSORFERRY_BUNDLE")
        require(missing_for_module() | ({} if prebuilt else missing_for_program()))
        super().run()

        bundle = Path(self.get_ext_fullpath("tensorferry._native")).with_name("_bundle")
        shutil.rmtree(bundle, ignore_errors=True)
        if prebuilt:
            shutil.copytree(prebuilt, bundle)
        elif self.inplace:
            link_to_checkout(bundle)
        else:
            run_build("sh", "scripts/bundle-program.sh", str(bundle))


# scripts/build-module.sh builds the same module in place.
MODULE = Extension(
    "tensorferry._native",
    sources=[*sorted(glob("python/native/*.c")), "native/driver.c", "native/batch.c"],
    depends=[*glob("python/native/*.h"), *glob("native/*.h"), "native/kernel/kernel.ptx"],
    include_dirs=["native"],
    libraries=["dl", "m", "pthread"],
    extra_compile_args=Path("python/native/flags.txt").read_text().split(),
    py_limited_api=True,
)

setup(
    ext_modules=[MODULE],
    cmdclass={"build_ext": BuildModuleAndProgram},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
