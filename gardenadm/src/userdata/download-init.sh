#!/bin/sh
# Downloads a program, unless it is there already. The unit repeats this until it succeeds.
set -eu
url=$1 sha256=$2 program=$3 extra_ca=$4

is_right() {
    [ -f "$1" ] && [ "$(sha256sum <"$1")" = "$sha256  -" ]
}

download() {
    if command -v curl >/dev/null; then
        curl -fsSLg --connect-timeout 20 --speed-time 60 ${1:+--cacert "$1"} -o "$program.new" "$url"
    elif command -v wget >/dev/null; then
        wget -T 60 ${1:+"--ca-certificate=$1"} -O "$program.new" "$url"
    else
        echo "cannot download $program: this image has neither curl nor wget"
        return 1
    fi
}

! is_right "$program" || exit 0
mkdir -p "${program%/*}"
trap 'rm -f "$program.new"' EXIT
{ [ -f "$extra_ca" ] && download "$extra_ca"; } || download ""
is_right "$program.new" || {
    echo "the download of $program does not have the SHA-256 $sha256: check --init-url and --init-sha256"
    exit 1
}
chmod 755 "$program.new"
mv -f "$program.new" "$program"
