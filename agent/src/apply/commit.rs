//! The commit, which records the intent, and the renames that follow it.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result};
use host::{Digest, NodePath, durable, fail_point, layout, root::if_present};

use super::{
    Pass,
    history::Kind,
    ledger::{FORMAT_VERSION, Ledger, Owed},
    resolve::Resolved,
    stage,
    trial::{Rejected, Trial},
};

impl Pass<'_> {
    /// Whether committing would make any difference.
    pub fn is_news(&self, resolved: &Resolved, owed: &Owed) -> bool {
        let (desired, state) = (&resolved.desired, &self.ledger.state);
        *owed != self.ledger.owed
            || self.is_first_start()
            || (&desired.checksum, desired.document) != (&state.checksum, state.document)
            || self.ledger.rejected.as_ref().is_some_and(|rejected| rejected.checksum != desired.checksum)
            || desired.document.is_some_and(|document| !self.store.holds(document))
            || (!self.ledger.unfinished && self.last_applied_is_damaged())
    }

    fn last_applied_is_damaged(&self) -> bool {
        self.root().read(layout::LAST_APPLIED).is_ok_and(|bytes| bytes.map(Digest::of) != self.ledger.state.document)
    }

    /// A baked image has its files, but its config counts as applied only once its units have started.
    fn is_first_start(&self) -> bool {
        self.ledger.offline && self.machine.systemd.is_some()
    }

    /// Stages the plan's files and records it in the ledger. If this fails, the machine is as it was.
    pub async fn commit(&mut self, resolved: &Resolved, owed: Owed) -> Result<()> {
        let trial = self.trial_for(resolved, &owed).await?;
        self.commit_on_trial(resolved, owed, trial).await
    }

    pub(super) async fn commit_on_trial(
        &mut self,
        resolved: &Resolved,
        owed: Owed,
        trial: Option<Trial>,
    ) -> Result<()> {
        let is_retry = |rejected: &Rejected| trial.is_some() && rejected.checksum == resolved.desired.checksum;
        let next = Ledger {
            state: resolved.desired.clone(),
            owed,
            applied: self.ledger.applied.clone().filter(|_| !self.is_first_start()),
            rejected: self.ledger.rejected.clone().filter(is_retry),
            trial,
            ..self.ledger.clone()
        };
        self.commit_as(Kind::Config, resolved, next).await
    }

    /// Stages the writes that `next` owes, with their bytes from `resolved`, and makes it the ledger.
    pub(super) async fn commit_as(&mut self, kind: Kind, resolved: &Resolved, mut next: Ledger) -> Result<()> {
        (next.version, next.generation) = (FORMAT_VERSION, self.ledger.generation + 1);
        (next.unfinished, next.offline) = (true, self.machine.systemd.is_none());
        next.open_generation(kind);
        let committed = async {
            let note = self.stage(resolved, &next.owed)?;
            next.directories.extend(note.directories.iter().cloned());
            next.fresh_directories.extend(note.directories);
            if kind == Kind::Config {
                self.try_new_binary(&next).await?;
                self.arm_guard(&next).await?;
            }
            self.store.save(&next)
        };
        if let Err(error) = committed.await {
            // A save can fail after its rename, so the disk decides which staged files are still owed.
            self.ledger = self.store.ledger()?.unwrap_or_default();
            self.imported_document = None;
            let _ = self.sweep_staging();
            return Err(error);
        }
        self.ledger = next;
        self.memory.pulled.clear();
        tracing::info!(checksum = self.ledger.state.checksum, generation = self.ledger.generation, ?kind, "Committed");
        let restored =
            || self.ledger.state.document.and_then(|it| self.store.read(it)).filter(|_| kind == Kind::Rollback);
        self.reclaim_state_files(self.imported_document.clone().or_else(restored))?;
        self.imported_document = None;
        self.store.prune(&self.ledger.stored_digests())?;
        self.sweep_staging()
    }

    /// Renames the staged files into place. A file that is no longer staged has been renamed already.
    pub fn place(&mut self) -> Result<()> {
        self.rename_staged()?;
        // Not saved by itself: should we crash, finding nothing staged tells the same.
        self.ledger.owed.writes.clear();
        self.ledger.owed.in_the_way.clear();
        Ok(())
    }

    /// Does the renames that a crash has cut short, so that a new plan, and its way back, start from a whole state.
    /// What fails here is met again by that plan, which may well be its cure.
    pub(super) fn resume_renames(&self) {
        if !self.ledger.owed.writes.is_empty()
            && !self.needs_import()
            && let Err(error) = self.rename_staged()
        {
            tracing::warn!("Cannot finish the last apply: {error:#}");
        }
    }

    fn rename_staged(&self) -> Result<()> {
        let owed = &self.ledger.owed;
        let mut changed = BTreeSet::new();
        // The agent goes last. It may be the Go agent, which could not finish this.
        let (agent, others): (Vec<_>, Vec<_>) = owed.writes.keys().partition(|it| it.as_str() == layout::AGENT_BINARY);
        for path in others.into_iter().chain(agent) {
            if path.as_str() == layout::AGENT_BINARY {
                durable::sync_all(&std::mem::take(&mut changed))?;
            }
            let target = self.root().entry(path)?;
            if let Some(staged) = stage::find_staged(self.root(), path, self.ledger.generation)? {
                if !owed.in_the_way.is_empty() {
                    self.clear_way_to(path)?;
                }
                durable::create_dirs(durable::parent(&target))?;
                fs::rename(&staged, &target).with_context(|| format!("cannot write {path}"))?;
                fail_point::hit("renamed", path);
                changed.insert(durable::parent(&staged).to_owned());
                tracing::debug!(%path, "Wrote a file");
            }
            changed.insert(durable::parent(&target).to_owned());
        }
        durable::sync_all(&changed)
    }

    fn clear_way_to(&self, path: &NodePath) -> Result<()> {
        let in_the_way = &self.ledger.owed.in_the_way;
        let target = self.root().entry(path)?;
        if in_the_way.contains(path) && target.is_dir() {
            fs::remove_dir_all(&target).with_context(|| format!("cannot remove the directory {path}"))?;
            fail_point::hit("removed", path);
        }
        for file in path.parents().filter(|parent| in_the_way.contains(*parent)) {
            let real = self.root().entry(file)?;
            if !real.is_dir() {
                if_present(fs::remove_file(&real)).with_context(|| format!("cannot remove {file}"))?;
                fail_point::hit("removed", file);
            }
        }
        Ok(())
    }
}
