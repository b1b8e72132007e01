//! Builds a ledger from the state files and the disk: after the Go agent, or when our own is lost.

use anyhow::Result;
use host::{NodePath, layout};
use jiff::Timestamp;
use serde_json::Value;
use systemd::UnitName;

use crate::{
    apply::{
        Pass,
        desired::{Desired, Origin},
        disk::{self, Found},
        ledger::{Applied, Command, Ledger, Owed, Verb},
        plan::Repairs,
        resolve::{Request, Resolved},
    },
    osc::Osc,
    yaml,
};

impl Pass<'_> {
    /// Whether the ledger says nothing that can be trusted, so that [`Self::import`] has to come first.
    pub fn needs_import(&self) -> bool {
        self.ledger.generation == 0 || super::has_been_here(self.root())
    }

    /// Works out where the machine stands, given the config that is due and the checksum that the Node shows.
    ///
    /// Nothing is written until that config is committed. Its plan has to include the repairs that are returned.
    pub async fn import(&mut self, request: &Request, reported: Option<&str>) -> Result<Repairs> {
        let root = self.root();
        let plan = root.read(layout::GO_PLAN)?.and_then(|bytes| yaml::parse(&bytes).ok()).unwrap_or_default();
        let last_applied = root.read(layout::LAST_APPLIED)?.and_then(|bytes| Osc::decode(&bytes).ok());
        let is_current = reported == Some(&request.checksum);
        let osc = last_applied.or_else(|| is_current.then(|| request.osc.clone()));
        let Ledger { generation, history, totals, directories, .. } = std::mem::take(&mut self.ledger);
        self.ledger = Ledger { generation, history, totals, directories, ..Ledger::default() };
        let Some(osc) = osc else { return Ok(Repairs::default()) };

        self.imported_document = Some(osc.to_last_applied());
        let checksum = reported.unwrap_or_default().to_owned();
        let earlier = Request { osc, checksum, host_name: request.host_name.clone(), secrets: request.secrets.clone() };
        let mut resolved = Resolved::from_document(&earlier, &Desired::default())?;
        resolved.add_containerd_config(self.machine, &Desired::default()).await?;
        let mut state = resolved.desired;
        // The next config is compared with this one as a change, even if it is the same.
        state.document = None;
        let wrong_modes =
            self.take_from_disk(&mut state, &Resolved::from_document(request, &Desired::default())?.desired)?;

        let owed = work_left(&plan)?;
        let planned_for = plan["operatingSystemConfigChecksum"].as_str();
        // Another config may have been half applied, and only the disk knows what it changed.
        let is_unsure = planned_for.is_none_or(|it| it != request.checksum && Some(it) != reported);
        let files = if is_unsure { state.files.keys().cloned().collect() } else { wrong_modes.into_iter().collect() };
        // With new files in place already there is no way back, as in a first apply.
        let is_whole =
            reported.is_some() && owed.commands.is_empty() && planned_for.is_none_or(|it| Some(it) == reported);
        let applied = is_whole.then(|| Applied { checksum: state.checksum.clone(), since: Timestamp::now() });
        tracing::info!(files = state.files.len(), commands = owed.commands.len(), "Rebuilt the ledger");
        self.ledger =
            Ledger { generation: generation.max(1), state, owed, applied, ..std::mem::take(&mut self.ledger) };
        Ok(Repairs { files, ..Repairs::default() })
    }

    /// Learns the contents that the document only points at, where `next` points at the same. Returns the files that
    /// are right but for their modes, which the Go agent passes through its umask.
    fn take_from_disk(&self, state: &mut Desired, next: &Desired) -> Result<Vec<NodePath>> {
        let mut wrong_modes = Vec::new();
        for (path, spec) in &mut state.files {
            let Found::File { digest: Some(digest), mode } = disk::look(self.root(), path)? else { continue };
            let is_unchanged = next.files.get(path).is_some_and(|next| next.origin == spec.origin);
            if matches!(spec.origin, Origin::Image(_) | Origin::Secret) && is_unchanged {
                spec.digest = digest;
            }
            wrong_modes.extend((digest == spec.digest && mode != spec.mode).then(|| path.clone()));
        }
        Ok(wrong_modes)
    }
}

/// The jobs and removals that the plan still lists. Files and units follow from the comparison with the next config.
fn work_left(plan: &Value) -> Result<Owed> {
    let list = |pointer| plan.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
    let command = |verb| Command { verb, cause: "the previous agent left it to do".to_owned() };
    let in_place = serde_json::from_value(plan["inPlaceUpdates"].clone()).unwrap_or_default();
    let mut owed = Owed { in_place, ..Owed::default() };
    for entry in list("/units/commands") {
        let verb = match entry["command"].as_str() {
            Some("restart") => Verb::Restart,
            Some("stop") => Verb::Stop,
            _ => continue,
        };
        let name = entry["name"].as_str().and_then(|name| name.parse::<UnitName>().ok());
        owed.commands.extend(name.map(|name| (name, command(verb))));
    }
    if plan["containerd"]["configFileChanged"] == true {
        owed.commands.insert(UnitName::containerd(), command(Verb::Restart));
    }
    owed.removals.extend(list("/files/deleted").filter_map(|file| file["path"].as_str()?.parse::<NodePath>().ok()));
    for upstream in list("/containerd/registries/desired").filter_map(|registry| registry["upstream"].as_str()) {
        owed.probes
            .insert(upstream.to_owned(), format!("{}/{upstream}/hosts.toml", layout::REGISTRY_HOSTS_DIR).parse()?);
    }
    Ok(owed)
}
