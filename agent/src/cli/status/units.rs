//! The health of the agent's unit and of the config's.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde::Serialize;
use systemd::{Systemd, UnitName, UnitState};
use tokio::time::timeout;

use crate::apply::desired::Desired;

/// Somebody is waiting at a terminal.
const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Serialize)]
pub struct Unit {
    pub name: UnitName,
    pub healthy: bool,
    /// Such as `active/running`.
    pub state: String,
    /// The automatic restarts since it was last started.
    pub restarts: u32,
}

impl Unit {
    pub fn problem(&self) -> Option<String> {
        let Self { name, state, .. } = self;
        (!self.healthy)
            .then(|| format!("{name} is {state}: see `journalctl -u {name}`, then `systemctl restart {name}`"))
    }
}

pub async fn look(systemd: &Systemd, desired: &Desired) -> Result<Vec<Unit>> {
    let listed = desired.units.iter().filter(|(name, _)| !name.is_template());
    let mut expected: BTreeMap<_, _> = listed.map(|(name, spec)| (name.clone(), spec.expected_on)).collect();
    expected.insert(UnitName::agent(), true);
    let looks = expected.into_iter().map(async |(name, is_expected)| {
        let state = systemd.state(&name).await?;
        let word = match state.load_state.as_str() {
            "loaded" => format!("{}/{}", state.active_state, state.sub_state),
            other => other.to_owned(),
        };
        anyhow::Ok(Unit { name, healthy: is_healthy(&state, is_expected), state: word, restarts: state.restarts })
    });
    let answer = timeout(DEADLINE, try_join_all(looks)).await.context("systemd does not answer").flatten();
    answer.context("the units' health is unknown (see `systemctl status dbus`)")
}

fn is_healthy(state: &UnitState, is_expected: bool) -> bool {
    let runs_on_demand = state.service_type == "oneshot" || !state.triggered_by.is_empty();
    match state.active_state.as_str() {
        "active" | "reloading" => true,
        _ if !is_expected => state.active_state != "failed",
        "failed" => false,
        _ => runs_on_demand && state.result == "success" && !state.sub_state.starts_with("auto-restart"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_at_rest_is_healthy_only_if_nothing_expects_it_to_run() {
        for (active, sub, kind, result, is_expected, healthy) in [
            ("active", "running", "simple", "success", true, true),
            ("inactive", "dead", "simple", "success", true, false),
            ("inactive", "dead", "simple", "success", false, true),
            ("inactive", "dead", "oneshot", "success", true, true),
            ("activating", "auto-restart", "oneshot", "exit-code", true, false),
            ("failed", "failed", "oneshot", "exit-code", false, false),
        ] {
            let [active_state, sub_state, service_type, result] = [active, sub, kind, result].map(str::to_owned);
            let state = UnitState { active_state, sub_state, service_type, result, ..UnitState::default() };
            assert_eq!(is_healthy(&state, is_expected), healthy, "{state:?}");
        }
    }
}
