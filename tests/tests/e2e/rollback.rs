//! Configs that break containerd or the agent. The kubelet's case is on the VM.

use host::layout;
use serde_json::json;
use testbed::{
    AGENT_CONFIG, DEADLINE, Image, Machine, NodeKind, OSC_SECRET, Osc, Testbed, applied_checksum, programs, wait_for,
};

use crate::common::{AGENT, APPLIED, CONTAINERD, KUBELET, SLEEPER, restarted, starts};

const GUARD: &str = "gardener-node-agent-guard.service";

fn impatient_osc(testbed: &Testbed) -> Osc {
    let mut osc = testbed.minimal_osc(NodeKind::Container);
    osc.set_file(layout::POLICY, "rollback: {healthyFor: 2s, deadline: 20s}");
    osc
}

/// Every file that a config could have touched, with its mode and digest.
fn tree(node: &dyn Machine) -> String {
    node.sh("cd /; set -- etc/systemd/system etc/containerd etc/app opt/bin var/lib/gardener-node-agent/*.yaml
             find \"$@\" -printf '%p %y %m %l\\n' | sort; find \"$@\" -type f -exec cksum {} + | sort")
}

#[track_caller]
fn rolled_back(testbed: &Testbed, osc: &Osc) -> String {
    let checksum = testbed.put_osc(osc);
    wait_for("the rollback", DEADLINE, || {
        Some(testbed.wait_for_condition("worker-1", APPLIED, "RolledBack")).filter(|it| it.contains(&checksum))
    })
}

fn checksum(testbed: &Testbed) -> String {
    applied_checksum(&testbed.node("worker-1").unwrap()).unwrap().to_owned()
}

#[test]
fn a_config_that_breaks_containerd_is_taken_back_but_for_its_credentials() {
    const KEYS: &str = "/var/lib/gardener-user-authorized-keys";
    let testbed = Testbed::start();
    let mut good = impatient_osc(&testbed);
    good.set_file(KEYS, "old").set_file("/etc/app/leaves", "1").set_unit("leaves.service", SLEEPER, &[]);
    let node = testbed.joined_node("worker-1", &good);
    node.sh("echo theirs >/etc/app/foreign; ln -s foreign /etc/app/link");
    let (before, old_checksum, others) = (tree(&node), checksum(&testbed), starts(&node, &[AGENT, KUBELET]));

    // The daemon runs on with this, but without its CRI plugin.
    let mut bad = good.clone();
    bad.0["spec"]["criConfig"]["containerd"]["plugins"] =
        json!([{"path": ["io.containerd.grpc.v1.cri", "containerd"], "values": {"default_runtime_name": "none"}}]);
    bad.set_file(KEYS, "new").remove_file("/etc/app/leaves").remove_unit("leaves.service");
    bad.set_file("/etc/app/foreign", "ours").set_file("/etc/app/link", "ours").set_file("/etc/app/new/file", "ours");
    bad.set_unit("new.service", SLEEPER, &[]);
    let why = rolled_back(&testbed, &bad);

    assert!(why.contains("containerd.service did not run healthy") && why.contains("CRI"), "{why}");
    assert_eq!((tree(&node), checksum(&testbed)), (before, old_checksum));
    assert_eq!(node.read(KEYS).unwrap(), "new");
    assert_eq!(node.sh("systemctl is-active containerd leaves new"), "active\nactive\ninactive");
    assert_eq!(restarted(&node, &others), [""; 0]);
    assert!(testbed.events("worker-1").iter().any(|event| event.starts_with("OSCRolledBack")));

    // systemd refuses to restart this, and the old process runs on as if all were well.
    let mut unloadable = good.clone();
    let why = rolled_back(&testbed, unloadable.set_drop_in(KUBELET, "twice.conf", "[Service]\nExecStart=/bin/true\n"));
    assert!(why.contains("systemd has not restarted it"), "{why}");
    assert_eq!(node.unit_property(KUBELET, "LoadState"), "loaded");

    // A new process does not try it again.
    let containerd = starts(&node, &[CONTAINERD]);
    node.sh("systemctl restart gardener-node-agent");
    wait_for("the new process to judge", DEADLINE, || {
        node.sh(
            "journalctl -o cat _SYSTEMD_INVOCATION_ID=$(systemctl show --value -p InvocationID gardener-node-agent)",
        )
        .contains("rolled back")
    });
    testbed.roll_out(&node, good.set_file("/etc/app/corrected", "yes"));
    testbed.wait_for_condition("worker-1", APPLIED, "Applied");
    assert_eq!(restarted(&node, &containerd), [""; 0]);
}

