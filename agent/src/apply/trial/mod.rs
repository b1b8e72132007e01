//! A trial: an apply that touches a healthy critical unit, and is taken back unless that unit stays healthy.
//!
//! The commit records all that the apply is about to replace, so that a rollback needs no network.

mod probation;
mod rollback;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use anyhow::{Context, Result};
use host::{Digest, NodePath, durable, root::if_present};
use serde::{Deserialize, Serialize};
use systemd::{UnitName, install};

pub(super) use self::probation::{Probation, Verdict, health};
pub use self::rollback::Rejected;
use super::{
    Pass,
    desired::Desired,
    disk, guard,
    ledger::{Owed, Verb},
    resolve::Resolved,
};
use crate::{
    config::Config,
    policy::{Policy, Terms},
    probe::Probe,
};

/// What it takes to judge an apply, and to take it back. The ledger stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trial {
    /// The units that have to stay healthy, each with the probe that it answered before.
    pub watched: BTreeMap<UnitName, Option<Probe>>,
    /// What they have to show.
    pub terms: Terms,
    /// The state to go back to.
    pub previous: Desired,
    /// What that state still owed.
    previous_owed: Owed,
    /// What stood at each path that has been touched since.
    files: BTreeMap<NodePath, FileBefore>,
    /// How each unit stood that has been touched since.
    units: BTreeMap<UnitName, UnitBefore>,
    /// The files that keep their new bytes.
    credentials: BTreeSet<NodePath>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum FileBefore {
    Nothing,
    /// The store holds its bytes.
    File {
        digest: Digest,
        mode: u32,
    },
    Link(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct UnitBefore {
    enabled: Option<bool>,
    /// The id of its run, if it was running.
    invocation: Option<String>,
}

impl Trial {
    /// The contents that the store has to keep for a rollback.
    pub(super) fn stored_digests(&self) -> impl Iterator<Item = Digest> {
        let replaced = self.files.values().filter_map(|before| match before {
            FileBefore::File { digest, .. } => Some(*digest),
            _ => None,
        });
        replaced.chain(self.previous.stored_digests())
    }
}

impl Pass<'_> {
    /// The trial that this plan needs. One that is open goes on, so the way back still leads to the last good state.
    pub(super) async fn trial_for(&self, resolved: &Resolved, owed: &Owed) -> Result<Option<Trial>> {
        let policy = resolved.policy(self.root());
        if !policy.rollback.enabled || self.ledger.applied.is_none() || self.ledger.offline || owed.in_place.is_due() {
            return Ok(None);
        }
        let mut watched = self.ledger.trial.as_ref().map(|trial| trial.watched.clone()).unwrap_or_default();
        // Only files from Secrets have changed then, and a rollback would keep those.
        if watched.is_empty() && resolved.desired.checksum == self.ledger.state.checksum && !self.ledger.unfinished {
            return Ok(None);
        }
        // A config that has failed once is on trial again, even if the unit happens to be down just now.
        let rejected = self.ledger.rejected.as_ref().filter(|it| it.checksum == resolved.desired.checksum);
        for unit in &policy.rollback.critical_units {
            let watched_then = rejected.and_then(|rejected| rejected.watched.get(unit));
            match owed.commands.get(unit).map(|command| command.verb) {
                _ if owed.retired.contains(unit) => drop(watched.remove(unit)),
                Some(Verb::Stop) => drop(watched.remove(unit)),
                None if *unit != UnitName::agent() || owed.own_restart.is_none() => {}
                _ if watched.contains_key(unit) => {}
                _ if watched_then.is_some() => watched.extend(watched_then.map(|probe| (unit.clone(), *probe))),
                _ => watched.extend(self.watch_if_healthy(unit, resolved, policy.rollback.terms).await?),
            }
        }
        if watched.is_empty() {
            return Ok(None);
        }
        self.record_trial(resolved, owed, &policy, watched).await.map(Some)
    }

    async fn watch_if_healthy(
        &self,
        unit: &UnitName,
        resolved: &Resolved,
        terms: Terms,
    ) -> Result<Option<(UnitName, Option<Probe>)>> {
        let Some(systemd) = &self.machine.systemd else { return Ok(None) };
        let (now, afterwards) = match unit {
            _ if *unit == UnitName::kubelet() => (Some(Probe::KUBELET), None),
            _ if *unit == UnitName::containerd() => (Some(Probe::Cri), None),
            _ if *unit == UnitName::agent() => {
                // No agent gets ready without the API server, and `apply --live` has to work then too.
                let kind = if guard::api_server_answers(self.machine).await { Probe::Readyz } else { Probe::Healthz };
                let probe = |config: Config| kind(config.health_address);
                (self.running_config().map(probe), resolved.agent_config(&self.machine.config_dir).map(probe))
            }
            _ => (None, None),
        };
        let answered = match now {
            Some(probe) => probe.ask().await.is_ok().then(|| afterwards.unwrap_or(probe)),
            None => None,
        };
        let state = systemd.state(unit).await?;
        // A unit in a crash loop is active now and then.
        let is_steady = answered.is_some() || state.restarts == 0 || state.in_state_for >= terms.healthy_for;
        Ok((state.active_state == "active" && is_steady).then(|| (unit.clone(), answered)))
    }

    fn running_config(&self) -> Option<Config> {
        let dir = &self.machine.config_dir;
        Config::load(self.root(), dir, self.ledger.state.agent_config(dir)).ok().map(|(_, config)| config)
    }

    /// Notes what the plan is about to change, as far as an open trial has not noted it already.
    pub(super) async fn record_trial(
        &self,
        resolved: &Resolved,
        owed: &Owed,
        policy: &Policy,
        watched: BTreeMap<UnitName, Option<Probe>>,
    ) -> Result<Trial> {
        let terms = policy.rollback.terms;
        let mut trial = match self.ledger.trial.clone() {
            Some(open) => Trial { watched, terms, ..open },
            None => Trial {
                watched,
                terms,
                previous: self.ledger.state.clone(),
                previous_owed: self.ledger.owed.clone(),
                files: BTreeMap::new(),
                units: BTreeMap::new(),
                credentials: BTreeSet::new(),
            },
        };
        trial.credentials = rollback::credentials(resolved, policy, &self.machine.config_dir);
        let mut unsynced = BTreeSet::new();
        let mut noted: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for (path, before) in self.ledger.trial.iter().flat_map(|open| &open.files) {
            noted.entry(path.file_name()).or_default().push((path, before));
        }
        for path in owed.writes.keys().chain(&owed.unit_removals).chain(&owed.removals).chain(owed.probes.values()) {
            if !trial.files.contains_key(path) {
                // An earlier config of this trial may have changed the same file by way of a link.
                let mut namesakes = noted.get(path.file_name()).into_iter().flatten();
                let before = match namesakes.find(|(other, _)| disk::same_entry(self.root(), path, other)) {
                    Some((_, before)) => (*before).clone(),
                    None => {
                        self.preserve(path, &mut unsynced).with_context(|| format!("cannot keep a copy of {path}"))?
                    }
                };
                trial.files.insert(path.clone(), before);
            }
        }
        durable::sync_all(&unsynced)?;
        for unit in owed.commands.keys().chain(owed.links.keys()).chain(&owed.retired) {
            if !trial.units.contains_key(unit) {
                let enabled = install::is_enabled(self.root(), unit).ok().flatten();
                trial.units.insert(unit.clone(), UnitBefore { enabled, invocation: self.invocation(unit).await? });
            }
        }
        Ok(trial)
    }

    /// Puts what is at `path` into the store. A hard link costs no space, and the rename leaves it the old bytes.
    fn preserve(&self, path: &NodePath, unsynced: &mut BTreeSet<PathBuf>) -> Result<FileBefore> {
        let real = self.root().entry(path)?;
        let metadata = match if_present(fs::symlink_metadata(&real))? {
            Some(metadata) if metadata.is_symlink() => return Ok(FileBefore::Link(fs::read_link(&real)?)),
            Some(metadata) if metadata.is_file() => metadata,
            _ => return Ok(FileBefore::Nothing),
        };
        let digest = Digest::of_file(&real)?;
        let blob = self.store.blob(digest);
        if !self.store.holds(digest) {
            if_present(fs::remove_file(&blob))?;
            if fs::hard_link(&real, &blob).is_err() {
                io::copy(&mut File::open(&real)?, &mut durable::create(&blob)?)?;
            }
            unsynced.extend([durable::parent(&blob).to_owned(), blob]);
        }
        Ok(FileBefore::File { digest, mode: metadata.mode() & 0o7777 })
    }

    async fn invocation(&self, unit: &UnitName) -> Result<Option<String>> {
        let Some(systemd) = self.machine.systemd.as_ref().filter(|_| !unit.is_template()) else { return Ok(None) };
        let state = systemd.state(unit).await?;
        Ok(matches!(state.active_state.as_str(), "active" | "activating" | "reloading").then_some(state.invocation_id))
    }
}
