#!/bin/sh
# Writes DIR/bin/tensorferry, which finds libzmq and what that needs in DIR/lib
# wherever DIR is moved, and the licences of all that they hold in DIR/licenses.
# It uses the compiler in $CC, and the libzmq that pkg-config finds.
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

# Each of the next three functions takes a library's name and file. If its package manager
# installed the file, it prints the package's terms and adds the package to SOURCES.
sources=$out/licenses/SOURCES

conda_terms() {
	record=$(grep -lsF "\"lib/${2##*/}\"" "${2%/lib/*}"/conda-meta/*.json) || return
	package=$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' "$record")
	cat "$package"/info/licenses/* || return
	echo "$1: the conda package $(basename "$record" .json)" >>"$sources"
}

debian_terms() {
	# The package may know the file by its name from before /lib became /usr/lib.
	package=$({ dpkg-query -S "$2" || dpkg-query -S "${2#/usr}"; } 2>/dev/null | sed -n '$s/: .*//p')
	[ -n "$package" ] && cat "/usr/share/doc/${package%:*}/copyright" || return
	dpkg-query -W -f "$1: the Debian source package \${source:Package} \${source:Version}\n" "$package" >>"$sources"
}

rpm_terms() {
	files=$(rpm -qf --licensefiles "$2" 2>/dev/null | grep '^/') || return
	echo "$files" | xargs cat || return
	rpm -qf --queryformat "$1: the source package %{SOURCERPM}\n" "$2" >>"$sources"
}

# library_licence NAME FILE copies a library's terms, with the texts that they refer to. An unknown
# licence does not stop someone who installs from source, but build-dist.sh makes no release with one.
library_licence() {
	terms=$out/licenses/$1.txt
	if ! { conda_terms "$@" || debian_terms "$@" || rpm_terms "$@"; } >"$terms"; then
		rm "$terms"
		echo "$1: $2, whose licence was not found" >>"$sources"
		return
	fi
	for text in /usr/share/common-licenses/*; do
		if grep -qF "$text" "$terms"; then install -D -m 644 -t "$out/licenses/common-licenses" "$text"; fi
	done
	# The LGPL is a set of additions to the GPL.
	gpl=/usr/share/common-licenses/GPL-3
	if [ -f $gpl ] && grep -q 'GNU LESSER' "$terms"; then install -D -m 644 -t "$out/licenses/common-licenses" $gpl; fi
}

# The C and C++ runtimes must be the host's, which its driver was built against.
echo "The libraries are unchanged copies from these places:" >"$sources"
libdir=$("${PKG_CONFIG:-pkg-config}" --variable=libdir libzmq)
libraries=$(LD_LIBRARY_PATH=$libdir${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} ldd "$out/bin/tensorferry")
echo "$libraries" | sed -n 's/^\s*\(\S*\) => \(\/.*\) (0x.*/\1 \2/p' | while read -r name path; do
	case $name in
	libc.so* | libm.so* | libdl.so* | libpthread.so* | libresolv.so* | librt.so* | libstdc++.so* | libgcc_s.so*) ;;
	*)
		cp -L "$path" "$out/lib/$name"
		library_licence "$name" "$(realpath "$path")"
		;;
	esac
done
"$out/bin/tensorferry" version >/dev/null || fail "the program does not run with the libraries in $out/lib"

modules=$(go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/tensorferry)
echo "$modules" | sort -u | while read -r module folder; do
	find "$folder" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) \
		-exec install -D -m 644 -t "$out/licenses/go/$module" {} +
	[ -d "$out/licenses/go/$module" ] || fail "the module $module has no licence file"
done
# Debian's Go keeps its licence elsewhere. That of golang.org/x is the same text.
cp "$out/licenses/go/golang.org/x/sys/LICENSE" "$out/licenses/go/LICENSE"
install -m 644 LICENSE "$out/LICENSE"
