#!/bin/sh
# Writes a release into DIR: a wheel, an sdist, a tarball for hosts without Python, and their checksums.
# With micromamba, the wheel and the tarball run on glibc 2.28. Without it, they need this system's glibc.
set -eu
out=$(realpath -m "${1:?usage: build-dist.sh DIR}")
root=$(cd "$(dirname "$0")/.." && pwd)
cd "$root"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022

fail() {
	echo "$0: $*" >&2
	exit 1
}

# quietly COMMAND... prints a command's output only if it fails.
quietly() {
	"$@" >"$work/log" 2>&1 || fail "$* failed: $(cat "$work/log")"
}

machine=$(uname -m)
if command -v micromamba >/dev/null; then
	toolchain=$(scripts/install-toolchain.sh)
	python=$toolchain/bin/python
	export CC="$toolchain/bin/$machine-conda-linux-gnu-gcc" PKG_CONFIG_PATH="$toolchain/lib/pkgconfig"
	# Python's own command for linking would make the module search the toolchain for libraries.
	export LDSHARED="$CC -shared -s"
else
	echo "micromamba is not on the PATH, so this release is not manylinux, and may not run on older systems" >&2
	toolchain=
	python=$(scripts/find-python.sh setuptools wheel)
fi

tree=$work/tree
program=$tree/bin/tensorferry
scripts/bundle-program.sh "$tree"
for library in "$tree"/lib/*; do
	[ -s "$tree/licenses/${library##*/}.txt" ] || fail "no package has the licence of ${library##*/}"
done
version=$("$program" version | awk '$1 == "tensorferry" { print $2 }')
name=tensorferry-$version-linux-$(go env GOARCH)

# setuptools leaves files beside the source, so it gets a copy. The wheel is built from the sdist, and takes
# the tarball's program.
release=$work/release
mkdir "$work/source" "$release"
tar -c --exclude=__pycache__ --exclude='*.so' --exclude='*.egg-info' --exclude=_bundle \
	--anchored --exclude='./.*' --exclude=./bin --exclude=./build --exclude=./dist . | tar -x -C "$work/source"
build() { # sdist|wheel SOURCE DIR
	(cd "$2" && quietly "$python" -c "import sys, setuptools.build_meta as b; b.build_$1(sys.argv[1])" "$3")
}
build sdist "$work/source" "$release"
tar -C "$work" -xzf "$release/tensorferry-$version.tar.gz"
export TENSORFERRY_BUNDLE="$tree"
build wheel "$work/tensorferry-$version" "$work"
if [ -n "$toolchain" ]; then
	quietly env PATH="$toolchain/bin:$PATH" auditwheel repair --only-plat --plat "manylinux_2_28_$machine" \
		--wheel-dir "$release" "$work"/*.whl
else
	mv "$work"/*.whl "$release"
fi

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

mv "$tree" "$work/$name"
tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner -czf "$release/$name.tar.gz" "$name"

mkdir -p "$out"
rm -f "$out/tensorferry-$version"-*.whl
cd "$release"
sha256sum -- * >"$out/SHA256SUMS"
cp -- * "$out"
printf '%s\n' "$1/$name.tar.gz needs $needs" "$1/$(basename ./*.whl)" "$1/tensorferry-$version.tar.gz"
