//! The commit, which records the intent, and the renames that follow it.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result};
use host::{NodePath, durable, root::if_present};

use super::{
    Pass,
    ledger::{FORMAT_VERSION, Ledger, Owed},
    resolve::Resolved,
    stage,
};

impl Pass<'_> {
    /// Whether committing would make any difference.
    pub fn is_news(&self, resolved: &Resolved, owed: &Owed) -> bool {
        let (desired, state) = (&resolved.desired, &self.ledger.state);
        *owed != self.ledger.owed
            || self.is_first_start()
            || (&desired.checksum, desired.document) != (&state.checksum, state.document)
    }

    /// A baked image has its files, but its config counts as applied only once its units have started.
    fn is_first_start(&self) -> bool {
        self.ledger.offline && self.machine.systemd.is_some()
    }

    /// Stages the plan's files and records it in the ledger. If this fails, the machine is as it was.
    pub fn commit(&mut self, resolved: &Resolved, owed: Owed) -> Result<()> {
        let committed = self.stage(resolved, &owed).and_then(|note| {
            let mut next = Ledger {
                version: FORMAT_VERSION,
                generation: self.ledger.generation + 1,
                state: resolved.desired.clone(),
                owed,
                unfinished: true,
                offline: self.machine.systemd.is_none(),
                applied: self.ledger.applied.clone().filter(|_| !self.is_first_start()),
                ..self.ledger.clone()
            };
            next.directories.extend(note.directories.iter().cloned());
            next.fresh_directories.extend(note.directories);
            self.store.save(&next)?;
            Ok(next)
        });
        match committed {
            Ok(next) => {
                self.ledger = next;
                self.memory.pulled.clear();
                tracing::info!(checksum = self.ledger.state.checksum, generation = self.ledger.generation, "Committed");
                self.sweep_staging()
            }
            Err(error) => {
                // A save can fail after its rename, so the disk decides which staged files are still owed.
                self.ledger = self.store.ledger()?.unwrap_or_else(|| self.ledger.clone());
                let _ = self.sweep_staging();
                Err(error)
            }
        }
    }

    /// Renames the staged files into place. A file that is no longer staged has been renamed already.
    pub fn place(&mut self) -> Result<()> {
        let owed = &self.ledger.owed;
        let mut changed = BTreeSet::new();
        for path in owed.writes.keys() {
            let target = self.root().entry(path)?;
            if let Some(staged) = stage::find_staged(self.root(), path, self.ledger.generation)? {
                if !owed.in_the_way.is_empty() {
                    self.clear_way_to(path)?;
                }
                durable::create_dirs(durable::parent(&target))?;
                fs::rename(&staged, &target).with_context(|| format!("cannot write {path}"))?;
                changed.insert(durable::parent(&staged).to_owned());
                tracing::debug!(%path, "Wrote a file");
            }
            changed.insert(durable::parent(&target).to_owned());
        }
        durable::sync_all(&changed)?;
        // Not saved by itself: should we crash, finding nothing staged tells the same.
        self.ledger.owed.writes.clear();
        self.ledger.owed.in_the_way.clear();
        Ok(())
    }

    fn clear_way_to(&self, path: &NodePath) -> Result<()> {
        let in_the_way = &self.ledger.owed.in_the_way;
        let target = self.root().entry(path)?;
        if in_the_way.contains(path) && target.is_dir() {
            fs::remove_dir_all(&target).with_context(|| format!("cannot remove the directory {path}"))?;
        }
        for file in path.parents().filter(|parent| in_the_way.contains(*parent)) {
            let real = self.root().entry(file)?;
            if !real.is_dir() {
                if_present(fs::remove_file(&real)).with_context(|| format!("cannot remove {file}"))?;
            }
        }
        Ok(())
    }
}
