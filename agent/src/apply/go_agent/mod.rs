//! The Go agent's two state files, by which either agent can follow the other in the middle of an apply.
//!
//! We write both as JSON, which Go reads as YAML. Go writes block YAML, so a glance tells who was here last.

mod hand_back;
mod import;

use std::{collections::BTreeSet, fs::File, io::Read};

use anyhow::Result;
use host::{Root, layout};

use super::{Pass, store::Store};
use crate::yaml;

/// Whether the Go agent has worked here since we last did. If so, our ledger is out of date.
pub fn has_been_here(root: &Root) -> bool {
    [layout::GO_PLAN, layout::LAST_APPLIED].into_iter().any(|path| is_gos(root, path))
}

/// What does not parse is damage, and says nothing of the Go agent.
fn is_gos(root: &Root, path: &str) -> bool {
    let mut first = [0];
    let starts =
        root.follow(path).is_ok_and(|real| File::open(real).and_then(|mut it| it.read_exact(&mut first)).is_ok());
    let parsed = || yaml::parse(&root.read(path).ok()??).ok();
    starts && first != *b"{" && parsed().is_some_and(|document| document.is_object())
}

/// Once the Go agent has taken over, our copies of files are of no use.
pub(super) fn give_back_space(root: &Root) -> Result<()> {
    let store = Store::of(root)?;
    if has_been_here(root) && !store.is_locked() { store.prune(&BTreeSet::new()) } else { Ok(()) }
}

impl Pass<'_> {
    /// Makes the state files ours again, once our ledger holds all that they said.
    pub(super) fn reclaim_state_files(&self, last_applied: Option<Vec<u8>>) -> Result<()> {
        let root = self.root();
        if is_gos(root, layout::LAST_APPLIED) {
            match last_applied {
                Some(document) => root.write(layout::LAST_APPLIED, document, 0o600)?,
                None => drop(root.remove(layout::LAST_APPLIED)?),
            }
        }
        root.remove(layout::GO_PLAN).map(drop)
    }
}
