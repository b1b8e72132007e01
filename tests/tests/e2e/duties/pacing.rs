//! When a node takes a config up, and when it reports it: the delay, the serial Lease and the static Pods.

use std::time::{Duration, Instant};

use host::layout;
use serde_json::{Value, json};
use testbed::{DEADLINE, Machine, NodeKind, OSC_SECRET, Osc, POOL, Testbed, applied_checksum, wait_for};

use crate::common::{AGENT, APPLIED, wait_for_log, with_broken_kubelet};

fn put_serial(testbed: &Testbed, osc: &Osc) -> String {
    let serial = [("reconciliation.osc.node-agent.gardener.cloud/serial", "true")];
    testbed.put_osc_secret(OSC_SECRET, POOL, osc.to_yaml(), &serial)
}

fn lease(testbed: &Testbed) -> Value {
    let text = testbed.kubectl(&["get", "lease", "-n", "kube-system", OSC_SECRET, "-o", "json"]).success();
    serde_json::from_str::<Value>(&text).unwrap()["spec"].take()
}

#[test]
fn a_serial_config_that_is_rolled_back_stops_at_the_first_node() {
    let testbed = Testbed::start();
    let mut good = testbed.minimal_osc(NodeKind::Container);
    good.set_file(layout::POLICY, "rollback: {healthyFor: 2s, deadline: 15s}");
    // A Go agent has its turn. A machine that has no Node yet does not wait for it.
    let spec = json!({"holderIdentity": "go", "leaseDurationSeconds": 600, "renewTime": format!("{:.6}", jiff::Timestamp::now())});
    let metadata = json!({"name": OSC_SECRET, "namespace": "kube-system"});
    testbed.apply(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}));
    let first = put_serial(&testbed, &good);
    let nodes = ["worker-1", "worker-2"].map(|name| testbed.container_node(name));
    for node in &nodes {
        testbed.start_agent(node);
        testbed.wait_for_checksum(node.name(), &first, DEADLINE);
    }

    put_serial(&testbed, with_broken_kubelet(&good).set_file("/etc/new", "bad"));
    for node in &nodes {
        wait_for_log(node, AGENT, "go holds the Lease");
        assert!(!node.exists("/etc/new"));
    }
    let expire = r#"{"spec": {"leaseDurationSeconds": 1}}"#;
    testbed.kubectl(&["patch", "lease", "-n", "kube-system", OSC_SECRET, "--type=merge", "-p", expire]).success();
    let holder = wait_for("a node to take over", DEADLINE, || {
        lease(&testbed)["holderIdentity"].as_str().filter(|holder| *holder != "go").map(str::to_owned)
    });
    let (tester, spared) = if holder == "worker-1" { (&nodes[0], &nodes[1]) } else { (&nodes[1], &nodes[0]) };
    assert!(testbed.wait_for_condition(&holder, APPLIED, "RolledBack").contains("kubelet.service"));
    let renewed = lease(&testbed)["renewTime"].take();
    tester.sh("systemctl restart gardener-node-agent");
    wait_for("a renewal", DEADLINE, || lease(&testbed)["renewTime"] != renewed);
    assert_eq!(lease(&testbed)["holderIdentity"], holder);
    assert_eq!(spared.journal(AGENT).matches("\"Committed\"").count(), 1);

    let corrected = put_serial(&testbed, good.set_file("/etc/new", "good"));
    for node in &nodes {
        testbed.wait_for_checksum(node.name(), &corrected, DEADLINE);
    }
    wait_for("the release", DEADLINE, || lease(&testbed) == json!({}));
    assert_eq!(testbed.denials().len(), 0, "{:?}", testbed.denials());
}

#[test]
fn a_change_waits_for_the_delay_and_the_checksum_for_the_static_pods() {
    let testbed = Testbed::start();
    let mut osc = testbed.minimal_osc(NodeKind::Container);
    let node = testbed.joined_node("worker-1", &osc);
    let set_delay = |delay: &str| {
        let annotation = format!("node-agent.gardener.cloud/reconciliation-delay={delay}");
        testbed.kubectl(&["annotate", "--overwrite", "node", "worker-1", &annotation]).success()
    };

    set_delay("3.5s");
    wait_for("a change to be delayed", DEADLINE, || {
        let start = Instant::now();
        testbed.roll_out(&node, osc.set_file("/etc/time", format!("{start:?}")));
        node.journal(AGENT).contains("reconciliation-delay") && start.elapsed() >= Duration::from_millis(3500)
    });
    set_delay("1h");
    // Its own write shows that the agent has seen the Node since.
    testbed.kubectl(&["label", "node", "worker-1", "node-role.kubernetes.io/worker-"]).success();
    wait_for("the label", DEADLINE, || {
        testbed.node("worker-1").unwrap().metadata.labels.unwrap().contains_key("node-role.kubernetes.io/worker")
    });
    let pod = |name: &str, mark: &str| {
        let metadata = json!({"name": name, "namespace": "default", "labels": {"static-pod": "true"}, "annotations": {"gardener.cloud/config.mirror": mark}});
        let spec = json!({"nodeName": "worker-1", "containers": [{"name": "c", "image": "none"}]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    };
    let checksum = testbed.put_osc(osc.set_file("/etc/kubernetes/manifests/etcd.yaml", pod("etcd", "new").to_string()));
    let waits_for = |words: &str| {
        wait_for(words, DEADLINE, || testbed.wait_for_condition("worker-1", APPLIED, "Waiting").contains(words));
        assert_ne!(applied_checksum(&testbed.node("worker-1").unwrap()), Some(checksum.as_str()));
    };
    waits_for("reconciliation-delay");
    assert!(!node.exists("/etc/kubernetes/manifests/etcd.yaml"));

    // A new process does not wait. The test then plays the kubelet's part.
    node.sh("systemctl restart gardener-node-agent");
    waits_for("etcd has not started");
    testbed.apply(pod("etcd-worker-1", "old"));
    waits_for("etcd is still the old one");
    testbed.apply(pod("etcd-worker-1", "new"));
    waits_for("etcd is not ready");
    let ready = r#"{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}"#;
    testbed.kubectl(&["patch", "pod", "etcd-worker-1", "--subresource=status", "-p", ready]).success();
    testbed.wait_for_checksum("worker-1", &checksum, DEADLINE);
}