#[test]
fn the_old_agent_stays_or_returns_until_a_new_one_works() {
    let testbed = Testbed::start();
    let good = impatient_osc(&testbed);
    let node = testbed.joined_node("worker-1", &good);
    node.sh("mkdir /etc/app");
    let (before, old_checksum, kubelet) = (tree(&node), checksum(&testbed), starts(&node, &[KUBELET, CONTAINERD]));
    let update = |tag: &str| {
        let mut osc = good.clone();
        osc.set_image_file(layout::AGENT_BINARY, &format!("registry.test/agent:{tag}"), "/agent");
        osc.set_file(AGENT_CONFIG, testbed.agent_config() + "logLevel: debug\n");
        osc
    };
    let push = |tag: &str, image| testbed.registry().push(&format!("registry.test/agent:{tag}"), image);
    let fails_with = |words: &str| {
        wait_for(words, DEADLINE, || testbed.wait_for_condition("worker-1", APPLIED, "ApplyFailed").contains(words));
        assert_eq!(tree(&node), before);
    };

    testbed.put_osc(good.clone().set_file(AGENT_CONFIG, testbed.agent_config().replace(OSC_SECRET, "mistyped")));
    fails_with("correct secretName");
    testbed.put_osc(&update("absent"));
    fails_with("cannot pull");
    node.sh("systemctl restart gardener-node-agent");
    push("mute", Image::default().file("/agent", "#!/bin/sh\nexit 1\n"));
    testbed.put_osc(&update("mute"));
    fails_with("the new agent does not run");

    push("crash", Image::default().file("/agent", "#!/bin/sh\ntest \"$1\" = --version\n"));
    let mut crashing = update("crash");
    crashing.set_file("/var/lib/kubelet/ca.crt", testbed.authority().certificate() + "\n");
    let why = rolled_back(&testbed, &crashing);
    assert!(why.contains("gardener-node-agent.service did not run healthy"), "{why}");
    wait_for("the old tree", DEADLINE, || tree(&node) == before);
    assert_eq!((checksum(&testbed), restarted(&node, &kubelet)), (old_checksum, vec![KUBELET.to_owned()]));

    // The guard has to outlast a reboot, and wait while the API server is away.
    let mut crashing = update("crash");
    testbed.put_osc(crashing.set_file("/etc/app/file", "again"));
    wait_for("the bad agent", DEADLINE, || node.sh("head -c2 /opt/bin/gardener-node-agent") == "#!");
    testbed.stop_api_server();
    node.reboot();
    wait_for("the bad agent to fail for longer than the deadline", DEADLINE, || {
        node.unit_property(AGENT, "NRestarts").parse::<u32>().unwrap() >= 5
    });
    assert_eq!(node.unit_property(GUARD, "ActiveState"), "active");
    testbed.start_api_server();
    rolled_back(&testbed, &crashing);
    wait_for("the old tree", DEADLINE, || tree(&node) == before);

    let newer = [std::fs::read(programs::ours("gardener-node-agent")).unwrap(), b"newer".to_vec()].concat();
    push("newer", Image::default().file("/agent", newer));
    let (agent, kubelet) = (starts(&node, &[AGENT]), starts(&node, &[KUBELET, CONTAINERD]));
    testbed.roll_out(&node, &update("newer"));
    assert_eq!((restarted(&node, &agent), restarted(&node, &kubelet)), (vec![AGENT.to_owned()], vec![]));
    assert_eq!(node.sh(&format!("tail -c5 /proc/{}/exe", node.main_pid(AGENT))), "newer");
    assert_eq!(node.sh("find /opt/bin /etc/systemd /var/lib/gardener-node-agent -name '*guard*' -o -name '.*'"), "");
}
