#!/bin/sh
# Installs what the build lacks, and those of the named Debian packages that are
# not installed. Without the right to, it prints the one line that does.
set -eu

if ! command -v go >/dev/null; then
	echo "Go is not on the PATH. Install Go 1.26 or later, from https://go.dev/dl/" >&2
	exit 1
fi

missing=
command -v cc >/dev/null && echo '#include <stdio.h>' | cc -E - >/dev/null 2>&1 || missing="$missing gcc libc6-dev"
command -v pkg-config >/dev/null || missing="$missing pkg-config"
pkg-config --exists libzmq 2>/dev/null || missing="$missing libzmq3-dev"
for package; do
	[ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
	echo "Install your system's equivalents of these Debian packages:$missing" >&2
	exit 1
elif [ "$(id -u)" = 0 ]; then
	sudo=
elif sudo -n true 2>/dev/null; then
	sudo=sudo
else
	printf 'Some packages are missing. Run this, then try again:\n\n    sudo apt-get update && sudo apt-get install -y%s\n\n' "$missing" >&2
	exit 1
fi
echo "Installing$missing" >&2
# One broken source fails the update, and need not be the one that has these.
$sudo apt-get update -qq >&2 || true
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
