//! `/metrics` and the status line through a node's life, and the alert rules.

use std::{fs, path::Path, process::Command};

use host::layout::POLICY;
use testbed::{AGENT_CONFIG, DEADLINE, Image, Machine, NodeKind, Testbed, wait_for};

use super::scrape;
use crate::common::{AGENT, APPLIED, KUBELET, restarted, starts, wait_for_status_line, with_broken_kubelet};

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/prometheus");
const PREFIX: &str = "gardener_node_agent_";

/// Runs a shell line in the rules' directory. `make prerequisites` installs promtool.
#[track_caller]
fn promtool(arguments: &str) -> String {
    testbed::run(Command::new("sh").args(["-c", &format!("promtool {arguments}")]).current_dir(RULES)).success()
}

#[track_caller]
fn wait_for_value(node: &dyn Machine, series: &str, holds: impl Fn(f64) -> bool) -> f64 {
    wait_for(series, DEADLINE, || {
        let page = scrape(node);
        let value = page.lines().find_map(|line| line.strip_prefix(PREFIX)?.strip_prefix(series)?.strip_prefix(' '));
        value.map(|value| value.parse().unwrap()).filter(|value| holds(*value)).ok_or(page)
    })
}

#[track_caller]
fn wait_for_exactly(node: &dyn Machine, series: &str, expected: u32) {
    wait_for_value(node, series, |value| value == f64::from(expected));
}

#[test]
fn the_alert_rules_are_valid_and_each_fires_in_their_test() {
    promtool("check rules --lint-fatal alerts.yaml");
    promtool("test rules alerts.test.yaml");
    let [rules, tests] = ["alerts.yaml", "alerts.test.yaml"].map(|it| fs::read_to_string(Path::new(RULES).join(it)));
    let (rules, tests) = (rules.unwrap(), tests.unwrap());
    let alerts: Vec<_> = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!alerts.is_empty());
    for alert in alerts {
        assert!(tests.contains(&format!("alertname=\"{alert}\"")), "{alert} has no test");
    }
}

#[test]
fn metrics_and_the_status_line_follow_applies_a_rollback_drift_and_an_outage() {
    let testbed = Testbed::start();
    let mut osc = testbed.minimal_osc(NodeKind::Container);
    osc.set_file(POLICY, "rollback: {healthyFor: 2s, deadline: 15s}\n").set_file("/etc/greeting", "hello");
    let node = testbed.joined_node("worker-1", &osc);
    let checksum = testbed.put_osc(&osc);
    let says_applied = || wait_for_status_line(&node, &format!("Config {} is applied", &checksum[..12]));

    says_applied();
    assert!(node.sh(&format!("systemctl status {AGENT}")).contains("Status: \""));
    wait_for_exactly(&node, r#"config_state{state="Applied"}"#, 1);
    wait_for_exactly(&node, r#"apply_duration_seconds_count{result="applied"}"#, 1);
    wait_for_exactly(&node, "rollbacks_total", 0);
    for series in [
        &format!(r#"config_applied_timestamp_seconds{{checksum="{checksum}"}}"#),
        r#"apply_duration_seconds_sum{result="applied"}"#,
        r#"api_requests_total{method="POST",code="201"}"#,
        r#"certificate_expiration_timestamp_seconds{owner="kubelet"}"#,
    ] {
        wait_for_value(&node, series, |value| value > 0.0);
    }
    let now = jiff::Timestamp::now().as_second() as f64;
    wait_for_value(&node, r#"certificate_expiration_timestamp_seconds{owner="agent"}"#, |end| end > now);
    wait_for_value(&node, r#"certificate_start_timestamp_seconds{owner="agent"}"#, |start| start <= now);
    wait_for_value(&node, "clock_offset_seconds", |offset| offset.abs() < 30.0);
    for page in [":2751/healthz", ":2751/readyz", ":2752/metrics"] {
        node.sh(&format!("curl -sSf http://{}{page}; curl -sSf 'http://[::1]{page}'", node.address()));
    }

    // As after a reboot: the drop-in is gone, and the agent brings it back with no further restart.
    node.sh(&format!("systemctl stop {AGENT}; rm -r /run/systemd/system/{AGENT}.d; systemctl daemon-reload"));
    assert_eq!(node.unit_property(AGENT, "NotifyAccess"), "none");
    node.sh(&format!("systemctl start {AGENT}"));
    let units = starts(&node, &[AGENT, KUBELET]);
    node.sh("echo edited >/etc/greeting");
    wait_for_exactly(&node, "drift_findings", 1);
    node.sh("printf hello >/etc/greeting");
    wait_for_exactly(&node, "drift_findings", 0);
    testbed.put_osc(osc.set_image_file("/opt/bin/tool", "registry.test/tool:1", "/tool"));
    wait_for_status_line(&node, "cannot pull registry.test/tool:1");
    assert_eq!(restarted(&node, &units), [""; 0]);
    wait_for_exactly(&node, r#"config_state{state="ApplyFailed"}"#, 1);
    wait_for_value(&node, r#"image_pull_duration_seconds_count{result="failed"}"#, |count| count > 0.0);
    testbed.registry().push("registry.test/tool:1", Image::default().file("/tool", "tool"));
    testbed.roll_out(&node, osc.set_file("/etc/greeting", "hello again"));
    wait_for_exactly(&node, r#"image_pull_duration_seconds_count{result="pulled"}"#, 1);

    testbed.put_osc(&with_broken_kubelet(&osc));
    testbed.wait_for_condition("worker-1", APPLIED, "RolledBack");
    node.sh(&format!("systemctl restart {AGENT}"));
    wait_for_exactly(&node, r#"config_state{state="RolledBack"}"#, 1);
    wait_for_exactly(&node, "rollbacks_total", 1);
    wait_for_exactly(&node, "drift_findings", 0);
    wait_for_status_line(&node, "rolled back");

    let (page, file) = (scrape(&node), testbed.directory().join("scrape"));
    fs::write(&file, &page).unwrap();
    promtool(&format!("check metrics <{}", file.display()));
    let rules = fs::read_to_string(Path::new(RULES).join("alerts.yaml")).unwrap();
    for name in rules.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| word.starts_with(PREFIX)) {
        assert!(page.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "no {name} in {page}");
    }

    testbed.roll_out(&node, osc.set_file(AGENT_CONFIG, testbed.agent_config() + "logFormat: text\n"));
    testbed.stop_api_server();
    wait_for_value(&node, r#"api_requests_total{method="GET",code="none"}"#, |count| count > 0.0);
    wait_for_status_line(&node, "is unreachable");
}
