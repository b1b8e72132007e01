#!/bin/sh
# Cargo's runner: runs the programs of the `testbed` package as root, and all others as they are.
if [ "${CARGO_PKG_NAME:-}" != testbed ] || [ "$(id -u)" -eq 0 ]; then
    exec "$@"
fi
exec sudo --preserve-env env "PATH=$PATH" "CARGO_HOME=${CARGO_HOME:-$HOME/.cargo}" HOME=/root "$@"
