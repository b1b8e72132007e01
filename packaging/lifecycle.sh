#!/bin/sh
# What the agent's .deb and .rpm do to a machine. Each of their scripts is this file and a few lines that call it.
# Nothing here touches the kubelet, containerd, or the files that a config brought.
set -e

root=${DPKG_ROOT:-}
state=$root/var/lib/gardener-node-agent
units="gardener-node-init.service gardener-node-agent-guard.service gardener-node-agent.service"

systemd_runs() {
    [ -z "$root" ] && [ -d /run/systemd/system ]
}

set_links() {
    if command -v systemctl >/dev/null; then
        systemctl --quiet --no-reload ${root:+"--root=$root"} "$@" 2>/dev/null || true
    fi
}

may_start() {
    systemd_runs && { ! command -v policy-rc.d >/dev/null || policy-rc.d "$1" "$2"; }
}

# $1 is `fresh` unless this is an upgrade. A new agent that fails is taken back, and must not block other packages.
after_install() {
    if systemd_runs; then
        systemctl daemon-reload || true
    fi
    if may_start gardener-node-agent.service restart && [ -e /opt/bin/gardener-node-agent ]; then
        gardener-node-agent upgrade || true
    fi
    if [ "$1" = fresh ] || [ -e "$state/package-removed" ]; then
        rm -f "$state/package-removed"
        set_links enable gardener-node-init.service
        # Its condition keeps it from running on a machine with no cluster.
        if may_start gardener-node-init.service start; then
            systemctl --no-block start gardener-node-init.service || true
        fi
    fi
}

before_removal() {
    for unit in $units; do
        set_links disable "$unit"
        if systemd_runs; then
            systemctl stop "$unit" 2>/dev/null || true
        fi
    done
    mkdir -p "$state"
    : >"$state/package-removed"
}

after_removal() {
    if systemd_runs; then
        systemctl daemon-reload || true
    fi
}

purge() {
    for unit in $units; do
        rm -rf "$root/etc/systemd/system/$unit" "$root/etc/systemd/system/$unit.d" "$root/run/systemd/system/$unit.d"
    done
    rm -f "$root/opt/bin/gardener-node-agent" "$root/opt/bin/gardener-node-init" "$root"/opt/bin/.gardener-node-agent.*
    # A kubelet that was set up by the agent cannot start without this CA bundle.
    kept=
    if grep -qs /var/lib/gardener-node-agent/cluster-ca.crt "$root"/var/lib/kubelet/kubeconfig-*; then
        kept=cluster-ca.crt
    fi
    if [ -d "$state" ]; then
        find "$state" -mindepth 1 -maxdepth 1 ! -name "$kept" -exec rm -rf --one-file-system {} + || true
        rmdir "$state" 2>/dev/null || true
    fi
    rm -rf "$root/run/gardener-node-agent" "$root/etc/gardener-node-agent" || true
    after_removal
}
