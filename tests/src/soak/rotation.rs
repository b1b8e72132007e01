//! Short-lived certificates and a full CA rotation, on a container node.

use std::time::{Duration, Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use host::layout;
use jiff::Timestamp;
use serde_json::Value;

use super::Settings;
use crate::{Authority, DEADLINE, Machine, Must, NodeKind, Testbed, agent_user, wait_for};

/// After this long without a heartbeat, Gardener takes an agent for dead.
pub const LEASE: Duration = Duration::from_secs(40);
const NODE: &str = "worker-1";
const AGENT: &str = "gardener-node-agent.service";
const NEXT_CA: &str = "testbed-next";

/// What a rotation has cost.
#[derive(Debug)]
pub struct Outcome {
    /// The longest time between two heartbeats.
    pub longest_gap: Duration,
    /// How long the API server took to restart.
    pub outage: Duration,
}

pub(super) fn run(_: &Settings) {
    let outcome = rotate(Duration::from_secs(600), 2);
    assert!(outcome.longest_gap <= LEASE, "the heartbeat had a gap: {outcome:?}");
    println!("rotation: passed");
}

/// Takes a node from the old CA over both to the new one. Its first renewal by the new CA falls into the middle, and
/// the rest of `renewals` follow the end.
pub fn rotate(lifetime: Duration, renewals: u32) -> Outcome {
    let duration = format!("--cluster-signing-duration={}s", lifetime.as_secs());
    let testbed = Testbed::builder().controller_manager_flag(&duration).start();
    let (old, new) = (testbed.authority(), &Authority::new(NEXT_CA));
    let mut osc = testbed.minimal_osc(NodeKind::Container);
    let node = testbed.joined_node(NODE, &osc);
    let (agent, started) = (node.invocation_id(AGENT), Instant::now());
    let say = |step: &str| println!("rotation: {:4} s  {step}", started.elapsed().as_secs());
    let mut deliver = |bundle: String| {
        testbed.roll_out(&node, osc.set_file(layout::CLUSTER_CA, &bundle).set_file("/var/lib/kubelet/ca.crt", &bundle));
        bundle
    };
    let mut last = certificate(&node);
    let mut await_renewal = || {
        last = wait_for("a new certificate of the new CA", lifetime + DEADLINE, || {
            Some(certificate(&node)).filter(|now| *now != last && issuer(now).contains(NEXT_CA))
        });
        say("renewed");
    };

    testbed.trust_clients_of(&[old, new]);
    testbed.sign_with(new);
    // The stand-in kubelet does not renew. The new bundle restarts it.
    let kubelet = new.client(&format!("system:node:{NODE}"), "system:nodes");
    node.write(layout::KUBELET_CLIENT_CERTIFICATE, (kubelet.certificate + &kubelet.key).as_bytes(), 0o600);
    let both = deliver(old.certificate() + &new.certificate());
    say("both CAs");
    await_renewal();
    assert_eq!(node.read(layout::CLUSTER_CA), Some(both));

    testbed.trust_clients_of(&[new]);
    let stopped = Instant::now();
    testbed.serve_nodes_with(new);
    let outage = stopped.elapsed();
    deliver(new.certificate());
    say("the new CA alone");
    (1..renewals).for_each(|_| await_renewal());

    let end = Timestamp::now();
    let requests = || testbed.requests(&agent_user(NODE)).into_iter().filter(|request| request.code < 300);
    let beats = wait_for("one more heartbeat", DEADLINE, || {
        let beats = requests().filter(|request| request.resource == "leases" && request.verb != "get");
        Some(beats.map(|beat| beat.time).collect::<Vec<_>>()).filter(|beats| beats.last() > Some(&end))
    });
    let gaps = beats.windows(2).map(|pair| pair[1].duration_since(pair[0]).unsigned_abs());
    let outcome = Outcome { longest_gap: gaps.max().expect("there are two heartbeats"), outage };
    let asked =
        requests().filter(|request| request.resource == "certificatesigningrequests" && request.verb == "create");
    let asked = asked.count() as u64;
    say(&format!("{} heartbeats, {asked} certificate requests, {outcome:.1?}", beats.len()));
    assert!(asked <= 1 + started.elapsed().as_secs() / (lifetime.as_secs() / 5), "it renews too often");
    assert_eq!(node.invocation_id(AGENT), agent, "the agent has restarted");
    assert!(testbed.denials().is_empty(), "{:?}", testbed.denials());
    testbed.wait_for_ready(NODE, DEADLINE);
    outcome
}

fn certificate(node: &dyn Machine) -> Vec<u8> {
    let text = node.read(layout::AGENT_KUBECONFIG).expect("the agent has a kubeconfig");
    let kubeconfig: Value = serde_yaml::from_str(&text).must("read the agent's kubeconfig");
    let data = kubeconfig["users"][0]["user"]["client-certificate-data"].as_str().unwrap_or_default();
    BASE64_STANDARD.decode(data).must("decode the agent's certificate")
}

fn issuer(certificate: &[u8]) -> String {
    let (_, pem) = x509_parser::pem::parse_x509_pem(certificate).expect("the certificate is PEM");
    pem.parse_x509().expect("the certificate is X.509").issuer().to_string()
}
