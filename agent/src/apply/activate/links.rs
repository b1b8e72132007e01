//! Enabling, disabling and retiring units: over D-Bus on a running machine, by links in a directory.

use std::{collections::BTreeSet, fs};

use anyhow::Result;
use host::{NodePath, durable, layout, root::if_present};
use systemd::{UnitName, install};

use super::Activation;
use crate::apply::{
    Pass,
    ledger::{Command, Link, Verb},
    stage,
};

impl Pass<'_> {
    /// Disables and stops the units that left, while systemd can still read them, then removes their files.
    pub(super) async fn retire_units(&mut self, activation: &mut Activation) -> Result<()> {
        let retired: Vec<_> = self.ledger.owed.retired.iter().cloned().collect();
        let mut stuck = self.switch(&retired, false, activation).await;
        if let Some(systemd) = &self.machine.systemd {
            let stop = Command { verb: Verb::Stop, cause: "it left the config".to_owned() };
            let stops = retired.iter().map(|name| (name.clone(), stop.clone())).collect();
            stuck.extend(self.run_jobs(systemd, stops, activation).await.into_keys());
            // systemd would list a failed unit, and call the machine degraded, long after its file is gone.
            for name in &retired {
                if let Err(error) = systemd.reset_failed(name).await {
                    tracing::warn!("{error:#}");
                }
            }
        }
        if !retired.is_empty() {
            self.sync_links()?;
        }
        let removals = self.ledger.owed.unit_removals.clone();
        self.remove_files(&removals)?;
        let drop_in_dirs = removals.iter().filter_map(|path| path.parents().next()).filter(|dir| is_drop_in_dir(dir));
        stage::remove_if_empty(self.root(), &drop_in_dirs.map(str::parse).collect::<Result<BTreeSet<NodePath>, _>>()?)?;
        self.ledger.owed.unit_removals.clear();
        self.ledger.owed.retired = stuck;
        Ok(())
    }

    pub(super) async fn link_units(&mut self, activation: &mut Activation) -> Result<()> {
        let links = &self.ledger.owed.links;
        if links.is_empty() {
            return Ok(());
        }
        let except =
            |skipped| links.iter().filter(|(_, link)| **link != skipped).map(|(name, _)| name.clone()).collect();
        let (off, on): (Vec<_>, Vec<_>) = (except(Link::Enable), except(Link::Disable));
        let mut failed = self.switch(&off, false, activation).await;
        failed.extend(self.switch(&on, true, activation).await);
        self.sync_links()?;
        self.ledger.owed.links.retain(|name, _| failed.contains(name));
        Ok(())
    }

    /// Enables or disables units, and returns those for which it failed.
    async fn switch(&self, units: &[UnitName], on: bool, activation: &mut Activation) -> BTreeSet<UnitName> {
        let mut failed = BTreeSet::new();
        // One call serves all, unless one of them is at fault.
        if units.is_empty() || self.switch_together(units, on).await.is_ok() {
            return failed;
        }
        for unit in units {
            if let Err(error) = self.switch_together(std::slice::from_ref(unit), on).await {
                activation.failures.push(format!("{error:#}"));
                failed.insert(unit.clone());
            }
        }
        failed
    }

    async fn switch_together(&self, units: &[UnitName], on: bool) -> Result<()> {
        match (&self.machine.systemd, on) {
            (Some(systemd), true) => systemd.enable(units).await,
            (Some(systemd), false) => systemd.disable(units).await,
            (None, true) => units.iter().try_for_each(|unit| match install::find(self.root(), unit)? {
                Some(_) => install::enable(self.root(), unit),
                // A directory need not hold the OS. The agent enables the unit when it first runs there.
                None => Ok(()),
            }),
            (None, false) => units.iter().try_for_each(|unit| install::disable(self.root(), unit)),
        }
    }

    /// systemd syncs none of the links that it makes.
    fn sync_links(&self) -> Result<()> {
        let unit_dir = self.root().follow(layout::UNIT_DIR)?;
        let entries = if_present(fs::read_dir(&unit_dir))?.into_iter().flatten().flatten().map(|entry| entry.path());
        let link_dirs = entries.filter(|dir| install::is_link_dir(dir));
        durable::sync_all(&link_dirs.chain([unit_dir.clone()]).collect())
    }
}

fn is_drop_in_dir(dir: &str) -> bool {
    dir.strip_prefix(layout::UNIT_DIR).is_some_and(|name| name.starts_with('/') && name.ends_with(".d"))
}
