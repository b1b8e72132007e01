//! The apply engine: the one way by which anything on a node changes.
//!
//! ```text
//! Osc -> resolve -> Desired --+
//!            ledger + disk ---+-> Plan -> stage -> commit -> place -> activate -> judge -> finish
//! ```
//!
//! Up to the commit a failure has changed nothing. From the commit on, the ledger lists what is owed, and any process
//! can carry on from it with no network. The engine blocks on the disk, so the daemon gives it a thread of its own.

mod activate;
mod carry_out;
mod commit;
pub mod desired;
pub mod disk;
pub mod drift;
mod finish;
pub mod go_agent;
pub mod guard;
pub mod history;
pub mod in_place;
pub mod ledger;
pub mod plan;
mod repair;
pub mod resolve;
mod stage;
pub mod static_pods;
pub mod store;
#[cfg(test)]
#[cfg(debug_assertions)]
mod tests;
pub mod trial;
pub mod upgrade;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use host::Root;
use systemd::{Job, Systemd, UnitName};

pub use self::{
    activate::{Activation, JobReport},
    carry_out::{Observer, Remainder},
};
use self::{
    ledger::Ledger,
    resolve::Pulled,
    store::{Lock, Store},
};

/// The machine that is being configured.
#[derive(Clone)]
pub struct Machine {
    /// Its file system.
    pub root: Root,
    /// Where the agent's configuration lives on it.
    pub config_dir: PathBuf,
    /// Its systemd; none for a directory, in which nothing runs.
    pub systemd: Option<Systemd>,
}

/// What a process remembers from one pass to the next. Losing it costs only time.
#[derive(Default)]
pub struct Memory {
    slow_jobs: BTreeMap<UnitName, Job>,
    pulled: Pulled,
    /// Whose signatures were asked for when those were pulled.
    signers: Vec<image::Signer>,
}

/// The right to change a machine, and its ledger. One exists at a time, across processes.
pub struct Pass<'a> {
    machine: &'a Machine,
    memory: &'a mut Memory,
    store: Store,
    ledger: Ledger,
    /// What `last-applied-osc.yaml` said, if the ledger was rebuilt from it and is not saved yet.
    imported_document: Option<Vec<u8>>,
    _lock: Lock,
}

impl<'a> Pass<'a> {
    /// Takes the lock, reads the ledger, and clears away what an uncommitted apply has left.
    pub async fn begin(machine: &'a Machine, memory: &'a mut Memory) -> Result<Self> {
        let store = Store::of(&machine.root)?;
        let lock = store.lock().await?;
        let ledger = store.ledger()?.unwrap_or_default();
        let pass = Self { machine, memory, store, ledger, imported_document: None, _lock: lock };
        pass.sweep_staging()?;
        pass.resume_renames();
        Ok(pass)
    }

    /// The ledger as it stands.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn root(&self) -> &'a Root {
        &self.machine.root
    }

    fn save(&self) -> Result<()> {
        self.store.save(&self.ledger)
    }
}
