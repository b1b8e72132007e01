//! One series of configs on two nodes, one for each agent, which have to look alike after every step.

use std::{collections::BTreeSet, path::Path, time::Duration};

use host::layout;
use serde_json::json;

use super::{
    SLEEPER,
    allowed::ALLOWED,
    facts::{self, Facts},
    mirror,
};
use crate::{
    AGENT_CONFIG, AGENT_IMAGE, ContainerNode, DEADLINE, Machine, NodeKind, Osc, PEER_IMAGE, Testbed, agent_user,
    wait_for,
};

const NODES: [(&str, &str); 2] = [("worker-go", PEER_IMAGE), ("worker-rust", AGENT_IMAGE)];
/// For what follows the checksum: oneshot units, tokens and conditions.
/// Each agent checks its units once a minute, at its own moment.
const SETTLING: Duration = Duration::from_secs(75);

struct Pair<'a> {
    testbed: &'a Testbed,
    nodes: [ContainerNode; 2],
    units: BTreeSet<String>,
    reasons_seen: BTreeSet<&'static str>,
    /// Each fact that differs but may not, with the first step after which it did.
    faults: Facts,
}

/// Runs the series, with `init_script` on both nodes. It panics with every difference that is not allowed.
pub fn run(peer: &Path, init_script: &str) {
    let testbed = Testbed::start();
    testbed.push_agent(PEER_IMAGE, peer);
    let mut osc = testbed.worker_osc(NodeKind::Container);
    osc.set_file(layout::POLICY, "rollback: {healthyFor: 2s}\n");
    let plain = osc.clone();
    testbed.put_osc(&for_both(&osc));
    let nodes = NODES.map(|(name, image)| {
        let node = testbed.container_node(name);
        testbed.start_agent_by_script(&node, init_script, image);
        node
    });
    let mut pair =
        Pair { testbed: &testbed, nodes, units: BTreeSet::new(), reasons_seen: BTreeSet::new(), faults: Facts::new() };
    pair.step("the join", &osc);

    testbed.put_secret("password", "key", "first");
    osc.set_secret_file("/etc/app/password", "password", "key").set_file("/etc/app/settings", "1");
    osc.set_file("/etc/app/shared", "").set_file("/etc/app/elsewhere", "2").set_file("/etc/app/a/b/no-mode", "3");
    osc.file("/etc/app/elsewhere")["hostName"] = json!("worker-3");
    osc.file("/etc/app/a/b/no-mode")["permissions"].take();
    osc.set_unit("app.service", SLEEPER, &["/etc/app/password", "/etc/app/settings"]);
    osc.set_drop_in("app.service", "10-a.conf", "[Service]\nEnvironment=A=1\n");
    osc.set_unit("idle.service", SLEEPER, &[]).set_unit("stopped.service", SLEEPER, &[]);
    osc.containerd()["registries"] = json!([
        mirror("probed.test", true),
        {"upstream": "plain.test", "server": "https://plain.test", "hosts": [
            {"url": "https://registry.test/v2/plain", "capabilities": ["pull"], "overridePath": true},
            {"url": "https://registry.test", "caCerts": ["/etc/ssl/certs/ca-certificates.crt"]},
        ]},
    ]);
    pair.step("new files, units and registries", &osc);

    osc.set_file("/etc/app/settings", "2").set_file("/etc/os-extension/settings.env", "FLAVOUR=other\n");
    osc.set_drop_in("app.service", "20-b.conf", "[Service]\nEnvironment=B=1\n").set_mode("/etc/app/shared", 0o640);
    osc.unit("idle.service")["enable"] = json!(false);
    osc.unit("stopped.service")["command"] = json!("stop");
    pair.step("changed files and units", &osc);

    osc.file("/etc/app/settings")["content"] = json!({"inline": {"encoding": "", "data": "2"}});
    pair.step("another encoding", &osc);

    pair.step("special modes", osc.set_mode("/etc/app/shared", 0o2777));

    testbed.put_secret("password", "key", "second");
    pair.step("a changed Secret", osc.set_mode("/etc/app/shared", 0o644));

    let foreign = "/etc/systemd/system/app.service.d/foreign.conf";
    pair.nodes.iter().for_each(|node| node.write(foreign, b"[Service]\nEnvironment=C=1\n", 0o644));
    osc.unit("app.service")["dropIns"] = json!([]);
    pair.step("no drop-ins", osc.set_mode("/etc/app/password", 0o400));
    pair.nodes[1].sh("rm -r /etc/systemd/system/app.service.d; systemctl daemon-reload");

    osc.containerd()["sandboxImage"] = json!("registry.test/pause:3.11");
    osc.containerd()["plugins"] =
        json!([{"path": ["io.containerd.grpc.v1.cri"], "values": {"enable_unprivileged_ports": true}}]);
    osc.containerd()["registries"] = json!([mirror("plain.test", false)]);
    let kubelet_config = osc.file_text("/var/lib/kubelet/config/kubelet") + "maxPods: 64\n";
    pair.step("containerd and the kubelet", osc.set_file("/var/lib/kubelet/config/kubelet", kubelet_config));

    let config = osc.file_text(AGENT_CONFIG).replace(crate::programs::KUBERNETES_VERSION, "1.34.4");
    pair.step("a new agent config", osc.set_file(AGENT_CONFIG, &config));

    pair.step("removals", plain.clone().set_file(AGENT_CONFIG, config));

    let unseen = ALLOWED.iter().filter(|allowed| !pair.reasons_seen.contains(allowed.reason));
    let unseen: Vec<_> = unseen.map(|allowed| format!("allowed, but never seen: {}", allowed.reason)).collect();
    let faults = Vec::from_iter(pair.faults.values().cloned().chain(unseen));
    let refusals = testbed.refusals(&agent_user(NODES[1].0));
    // The journals would bury the list.
    drop(pair);
    assert!(faults.is_empty(), "the nodes differ:\n{}", faults.join("\n"));
    assert!(refusals.is_empty(), "our agent was refused {refusals:?}");
}

