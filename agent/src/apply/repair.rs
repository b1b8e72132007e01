//! Repairs: the ledger's own state, planned again against the disk. Only a damaged image file needs the network.

use anyhow::{Context, Result};
use host::layout;

use super::{
    Pass,
    desired::{FileSpec, Origin},
    history::Kind,
    ledger::Ledger,
    plan::{self, Repairs},
    resolve::{Request, Resolved, Secrets},
};
use crate::osc::Osc;

impl Pass<'_> {
    /// Commits whatever it takes to put these files and units right.
    pub async fn repair(&mut self, repairs: &Repairs, host_name: &str) -> Result<()> {
        let mut resolved = self.stored_state(host_name)?;
        let mut repairs = repairs.clone();
        if let Err(error) = self.pull_missing(&mut resolved, &repairs.files).await {
            tracing::warn!("Repairing only the files that need no registry: {error:#}");
            let is_lost = |spec: &FileSpec| matches!(spec.origin, Origin::Image(_)) && !self.store.holds(spec.digest);
            repairs.files.retain(|path| !resolved.desired.files.get(path).is_some_and(is_lost));
        }
        if repairs.files.contains(layout::CONTAINERD_CONFIG) {
            self.patch_containerd_config_again(&mut resolved).await;
        }
        let owed = plan::make(self.machine, &resolved.desired, &self.ledger, &repairs)?;
        if owed == self.ledger.owed {
            return Ok(());
        }
        let next = Ledger { state: resolved.desired.clone(), owed, ..self.ledger.clone() };
        self.commit_as(Kind::Repair, &resolved, next).await
    }

    /// The ledger's state, with the bytes that its document holds. The store has all others.
    fn stored_state(&self, host_name: &str) -> Result<Resolved> {
        let state = &self.ledger.state;
        let lost = "the copy of the applied config is lost: restart the agent, which reads the config again";
        let osc = Osc::decode(&state.document.and_then(|digest| self.store.read(digest)).context(lost)?)?;
        let request =
            Request { osc, checksum: String::new(), host_name: host_name.to_owned(), secrets: Secrets::new() };
        let contents = Resolved::from_document(&request, state)?.contents;
        Ok(Resolved { desired: state.clone(), contents, ..Resolved::default() })
    }

    /// Others' keys stay. Only a file that is gone or cannot be patched gets the bytes that we last wrote.
    async fn patch_containerd_config_again(&self, resolved: &mut Resolved) {
        let (path, state) = (layout::CONTAINERD_CONFIG, &self.ledger.state);
        let is_patch = state.files.get(path).is_some_and(|spec| spec.origin == Origin::ContainerdConfig(None));
        if !is_patch || !self.root().exists(path) {
            return;
        }
        let last = resolved.desired.files.remove_entry(path);
        if let Err(error) = resolved.add_containerd_config(self.machine, state).await {
            tracing::warn!("Restoring {path} whole: {error:#}");
            resolved.desired.files.extend(last);
        }
    }
}
