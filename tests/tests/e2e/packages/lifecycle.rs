//! A package's life on a node, from its installation to its purge.

use std::path::PathBuf;

use host::{Digest, layout};
use testbed::{
    AGENT_IMAGE, DEADLINE, Machine, NodeKind, Osc, PlainPool, Testbed,
    packages::{self, Packages},
    wait_for,
};

use crate::common::{AGENT, CONTAINERD, KUBELET};

const NAME: &str = "gardener-node-agent";
const INIT: &str = "gardener-node-init.service";
const FIND_OURS: &str = "find /etc /opt /run /usr /var/lib -name '*gardener-node-*'";

struct Manager {
    file: fn(&Packages, &str) -> PathBuf,
    install: &'static str,
    list: &'static str,
    /// The removal that keeps the state, if there is one.
    remove: Option<&'static str>,
    purge: &'static str,
}

#[test]
fn the_deb_installs_upgrades_and_purges() {
    live_through(&Manager {
        file: Packages::deb,
        install: "dpkg --install",
        list: "dpkg --listfiles",
        remove: Some("dpkg --remove"),
        purge: "dpkg --purge",
    });
}

#[test]
fn the_rpm_installs_upgrades_and_is_erased() {
    // The node's systemd came from dpkg, so rpm does not know of it.
    live_through(&Manager {
        file: Packages::rpm,
        install: "rpm --upgrade --oldpackage --nodeps",
        list: "rpm --query --list",
        remove: None,
        purge: "rpm --erase",
    });
}

fn live_through(manager: &Manager) {
    let (first, second) = (packages::built(), packages::next());
    let testbed = Testbed::builder().plain().start();
    let PlainPool { controller: _controller, mut osc } = testbed.plain_pool(NodeKind::Container, |_| {});
    osc.remove_file(layout::AGENT_BINARY).set_file(layout::POLICY, "rollback: {healthyFor: 1s, deadline: 12s}");
    testbed.pool_apply(&osc.to_yaml(), &[]).success();
    let node = testbed.container_node("worker-1");
    let install = |packages: &Packages, name: &str| {
        node.copy_in(&(manager.file)(packages, name), "/root/package");
        node.sh(&format!("{} /root/package 2>&1", manager.install))
    };
    let roll_out = |osc: &Osc| {
        testbed.pool_apply(&osc.to_yaml(), &[]).success();
        testbed.wait_for_checksum("worker-1", &Digest::of(osc.to_yaml()).to_string(), DEADLINE);
    };
    let runs = |path: &str| node.run(&["cmp", path, &format!("/proc/{}/exe", node.main_pid(AGENT))]).succeeded();

    install(&first, NAME);
    install(&first, "gardenadm");
    let listed = node.sh(&format!("{} {NAME} gardenadm", manager.list));
    assert!(listed.lines().all(|path| path.starts_with("/usr") || ["/.", ""].contains(&path)), "{listed}");
    assert_eq!(node.sh("systemd-analyze verify --man=no /usr/lib/systemd/system/gardener-node-* 2>&1"), "");
    assert_eq!(node.unit_property(INIT, "UnitFileState"), "enabled");
    node.sh(&format!("{} {NAME}", manager.purge));
    assert_eq!(node.sh(FIND_OURS), "");
    install(&first, NAME);
    node.reboot();
    for unit in [INIT, AGENT] {
        assert_eq!(node.unit_property(unit, "ExecMainStartTimestampMonotonic"), "0", "{unit} has run");
    }
    assert!(!node.exists("/opt/bin") && !node.exists(layout::BASE_DIR));

    node.sh(&testbed.gardenadm(&["token", "create", "--print-join-command"]).success());
    assert!(runs("/usr/bin/gardener-node-agent"));
    assert_eq!(node.sh("systemd-analyze verify --man=no /etc/systemd/system/gardener-node-*.service 2>&1"), "");
    let workloads = || [KUBELET, CONTAINERD].map(|unit| node.main_pid(unit));
    let (untouched, old_agent) = (workloads(), node.sh("sha256sum </usr/bin/gardener-node-agent"));

    let said = install(&second, NAME);
    assert!(said.contains("The new agent is running") && runs("/usr/bin/gardener-node-agent"), "{said}");
    assert_ne!(node.sh("sha256sum </usr/bin/gardener-node-agent"), old_agent);
    roll_out(osc.set_file("/etc/after-the-upgrade", "1"));

    // An agent that cannot start on this node is taken back.
    let only_this = "/etc/systemd/system/gardener-node-agent.service.d/only-this.conf";
    node.write(only_this, b"[Service]\nExecStartPre=/bin/cmp /root/good /opt/bin/gardener-node-agent\n", 0o644);
    node.sh("cp /opt/bin/gardener-node-agent /root/good");
    let said = install(&first, NAME);
    assert!(said.contains("the previous agent is back") && runs("/root/good"), "{said}");
    // The same after an upgrade that was cut short.
    node.sh("cd /opt/bin; mv gardener-node-agent .gardener-node-agent.replaced; cp /usr/bin/gardener-node-agent .");
    assert!(!node.run(&["systemctl", "restart", AGENT]).succeeded());
    assert!(!node.run(&["gardener-node-agent", "upgrade"]).succeeded() && runs("/root/good"));
    node.sh(&format!("rm {only_this}; systemctl daemon-reload"));

    if let Some(remove) = manager.remove {
        node.sh(&format!("{remove} {NAME}"));
        assert!(node.main_pid(AGENT) == 0 && node.exists(layout::AGENT_KUBECONFIG));
        let other_init = "[Service]\nType=oneshot\nExecStart=/bin/touch /ran\n[Install]\nWantedBy=multi-user.target\n";
        node.write(&format!("/etc/systemd/system/{INIT}"), other_init.as_bytes(), 0o644);
        install(&first, NAME);
        roll_out(osc.set_file("/etc/after-the-return", "1"));
        assert!(runs("/usr/bin/gardener-node-agent") && !node.exists("/ran"));
    }

    roll_out(osc.set_agent(AGENT_IMAGE));
    let its_own = (node.main_pid(AGENT), node.sh("sha256sum </opt/bin/gardener-node-agent"));
    let said = install(&second, NAME);
    assert!(said.contains("brings its own agent"), "{said}");
    assert_eq!((node.main_pid(AGENT), node.sh("sha256sum </opt/bin/gardener-node-agent")), its_own);

    node.sh(&format!("{} {NAME} gardenadm", manager.purge));
    assert_eq!((node.main_pid(AGENT), workloads()), (0, untouched));
    let left = node.sh(FIND_OURS);
    assert_eq!((left.as_str(), node.sh(&format!("ls -A {left}")).as_str()), (layout::BASE_DIR, "cluster-ca.crt"));
    node.sh("systemctl restart kubelet");
    wait_for("the kubelet to serve", DEADLINE, || node.run(&["curl", "-f", "127.0.0.1:10248/healthz"]).succeeded());
}
