//! What several tests look at on a node.

use std::collections::BTreeMap;

use serde_json::Value;
use testbed::{DEADLINE, Machine, Osc, Testbed, wait_for};

pub const AGENT: &str = "gardener-node-agent.service";
pub const KUBELET: &str = "kubelet.service";
pub const CONTAINERD: &str = "containerd.service";
pub const CONTROLLER: &str = "system:serviceaccount:kube-system:gardenadm-controller";
pub const APPLIED: &str = "OperatingSystemConfigApplied";

/// The text of a service that does nothing, for ever.
pub const SLEEPER: &str = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n";

/// When each of the units last began to start. Unlike the invocation id, it is kept for a oneshot that has ended.
pub fn starts(node: &dyn Machine, units: &[&str]) -> BTreeMap<String, String> {
    units.iter().map(|unit| (unit.to_string(), node.unit_property(unit, "InactiveExitTimestampMonotonic"))).collect()
}

/// The units that have started again since `before`.
pub fn restarted(node: &dyn Machine, before: &BTreeMap<String, String>) -> Vec<String> {
    let now = starts(node, &before.keys().map(String::as_str).collect::<Vec<_>>());
    now.into_iter().filter(|(unit, start)| before[unit] != *start).map(|(unit, _)| unit).collect()
}

/// Waits until a unit's journal has `words`, and gives the first such line.
#[track_caller]
pub fn wait_for_log(node: &dyn Machine, unit: &str, words: &str) -> String {
    wait_for(&format!("{words:?} in the journal of {unit}"), DEADLINE, || {
        node.journal(unit).lines().find(|line| line.contains(words)).map(str::to_owned)
    })
}

/// `osc` with a flag that no kubelet knows.
pub fn with_broken_kubelet(osc: &Osc) -> Osc {
    let mut osc = osc.clone();
    let unit = &mut osc.unit(KUBELET)["content"];
    *unit = unit.as_str().unwrap().replace("--v=2", "--v=2 --no-such-flag").into();
    osc
}

/// Waits until the agent's line in `systemctl status` has `words`.
#[track_caller]
pub fn wait_for_status_line(node: &dyn Machine, words: &str) {
    wait_for(&format!("{words:?} in the status line"), DEADLINE, || {
        let line = node.unit_property(AGENT, "StatusText");
        line.contains(words).then_some(()).ok_or(line)
    });
}

/// The answer, or the status of a refusal.
pub fn call(testbed: &Testbed, client: &kube::Client, method: &str, path: &str, body: Value) -> Result<Value, u16> {
    let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
    let request = http::Request::builder().method(method).uri(path).header("content-type", kind);
    testbed.block_on(client.request(request.body(body.to_string().into_bytes()).unwrap())).map_err(
        |error| match error {
            kube::Error::Api(status) => status.code,
            other => panic!("{method} {path}: {other}"),
        },
    )
}

/// Applies the rights that we ship for one of the controller's jobs, and gives a kubeconfig with them.
pub fn grant(testbed: &Testbed, job: &str) -> String {
    let rights = format!("{}/../packaging/kubernetes/{job}.yaml", env!("CARGO_MANIFEST_DIR"));
    testbed.kubectl(&["apply", "-f", &rights]).success();
    let token = testbed.kubectl(&["create", "token", "-n", "kube-system", "gardenadm-controller"]).success();
    let kubeconfig = testbed.kubeconfig_with_token(&token);
    let client = testbed.client_for(&kubeconfig);
    wait_for("the token to count", DEADLINE, || call(testbed, &client, "GET", "/api", Value::Null).is_ok());
    kubeconfig
}

/// The metrics of a controller that listens on loopback, once promtool has accepted them. Empty before it listens.
pub fn scrape_controller(testbed: &Testbed) -> String {
    let script =
        "page=$(curl -sf 127.0.0.1:2753/metrics) || exit 0; echo \"$page\" | promtool check metrics; echo \"$page\"";
    testbed::run(testbed.command("sh".as_ref()).args(["-ec", script])).success() + "\n"
}
