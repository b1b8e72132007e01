//! The part of the plan that writes and removes files.

use std::collections::BTreeSet;

use host::{NodePath, layout};
use systemd::UnitName;

use super::Inputs;
use crate::{
    apply::{
        desired::{FileSpec, Origin},
        disk::{Disk, Found},
        ledger::{Owed, Write},
    },
    config,
};

/// What the units' part of the plan needs to know of the files.
#[derive(Default)]
pub(super) struct Writes<'a> {
    /// Files that differ from what their units last read.
    pub changed: BTreeSet<&'a NodePath>,
    /// Files whose bytes on disk will be different.
    pub new_bytes: BTreeSet<&'a NodePath>,
    pub obstacles: Vec<String>,
}

impl<'a> Inputs<'a> {
    /// The paths whose state on disk matters. An unchanged file is not read.
    pub fn paths_to_survey(&self) -> impl Iterator<Item = &'a NodePath> {
        let doubtful = self.desired.files.iter().filter(|(path, spec)| self.is_doubtful(path, spec));
        doubtful.map(|(path, _)| path).chain(self.ledger.owed.writes.keys())
    }

    fn differs(&self, path: &NodePath, spec: &FileSpec) -> bool {
        !self.ledger.state.files.get(path).is_some_and(|owned| owned.same_as(spec))
    }

    fn is_doubtful(&self, path: &NodePath, spec: &FileSpec) -> bool {
        let owed = &self.ledger.owed;
        self.differs(path, spec)
            || self.repairs.files.contains(path)
            || owed.writes.contains_key(path)
            || config::is_config_file(path, self.config_dir)
            || match &spec.origin {
                Origin::Registry(upstream) => owed.probes.contains_key(upstream),
                // Every new config sets our keys, as the right ones depend on containerd's version too.
                Origin::ContainerdConfig(_) => self.desired.document != self.ledger.state.document,
                _ => false,
            }
    }

    pub(super) fn plan_writes(&self, disk: &Disk, owed: &mut Owed) -> Writes<'a> {
        let mut writes = Writes::default();
        for (path, spec) in self.desired.files.iter().filter(|(path, spec)| self.is_doubtful(path, spec)) {
            let found = disk.get(path).unwrap_or(&Found::Nothing);
            let (same_bytes, same_mode) = match found {
                Found::File { digest, mode } => (*digest == Some(spec.digest), *mode == spec.mode),
                _ => (false, false),
            };
            if self.differs(path, spec) || (!same_bytes && self.repairs.files.contains(path)) {
                writes.changed.insert(path);
            }
            if same_bytes && same_mode {
                continue;
            }
            if let Err(obstacle) = self.make_room(path, found, owed) {
                writes.obstacles.push(format!("{path} cannot be written: {obstacle}"));
            }
            if let Origin::Registry(upstream) = &spec.origin
                && self.desired.registry(upstream).is_some_and(|registry| registry.probe)
            {
                owed.probes.insert(upstream.clone(), path.clone());
                continue;
            }
            writes.new_bytes.extend((!same_bytes).then_some(path));
            let write = match found {
                Found::File { .. } | Found::Link if self.is_ours(path, disk) => Write::Update,
                Found::File { .. } | Found::Link => Write::Replace,
                _ => Write::Create,
            };
            owed.writes.insert(path.clone(), write);
        }
        writes
    }

    /// Only what we made, and are about to remove anyway, gives way to a new file.
    fn make_room(&self, path: &NodePath, found: &Found, owed: &mut Owed) -> Result<(), String> {
        let is_removed = |path: &str| owed.removals.contains(path) || owed.unit_removals.contains(path);
        let leaves = |path: &str| is_removed(path) || self.ledger.directories.contains(path);
        let in_the_way = match found {
            Found::Nothing | Found::File { .. } | Found::Link => return Ok(()),
            Found::Beneath(file) if is_removed(file.as_str()) => file,
            Found::Directory(entries) if leaves(path.as_str()) && entries.iter().all(|entry| leaves(entry)) => path,
            Found::Beneath(file) => return Err(format!("{file} is no directory; remove it or choose another path")),
            Found::Directory(_) => return Err("it is a directory; remove it or choose another path".into()),
            Found::Special(kind) => return Err(format!("it is {kind}; remove it or choose another path")),
        };
        owed.in_the_way.insert(in_the_way.clone());
        Ok(())
    }

    /// A foreign file stays foreign until our rename has replaced it.
    fn is_ours(&self, path: &NodePath, disk: &Disk) -> bool {
        let Some(owned) = self.ledger.state.files.get(path) else { return self.ledger.owed.removals.contains(path) };
        self.ledger.owed.writes.get(path) != Some(&Write::Replace)
            || matches!(disk.get(path), Some(Found::File { digest, .. }) if *digest == Some(owned.digest))
    }

    pub(super) fn plan_removals(&self, disk: &Disk, owed: &mut Owed) {
        let is_unwanted =
            |path: &&NodePath| !self.desired.files.contains_key(*path) && !self.desired.untouched.contains(*path);
        let earlier = &self.ledger.owed;
        owed.removals.extend(earlier.removals.iter().filter(is_unwanted).cloned());
        owed.unit_removals.extend(earlier.unit_removals.iter().filter(is_unwanted).cloned());
        owed.dropped_registries.clone_from(&earlier.dropped_registries);
        for (path, spec) in &self.ledger.state.files {
            if !is_unwanted(&path) || !self.is_ours(path, disk) {
                continue;
            }
            match &spec.origin {
                Origin::ContainerdConfig(_) => false,
                // A unit that merely loses its text keeps its file, as under the Go agent.
                Origin::UnitFile(unit) if self.desired.units.contains_key(unit) || *unit == UnitName::agent() => false,
                Origin::UnitFile(_) | Origin::DropIn(_) => owed.unit_removals.insert(path.clone()),
                Origin::Registry(upstream) => owed.dropped_registries.insert(upstream.clone()),
                _ => owed.removals.insert(path.clone()),
            };
        }
        owed.removals.retain(|path| !self.agent_needs(path));
        owed.dropped_registries.retain(|upstream| self.desired.registry(upstream).is_none());
    }

    /// Without these the agent could not take the config that mends the mistake.
    fn agent_needs(&self, path: &NodePath) -> bool {
        let vital = [layout::AGENT_BINARY, layout::CLUSTER_CA, layout::MACHINE_NAME, layout::AGENT_KUBECONFIG];
        vital.contains(&path.as_str())
            || (config::is_config_file(path, self.config_dir) && self.desired.agent_config(self.config_dir).is_none())
    }
}
