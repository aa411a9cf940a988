#!/bin/sh
# Writes DIR/bin/tensorferry, which finds libzmq and what that needs in DIR/lib
# wherever DIR is moved, and the licences of all that they hold in DIR/licenses.
set -eu
out=$(realpath -m "${1:?usage: bundle-program.sh DIR}")
cd "$(dirname "$0")/.."
for folder in bin lib licenses; do
	rm -rf "${out:?}/$folder"
	mkdir -p "$out/$folder"
done

# A bundle names its commit, even where GOFLAGS leaves that out of other builds.
vcs=auto
git rev-parse HEAD >/dev/null 2>&1 || vcs=false

# Unlike the newer RUNPATH, an RPATH also serves the libraries' own dependencies.
# shellcheck disable=SC2016
go build -buildvcs=$vcs -ldflags='-s -w -extldflags=-Wl,--disable-new-dtags,-rpath,$ORIGIN/../lib' -o "$out/bin/tensorferry" ./cmd/tensorferry

fail() {
	echo "$0: $*" >&2
	exit 1
}

# library_licence NAME PATH copies the terms of the Debian package that has a
# library, with the texts that they refer to, and names its source.
library_licence() {
	file=$(realpath "$2")
	# The package may know the file by its name from before /lib became /usr/lib.
	package=$({ dpkg-query -S "$file" || dpkg-query -S "${file#/usr}"; } 2>/dev/null | sed -n '$s/: .*//p')
	[ -n "$package" ] || fail "no Debian package has $file, so its licence is unknown; build on Debian or Ubuntu"
	terms=/usr/share/doc/${package%:*}/copyright
	cp "$terms" "$out/licenses/$1.txt"
	for text in /usr/share/common-licenses/*; do
		if grep -qF "$text" "$terms"; then install -D -m 644 -t "$out/licenses/common-licenses" "$text"; fi
	done
	dpkg-query -W -f "$1: \${source:Package} \${source:Version}\n" "$package" >>"$out/licenses/SOURCES"
}

# The C and C++ runtimes must be the host's, which its driver was built against.
# shellcheck disable=SC1091
(. /etc/os-release && echo "The libraries are unchanged builds of these source packages of $PRETTY_NAME:") >"$out/licenses/SOURCES"
libraries=$(ldd "$out/bin/tensorferry" | awk '$3 ~ /^\// { print $1, $3 }')
echo "$libraries" | while read -r name path; do
	case $name in
	libc.so* | libm.so* | libdl.so* | libpthread.so* | libresolv.so* | librt.so* | libstdc++.so* | libgcc_s.so*) ;;
	*)
		cp -L "$path" "$out/lib/$name"
		library_licence "$name" "$path"
		;;
	esac
done

modules=$(go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/tensorferry)
echo "$modules" | sort -u | while read -r module folder; do
	find "$folder" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) \
		-exec install -D -m 644 -t "$out/licenses/go/$module" {} +
	[ -d "$out/licenses/go/$module" ] || fail "the module $module has no licence file"
done
# Debian's Go keeps its licence elsewhere. That of golang.org/x is the same text.
cp "$out/licenses/go/golang.org/x/sys/LICENSE" "$out/licenses/go/LICENSE"
install -m 644 LICENSE "$out/LICENSE"
