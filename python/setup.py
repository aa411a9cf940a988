"""The compiled module. scripts/build-module.sh builds the same in place."""

from glob import glob

from setuptools import Extension, setup

SHARED = ["../native/driver.c", "../native/batch.c"]  # the worker's driver loading and batches

with open("native/flags.txt") as file:
    flags = file.read().split()

setup(
    ext_modules=[
        Extension(
            "tensorferry._native",
            sources=sorted(glob("native/*.c")) + SHARED,
            depends=glob("native/*.h") + glob("../native/*.h") + ["../native/kernel/kernel.ptx"],
            include_dirs=["../native"],
            libraries=["dl", "m", "pthread"],
            extra_compile_args=flags,
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
