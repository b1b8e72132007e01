#!/bin/bash
# Builds the last commit twice more, outside the checkout. `cargo install` puts the programs into $2/bin, and the
# packages of a clone have to be the very bytes of those in $1.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
packages=$1
installed=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

cargo install --git "file://$checkout" --locked --force --root "$installed" --target-dir install \
    gardener-node-agent gardener-node-init gardenadm

git clone --quiet "$checkout" clone
env -u CARGO_TARGET_DIR clone/packaging/release.sh "$scratch/packages"
if ! diff "$packages/SHA256SUMS" packages/SHA256SUMS; then
    echo "Two builds differ. If the checkout has changes, commit them first." >&2
    exit 1
fi
echo "Two builds give the same bytes."
