//! Metrics, alert rules, the status line and `doctor`, and that none of them shows a secret.

mod doctor;
mod metrics;
mod secrets;

use testbed::Machine;

fn scrape(node: &dyn Machine) -> String {
    node.run(&["curl", "--silent", "--fail", "http://127.0.0.1:2752/metrics"]).stdout
}
