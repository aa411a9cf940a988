#!/bin/sh
# Writes a release into DIR: a tarball that needs no libzmq, a wheel, and their checksums.
set -eu
out=$(realpath -m "${1:?usage: build-dist.sh DIR}")
root=$(cd "$(dirname "$0")/.." && pwd)
python=$("$root/scripts/find-python.sh" setuptools wheel)
cd "$root"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022

tree=$work/tree
program=$tree/bin/tensorferry
scripts/bundle-program.sh "$tree"
version=$("$program" version | awk '$1 == "tensorferry" { print $2 }')
name=tensorferry-$version-linux-$(go env GOARCH)

completion() { # SHELL FILE
	mkdir -p "$(dirname "$tree/share/$2")"
	"$program" completion "$1" >"$tree/share/$2"
}
completion bash bash-completion/completions/tensorferry
completion zsh zsh/site-functions/_tensorferry
completion fish fish/vendor_completions.d/tensorferry.fish

# newest PREFIX is the latest version of a system library's symbols that anything here uses.
newest() { objdump -p "$program" "$tree"/lib/* | sed -n "s/.* $1_\([0-9.]*\)\$/\1/p" | sort -V | tail -n 1; }
needs="glibc $(newest GLIBC) or later, and libstdc++ with GLIBCXX_$(newest GLIBCXX)"
cat >"$tree/README" <<EOF
$("$program" version)

It needs $needs.

Run bin/tensorferry where it is, or link to it from a folder on your PATH. It
finds its libraries in lib/, so move the whole folder and not the program alone.
\`bin/tensorferry demo\` shows that it works.

share/ has completion for bash, zsh and fish. LICENSE has the terms of tensorferry,
and licenses/ those of the libraries and Go modules that come with it.
EOF

# setuptools leaves files beside the source, so it gets a copy.
tar -c --exclude=__pycache__ --exclude='*.so' native python/pyproject.toml python/setup.py python/native \
	python/src/tensorferry | tar -x -C "$work"
cp LICENSE "$work/python"
if ! (cd "$work/python" && "$python" -c 'from setuptools import build_meta; build_meta.build_wheel("..")') >"$work/log" 2>&1; then
	cat "$work/log" >&2
	exit 1
fi
wheel=tensorferry-$version-cp311-abi3-linux_$(uname -m).whl

mv "$tree" "$work/$name"
mkdir -p "$out"
tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner -czf "$out/$name.tar.gz" "$name"
mv "$work/$wheel" "$out"
(cd "$out" && sha256sum "$name.tar.gz" "$wheel" >SHA256SUMS)
printf '%s\n' "$1/$name.tar.gz needs $needs" "$1/$wheel"
