#!/usr/bin/env bash
# Installs tensorferry in each way that docs/guides/install.md gives, and runs the main job
# from there. DIR has what build-dist.sh wrote. All happens in namespaces that have
# only loopback and cannot see the checkout, and that end with the script.
set -euo pipefail
module=github.com/tensorferry/tensorferry

if [ "${1:-}" != --inside ]; then
	release=$(realpath "${1:?usage: check-install.sh DIR}")
	root=$(cd "$(dirname "$0")/.." && pwd)
	python=$("$root/scripts/find-python.sh" numpy pip setuptools wheel)
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	chmod 755 "$work"
	cd "$root"
	go mod download
	cp -r "$release"/{SHA256SUMS,*.tar.gz,*.whl} scripts/testdata/* "$work"
	awk '/^## / { wanted = /wheel|tarball/ } /^```/ { inside = !inside; next } wanted && inside' \
		docs/guides/install.md >"$work/from-the-manual.sh"

	# The working tree, as a repository to install from. With a fixed date, the same tree
	# is the same version, which Go need not compile again.
	export GIT_AUTHOR_DATE=2020-01-01T00:00:00Z GIT_COMMITTER_DATE=2020-01-01T00:00:00Z
	git init -q --bare "$work/repository"
	snapshot=(git --git-dir="$work/repository" --work-tree=. -c user.name=check -c user.email=check@example.invalid)
	"${snapshot[@]}" add -A
	"${snapshot[@]}" -c commit.gpgsign=false commit -q --no-verify -m snapshot

	namespaces=(--mount --net --pid --fork --kill-child --mount-proc)
	[ "$(id -u)" = 0 ] || namespaces+=(--map-root-user)
	cd "$work"
	unshare "${namespaces[@]}" "$root/scripts/check-install.sh" --inside "$root" "$python"
	exit
fi

root=$2 python=$3 work=$PWD
unset PYTHONPATH LD_LIBRARY_PATH "${!TENSORFERRY_@}"
export TENSORFERRY_DIR=$work/run
umask 022
ip link set lo up

fail() {
	echo "$0: $*" >&2
	exit 1
}

# pip_install VENV WHAT... makes an environment that borrows NumPy, torch and pip.
pip_install() {
	"$python" -m venv --without-pip "$1"
	"$python" -c 'import sys; print(*filter(None, sys.path), sep="\n")' >"$(echo "$1"/lib/python*/site-packages)/borrowed.pth"
	"$1/bin/python" -m pip --isolated install -q --no-index --no-build-isolation --no-cache-dir --disable-pip-version-check --force-reinstall --no-deps "${@:2}"
}

# as_user VENV COMMAND... runs a command as a user who is not root, with only the environment on the PATH.
# If no other account can run this Python, a user namespace gives this account another id and no privileges.
user=(setpriv --reuid=65534 --regid=65534 --clear-groups)
"${user[@]}" "$python" -c 'import numpy' 2>/dev/null || user=(unshare --map-user=65534 --map-group=65534)
as_user() {
	local home
	home=$(mktemp -d -p "$work")
	chmod 777 "$home"
	"${user[@]}" env -i -C "$home" HOME="$home" TMPDIR="$home" PATH="$work/$1/bin" "${@:2}"
}

# contents VENV lists the installed package, but for the libraries, which depend on the system that built it.
contents() {
	cut -d, -f1 "$1"/lib/python*/site-packages/tensorferry-*.dist-info/RECORD |
		grep -vE '\.dist-info/|/_bundle/(lib/|licenses/(lib|common-))' | sort
}

# The checkout's sources are covered. Its .cache may have the Python in use.
for folder in "$root"/*/; do mount -t tmpfs none "$folder"; done

# Go sees its module cache where it always is, so that what it has compiled still
# counts, but writes to a layer above it. That cache is also the only proxy.
cache=$(go env GOMODCACHE)
mkdir layer && mount -t tmpfs none layer && mkdir layer/{upper,work}
mount -t overlay overlay -o "lowerdir=$cache,upperdir=$work/layer/upper,workdir=$work/layer/work" "$cache"
export GOPROXY=file://$cache/cache/download GOPRIVATE=$module GOSUMDB=off GOBIN=$work/go
export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=url.file://$work/repository.insteadOf GIT_CONFIG_VALUE_0=https://$module

go install "$module/cmd/tensorferry@latest"
go/tensorferry version | grep "^commit  *$(git -C repository rev-parse --short=12 HEAD)\$" >/dev/null || fail "the installed program does not know its commit"
pip_install from-git "git+file://$work/repository#subdirectory=python"
(
	cd importer
	export CGO_ENABLED=0
	go mod init example.com/importer
	go get "$module/client@latest"
	go build
) 2>importer.log || fail "another module cannot import the client: $(cat importer.log)"
PATH=$work/go:$PATH from-git/bin/python main_job.py importer/importer
echo "ok: go install, and a module that imports the client without cgo"

sha256sum --quiet -c SHA256SUMS
tarball=$(grep -o 'tensorferry-.*-linux-.*' SHA256SUMS)
mkdir "an odd place" links
tar -xzf "$tarball" -C "an odd place" --strip-components=1
ln -s "$work/an odd place/bin/tensorferry" links
pip() { pip_install from-wheel "./$2"; }
# shellcheck disable=SC1091
HOME=$work/home source from-the-manual.sh
for library in "an odd place"/lib/* from-wheel/lib/python*/site-packages/tensorferry/_bundle/lib/*; do
	[ -s "${library%/lib/*}/licenses/${library##*/}.txt" ] || fail "$library has no licence"
done
diff <(contents from-wheel) <(contents from-git) || fail "the wheel and an install from git differ"

# The wheel's module was built from the sdist, but its program was not.
mkdir sdist
tar -xzf "$(grep -oE 'tensorferry-[^-]*\.tar\.gz' SHA256SUMS)" -C sdist --strip-components=1
go -C sdist list -deps ./cmd/tensorferry >/dev/null || fail "the sdist lacks some of the program's source"

# All of the system's libraries that the program would use go, but for the C and C++ runtimes.
for library in $(ldd go/tensorferry | awk '$3 ~ /^\// && $1 !~ /^lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so/ { print $3 }'); do
	mount --bind /dev/null "$(realpath "$library")"
done
! go/tensorferry version >/dev/null 2>&1 || fail "the system's libzmq is not hidden"
home/.local/bin/tensorferry version >/dev/null
PATH=$work/links:$PATH from-wheel/bin/python main_job.py
echo "ok: the tarball, without the system's libzmq"

for venv in from-wheel from-git; do
	as_user $venv python "$work/main_job.py"
	as_user $venv python "$work/first_tensor.py"
	if "$python" -c 'import importlib.util as u; assert u.find_spec("torch")' 2>/dev/null; then
		printed=$(as_user $venv python "$work/first_program.py")
		[ "$printed" = "7 torch.Size([8, 64])" ] || fail "the first program printed: $printed"
	elif [ -n "${CI:-}" ]; then
		fail "$python has no torch"
	else
		echo "skipped: the first program, because $python has no torch"
	fi
	echo "ok: pip install $venv, run without root, Go or the system's libzmq"
done
