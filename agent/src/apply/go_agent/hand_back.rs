//! Tells the next binary, in case it is the Go agent, what is left of this apply.

use anyhow::Result;
use host::layout;
use serde_json::{Value, json};
use systemd::Systemd;

use crate::{
    apply::{Pass, ledger::Verb},
    yaml,
};

impl Pass<'_> {
    /// Writes the Go agent's plan. Where that could not be accurate there is none, and Go compares afresh.
    pub(in crate::apply) async fn write_go_plan(&self, systemd: &Systemd) -> Result<()> {
        let (state, owed) = (&self.ledger.state, &self.ledger.owed);
        let document = state.document.and_then(|digest| self.store.read(digest));
        let document = document.and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
        let Some(document) = document.filter(|_| owed.links.is_empty() && owed.retired.is_empty()) else {
            return Ok(());
        };
        let registries = document["spec"]["criConfig"]["containerd"]["registries"].as_array().into_iter().flatten();
        let unprobed = registries.filter(|it| it["upstream"].as_str().is_some_and(|it| owed.probes.contains_key(it)));
        let mut commands = Vec::new();
        for (name, command) in &owed.commands {
            let verb = match command.verb {
                Verb::Stop => "stop",
                // Go knows only `restart`, which would start the unit, or fail for good if there is none.
                Verb::TryRestart if !systemd.state(name).await.is_ok_and(|it| it.active_state == "active") => continue,
                Verb::Restart | Verb::TryRestart => "restart",
            };
            commands.push(json!({"name": name, "command": verb}));
        }
        let mut plan = json!({
            "operatingSystemConfigChecksum": state.checksum,
            "mustRestartNodeAgent": false,
            "files": {"deleted": Value::from_iter(owed.removals.iter().map(|path| json!({"path": path, "content": {}})))},
            "units": {"commands": commands},
            "containerd": {
                "configFileChanged": false,
                "registries": {
                    "desired": Value::from_iter(unprobed.cloned()),
                    "upstreamsToProbe": Value::from_iter(owed.probes.keys().cloned()),
                    "deleted": Value::from_iter(owed.dropped_registries.iter().map(|it| json!({"upstream": it}))),
                },
            },
        });
        if owed.in_place.is_due() {
            plan["inPlaceUpdates"] = json!(owed.in_place);
        }
        self.root().write(layout::GO_PLAN, yaml::to_json(&plan), 0o600)
    }
}
