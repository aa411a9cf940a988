#!/bin/sh
# Prints the folder of a toolchain that builds for glibc 2.28. It gets one from conda-forge if there is none.
set -eu
toolchain=$(cd "$(dirname "$0")/.." && pwd)/.cache/tools/manylinux
platform=linux-$(uname -m | sed s/x86_64/64/)

# conda-forge's later builds of ZeroMQ need a newer libstdc++ than manylinux_2_28 allows.
packages="gcc_impl_$platform=12 sysroot_$platform=2.28 zeromq=4.3.4=*_1 python=3.11 setuptools auditwheel=6.6 patchelf"

if [ "$(cat "$toolchain/packages" 2>/dev/null)" != "$packages" ]; then
	rm -rf "$toolchain"
	echo "$packages" | xargs micromamba create -y -q -p "$toolchain" -c conda-forge >&2
	# This compiler would make all that it links search the toolchain for libraries, on every host.
	sed -i 's/%{!static:-rpath [^}]*}//' "$toolchain"/lib/gcc/*/*/specs
	echo "$packages" >"$toolchain/packages"
fi
echo "$toolchain"
