#!/bin/bash
# Installs what the tests and the demo need and this Debian or Ubuntu machine lacks.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# Each package, with a program or a file that it brings.
declare -A needs=(
    [build-essential]=cc
    [ca-certificates]=/etc/ssl/certs/ca-certificates.crt
    [curl]=curl
    [dbus-daemon]=dbus-daemon
    [debian-archive-keyring]=/usr/share/keyrings/debian-archive-keyring.gpg
    [debootstrap]=debootstrap
    [docker-registry]=docker-registry
    [e2fsprogs]=debugfs
    [etcd-server]=etcd
    [iproute2]=ip
    [qemu-system-x86]=qemu-system-x86_64
    [shellcheck]=shellcheck
    [skopeo]=skopeo
    [util-linux]=nsenter
)

as_root=()
((EUID == 0)) || as_root=(sudo)

missing=()
for package in "${!needs[@]}"; do
    proof=${needs[$package]}
    if ! command -v "$proof" >/dev/null && [[ $proof != /* || ! -e $proof ]]; then
        missing+=("$package")
    fi
done

if ((${#missing[@]})); then
    if ! command -v apt-get >/dev/null; then
        echo "Install what Debian calls ${missing[*]}, then try again." >&2
        exit 1
    fi
    echo "Installing with apt-get: ${missing[*]}" >&2
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
    # These two packages start a server that is open to the network. The testbed runs its own.
    for package in "${missing[@]}"; do
        if [[ -d /run/systemd/system && $package =~ ^(docker-registry|etcd-server)$ ]]; then
            "${as_root[@]}" systemctl disable --now "${package%-server}.service"
        fi
    done
fi

# Older releases have promtool only in the server's package, whose installation would start that server.
if ! command -v promtool >/dev/null; then
    echo "Installing with apt-get: promtool" >&2
    "${as_root[@]}" apt-get update -qq
    if [[ $(apt-cache search --names-only '^promtool$') == promtool\ * ]]; then
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends promtool
    else
        scratch=$(mktemp -d)
        trap 'rm -rf "$scratch"' EXIT
        (cd "$scratch" && apt-get download -qq prometheus && dpkg-deb --extract prometheus_*.deb .)
        "${as_root[@]}" install "$scratch/usr/bin/promtool" /usr/local/bin/promtool
    fi
fi

for tool in clippy fmt; do
    if ! cargo "$tool" --version &>/dev/null && command -v rustup >/dev/null; then
        echo "Installing with rustup: ${tool/fmt/rustfmt}" >&2
        rustup component add "${tool/fmt/rustfmt}"
    fi
done
