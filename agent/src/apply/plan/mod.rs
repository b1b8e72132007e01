//! The plan: a pure function of what is desired, the ledger and the disk.
//!
//! Work is owed where the desired state differs from the ledger, and where the ledger still owed it. A difference on
//! disk alone is drift, and is planned for only when the caller asks for its repair.

mod files;
#[cfg(test)]
mod tests;
mod units;

use std::{collections::BTreeSet, path::Path};

use anyhow::{Result, bail};
use host::NodePath;
use systemd::UnitName;

pub(super) use self::units::systemd_reads;
use super::{
    Machine,
    desired::Desired,
    disk::{self, Disk},
    ledger::{Ledger, Owed},
};

/// What is to be put right although the ledger calls it done.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Repairs {
    /// Files to compare with the disk.
    pub files: BTreeSet<NodePath>,
    /// Units to enable or disable again.
    pub links: BTreeSet<UnitName>,
}

/// All that a plan is made from, but for the disk.
pub struct Inputs<'a> {
    /// Where we want to be.
    pub desired: &'a Desired,
    /// Where we are.
    pub ledger: &'a Ledger,
    /// See [`Repairs`].
    pub repairs: &'a Repairs,
    /// The directory of the agent's own configuration.
    pub config_dir: &'a Path,
    /// Whether units run on this machine.
    pub live: bool,
}

/// Looks at the disk, and plans.
pub fn make(machine: &Machine, desired: &Desired, ledger: &Ledger, repairs: &Repairs) -> Result<Owed> {
    let live = machine.systemd.is_some();
    let inputs = Inputs { desired, ledger, repairs, config_dir: &machine.config_dir, live };
    inputs.plan(&disk::survey(&machine.root, inputs.paths_to_survey())?)
}

impl Inputs<'_> {
    /// The work that leads to the desired state. It fails, naming each, if something foreign is in the way.
    pub fn plan(&self, disk: &Disk) -> Result<Owed> {
        let mut owed = Owed { in_place: self.ledger.owed.in_place, ..Owed::default() };
        self.plan_removals(disk, &mut owed);
        let writes = self.plan_writes(disk, &mut owed);
        if !writes.obstacles.is_empty() {
            bail!("{}", writes.obstacles.join("; "));
        }
        self.plan_units(&writes, &mut owed);
        Ok(owed)
    }
}
