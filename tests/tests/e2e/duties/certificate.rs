//! The agent's client certificate: getting it, renewing it, and doing without it.

use std::time::Duration;

use host::layout::{
    AGENT_KUBECONFIG as CURRENT, AGENT_KUBECONFIG_COPY as COPY, AGENT_KUBECONFIG_PREVIOUS as PREVIOUS, BOOTSTRAP_TOKEN,
    KUBELET_BOOTSTRAP_KUBECONFIG, KUBELET_CLIENT_CERTIFICATE,
};
use jiff::Timestamp;
use serde_json::Value;
use testbed::{
    AGENT_GROUP, Approval, Authority, DEADLINE, Identity, Machine, NodeKind, Testbed, agent_user, soak::rotation,
    wait_for,
};

use crate::common::{AGENT, wait_for_log};

const NODE: &str = "worker-1";
const PENDING_KEY: &str = "/var/lib/gardener-node-agent/credentials/pending-key.pem";

/// Restarts the agent, with these files changed while it is down.
fn restart_with(node: &dyn Machine, files: &[(&str, &str)]) {
    node.sh(&format!("systemctl stop {AGENT}"));
    files.iter().for_each(|(path, text)| node.write(path, text.as_bytes(), 0o600));
    node.sh(&format!("systemctl reset-failed; systemctl start {AGENT}"));
}

#[track_caller]
fn wait_for_heartbeat(testbed: &Testbed) {
    let since = Timestamp::now();
    wait_for("a heartbeat", DEADLINE, || {
        let requests = testbed.requests(&agent_user(NODE));
        requests.iter().any(|request| request.resource == "leases" && request.code < 300 && request.time > since)
    });
}

fn with_identity(kubeconfig: &str, identity: &Identity) -> String {
    let mut kubeconfig: Value = serde_json::from_str(kubeconfig).unwrap();
    kubeconfig["users"][0]["user"] = identity.as_user();
    kubeconfig.to_string()
}

#[test]
fn it_is_renewed_in_the_middle_of_a_ca_rotation_with_no_restart() {
    // With the five minutes of backdating, renewal is due after 24 to 57 s.
    let outcome = rotation::rotate(Duration::from_secs(105), 1);
    assert!(outcome.longest_gap <= rotation::LEASE + outcome.outage, "{outcome:?}");
}

#[test]
fn a_bad_token_and_restarts_end_in_one_request_and_spares_replace_a_bad_kubeconfig() {
    let testbed = Testbed::start();
    let osc = testbed.minimal_osc(NodeKind::Container);
    let node = testbed.container_node(NODE);
    let requests = || testbed.kubectl(&["get", "csr", "-o=name"]).success().matches("node-agent-csr-").count();
    testbed.set_approval(Approval::Paused);
    testbed.start_agent(&node);
    wait_for_log(&node, AGENT, "awaits approval");
    let key = node.read(PENDING_KEY).unwrap();
    for run in 2..=4 {
        restart_with(&node, &[]);
        wait_for("the wait to go on", DEADLINE, || node.journal(AGENT).matches("awaits approval").count() >= run);
    }
    restart_with(&node, &[(BOOTSTRAP_TOKEN, "abcdef.0123456789abcdef")]);
    wait_for_log(&node, AGENT, "token rejected or expired");
    let agent = node.invocation_id(AGENT);
    assert_eq!(node.read(PENDING_KEY), Some(key));
    node.write(BOOTSTRAP_TOKEN, testbed.bootstrap_token().as_bytes(), 0o600);
    testbed.set_approval(Approval::ByTheRules);
    wait_for("a certificate", DEADLINE, || node.exists(CURRENT));
    assert_eq!((requests(), node.invocation_id(AGENT)), (1, agent));
    // Only now, as its unit for the agent causes a restart.
    testbed.roll_out(&node, &osc);
    let denied_without_a_secret = testbed.denials().len();

    let good = node.read(CURRENT).unwrap();
    let foreign = with_identity(&good, &Authority::new("foreign").client(&agent_user(NODE), AGENT_GROUP));
    for files in [
        &[(CURRENT, "")][..],
        &[(CURRENT, &good[..good.len() / 2])],
        &[(CURRENT, ""), (COPY, ""), (PREVIOUS, &good)],
        &[(CURRENT, &foreign), (PREVIOUS, "")],
        &[(CURRENT, &foreign), (COPY, &foreign), (PREVIOUS, &good)],
    ] {
        restart_with(&node, files);
        wait_for("the kubeconfig to return", DEADLINE, || node.read(CURRENT).as_ref() == Some(&good));
        wait_for_heartbeat(&testbed);
    }
    restart_with(&node, &[(CURRENT, ""), (COPY, ""), (PREVIOUS, "")]);
    let error = wait_for_log(&node, AGENT, "delete the Node first");
    assert!(error.contains(CURRENT) && error.contains(BOOTSTRAP_TOKEN), "{error}");
    node.write(CURRENT, good.as_bytes(), 0o600);
    wait_for_heartbeat(&testbed);
    assert_eq!(requests(), 1);
    assert_eq!(testbed.denials().len(), denied_without_a_secret, "{:?}", testbed.denials());
}

#[test]
fn a_token_replaces_an_expired_one_only_when_the_node_is_gone() {
    let testbed = Testbed::start();
    let osc = testbed.minimal_osc(NodeKind::Container);
    let node = testbed.joined_node(NODE, &osc);
    let expired = testbed.authority().expired_client(&agent_user(NODE), AGENT_GROUP);
    let expired = with_identity(&node.read(CURRENT).unwrap(), &expired);
    let kubelet = testbed.authority().expired_client(&format!("system:node:{NODE}"), "system:nodes");
    let kubelet = kubelet.certificate + &kubelet.key;
    restart_with(&node, &[(CURRENT, &expired), (COPY, &expired), (KUBELET_CLIENT_CERTIFICATE, &kubelet)]);
    let agent = node.invocation_id(AGENT);
    let error = wait_for_log(&node, AGENT, "delete the Node first");
    assert!([CURRENT, "until 2001-01-02", "the local time is"].iter().all(|part| error.contains(part)), "{error}");

    node.write(BOOTSTRAP_TOKEN, testbed.bootstrap_token().as_bytes(), 0o600);
    let error = wait_for_log(&node, AGENT, "the Node exists already");
    assert!(error.contains("delete the Node first"), "{error}");
    assert_eq!(node.read(KUBELET_CLIENT_CERTIFICATE), Some(kubelet));

    testbed.kubectl(&["delete", "node", NODE]).success();
    testbed.wait_for_ready(NODE, DEADLINE);
    testbed.wait_for_checksum(NODE, &testbed.put_osc(&osc), DEADLINE);
    wait_for_heartbeat(&testbed);
    wait_for("the token to go", DEADLINE, || {
        !node.exists(BOOTSTRAP_TOKEN) && !node.exists(KUBELET_BOOTSTRAP_KUBECONFIG)
    });
    assert_eq!(node.invocation_id(AGENT), agent);
}
