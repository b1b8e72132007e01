#!/bin/sh
# Runs on a node. Starts the agent of the image $1 the way Gardener's user data does: with containerd's own tools.
set -eu

agent=/opt/bin/gardener-node-agent
image_root=$(mktemp -d)

ctr images pull --hosts-dir /etc/containerd/certs.d "$1" >/dev/null
ctr images mount "$1" "$image_root" >/dev/null
install -D -m 0755 "$image_root/gardener-node-agent" "$agent"
ctr images unmount "$image_root" >/dev/null
rmdir "$image_root"
exec "$agent" bootstrap --config-dir=/var/lib/gardener-node-agent