/// One document gives each node its own agent, so that even the checksums are equal.
fn for_both(osc: &Osc) -> Osc {
    let mut both = osc.clone();
    let entries = NODES.map(|(name, image)| {
        let mut entry = both.set_agent(image).file(layout::AGENT_BINARY).clone();
        entry["hostName"] = json!(name);
        entry
    });
    let [go, rust] = entries;
    *both.file(layout::AGENT_BINARY) = go;
    both.0["spec"]["files"].as_array_mut().expect("the config has files").push(rust);
    both
}

impl Pair<'_> {
    fn step(&mut self, step: &str, osc: &Osc) {
        let is_join = self.units.is_empty();
        let units = ["/spec/units", "/status/extensionUnits"].map(|list| osc.0.pointer(list)?.as_array());
        self.units.extend(units.into_iter().flatten().flatten().filter_map(|it| Some(it["name"].as_str()?.to_owned())));
        let before = self.nodes.each_ref().map(|node| self.starts(node));
        let checksum = self.testbed.put_osc(&for_both(osc));
        for node in &self.nodes {
            self.testbed.wait_for_checksum(node.name(), &checksum, DEADLINE);
            self.testbed.wait_for_ready(node.name(), DEADLINE);
        }

        let started = std::time::Instant::now();
        let (count, seen, faults) = wait_for("the nodes to settle", DEADLINE, || {
            let [go, rust] = [0, 1].map(|index| self.facts(&self.nodes[index], (!is_join).then_some(&before[index])));
            let all: BTreeSet<_> = go.keys().chain(rust.keys()).collect();
            let (mut seen, mut faults) = (Vec::new(), Facts::new());
            for fact in all.iter().filter(|fact| go.get(**fact) != rust.get(**fact)) {
                match ALLOWED.iter().find(|allowed| allowed.covers(step, fact)) {
                    Some(allowed) => seen.push(allowed.reason),
                    None if self.faults.contains_key(*fact) => {}
                    None => {
                        let (go, rust) = (go.get(*fact), rust.get(*fact));
                        faults.insert(fact.to_string(), format!("{step}: {fact}: Go {go:?}, ours {rust:?}"));
                    }
                }
            }
            (faults.is_empty() || started.elapsed() > SETTLING).then_some((all.len(), seen, faults))
        });
        println!("series: {step}: {count} facts, {} differ as allowed, {} new faults", seen.len(), faults.len());
        self.reasons_seen.extend(seen);
        self.faults.extend(faults);
    }

    fn starts(&self, node: &ContainerNode) -> Facts {
        facts::starts(node, self.units.iter().map(String::as_str))
    }

    fn facts(&self, node: &ContainerNode, starts_before: Option<&Facts>) -> Facts {
        let mut facts = facts::files(node);
        facts.extend(facts::units(node, &self.units));
        facts.extend(facts::node_object(self.testbed, node.name()));
        if let Some(before) = starts_before {
            // systemd forgets the times of a unit that nothing refers to.
            let started = self.starts(node).into_iter().filter(|(unit, at)| before[unit] != *at && at != "0");
            facts.extend(started.map(|(unit, _)| (format!("restart of {unit}"), "yes".into())));
        }
        facts
    }
}
