#!/bin/sh
# Installs the named Debian packages, or with none named, those that the build
# lacks. Without the right to, it prints the line that does.
set -eu

missing=
if [ $# -gt 0 ]; then
	missing=" $*"
else
	command -v cc >/dev/null && echo '#include <stdio.h>' | cc -E - >/dev/null 2>&1 || missing="$missing gcc libc6-dev"
	command -v pkg-config >/dev/null || missing="$missing pkg-config"
	pkg-config --exists libzmq 2>/dev/null || missing="$missing libzmq3-dev"
fi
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
$sudo apt-get update -qq
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >&2
