//! The part of the plan that enables, restarts and stops units.

use std::collections::BTreeMap;

use host::{NodePath, layout};
use systemd::UnitName;

use super::{Inputs, files::Writes};
use crate::{
    apply::{
        desired::{Origin, UnitSpec},
        ledger::{Command, Link, Owed, Verb},
    },
    config,
};

impl Inputs<'_> {
    pub(super) fn plan_units(&self, writes: &Writes<'_>, owed: &mut Owed) {
        let edited = self.edited_units(writes, owed);
        let earlier = &self.ledger.owed;
        for (name, spec) in &self.desired.units {
            let known = self.ledger.state.units.get(name);
            let text_changed = edited.get(name).or_else(|| edited.get(&name.template()?));
            let cause = match known {
                None => Some("it is new".to_owned()),
                Some(_) if self.is_first_start() => Some("it has not been started yet".to_owned()),
                Some(known) => {
                    text_changed.map(|path| format!("{path} changed")).or_else(|| cause(known, spec, writes))
                }
            };
            if cause.is_some() || earlier.links.contains_key(name) || self.repairs.links.contains(name) {
                owed.links.extend(self.link(name, spec).map(|link| (name.clone(), link)));
            }
            let cause = cause.or_else(|| earlier.commands.get(name).map(|command| command.cause.clone()));
            if let Some(cause) = cause.filter(|_| *name != UnitName::agent() && !name.is_template()) {
                let verb = if spec.stop || !spec.enable { Verb::Stop } else { Verb::Restart };
                owed.commands.insert(name.clone(), Command { verb, cause });
            }
        }
        self.plan_departures(&edited, owed);
        if let Some(cause) = self.containerd_cause(writes) {
            owed.commands.entry(UnitName::containerd()).or_insert(Command { verb: Verb::Restart, cause });
        }
        if self.live && (self.ledger.generation == 0 || self.ledger.offline) {
            // Any file may be one that it imports, and Gardener's configs count on this restart.
            let cause = "this is the first apply".to_owned();
            owed.commands.entry(UnitName::containerd()).or_insert(Command { verb: Verb::TryRestart, cause });
        }
        owed.own_restart = self.own_restart_cause(writes, owed).or_else(|| earlier.own_restart.clone());
        owed.slow = earlier.slow.clone();
        owed.slow.retain(|name, _| self.desired.units.contains_key(name) && !owed.commands.contains_key(name));
        owed.reload = earlier.reload
            || !edited.is_empty()
            || !owed.retired.is_empty()
            || owed.links.keys().any(|name| self.changes_links(name))
            || writes.new_bytes.iter().any(|path| systemd_reads(path));
    }

    fn is_first_start(&self) -> bool {
        self.live && self.ledger.offline
    }

    /// Each unit whose text or drop-ins change, with one such path.
    fn edited_units<'p>(&'p self, writes: &Writes<'p>, owed: &Owed) -> BTreeMap<&'p UnitName, &'p NodePath> {
        let written = writes.changed.iter().filter_map(|path| Some((self.desired.files.get(*path)?.unit()?, *path)));
        let removed = self.ledger.state.files.iter().filter(|(path, _)| owed.unit_removals.contains(*path));
        removed.filter_map(|(path, spec)| Some((spec.unit()?, path))).chain(written).collect()
    }

    fn link(&self, name: &UnitName, spec: &UnitSpec) -> Option<Link> {
        let install_changed = self.ledger.state.units.get(name).is_some_and(|known| known.install != spec.install);
        let earlier = &self.ledger.owed;
        let stale = install_changed
            || earlier.retired.contains(name)
            || matches!(earlier.links.get(name), Some(Link::Reenable | Link::Disable));
        match spec.enable {
            // Even a moment without its link could leave the node without an agent after a power cut.
            _ if *name == UnitName::agent() => Some(Link::Enable),
            _ if name.is_template() => None,
            true if stale => Some(Link::Reenable),
            true => Some(Link::Enable),
            false => Some(Link::Disable),
        }
    }

    fn changes_links(&self, name: &UnitName) -> bool {
        let enable = |units: &BTreeMap<UnitName, UnitSpec>| units.get(name).map(|unit| unit.enable);
        enable(&self.ledger.state.units) != enable(&self.desired.units) || self.repairs.links.contains(name)
    }

    /// A unit that we brought is retired. One of the OS goes on running, but without our drop-ins.
    fn plan_departures(&self, edited: &BTreeMap<&UnitName, &NodePath>, owed: &mut Owed) {
        let (state, earlier) = (&self.ledger.state, &self.ledger.owed);
        let has_left = |name: &&UnitName| {
            !self.desired.units.contains_key(*name) && **name != UnitName::agent() && !name.is_template()
        };
        owed.retired.extend(earlier.retired.iter().filter(has_left).cloned());
        // A rollback gives units that are not ours their enablement back.
        let restored = earlier.links.iter().filter(|(name, _)| has_left(name) && !state.units.contains_key(*name));
        owed.links.extend(restored.map(|(name, link)| (name.clone(), *link)));
        for name in state.units.keys().chain(earlier.commands.keys()).filter(has_left) {
            let command = match (edited.get(name), earlier.commands.get(name)) {
                _ if state.has_text_of(name) => {
                    owed.retired.insert(name.clone());
                    continue;
                }
                (_, Some(command)) if command.verb == Verb::Stop => command.clone(),
                (_, Some(command)) => Command { verb: Verb::TryRestart, cause: command.cause.clone() },
                (Some(path), None) => Command { verb: Verb::TryRestart, cause: format!("{path} is removed") },
                (None, None) => continue,
            };
            owed.commands.insert(name.clone(), command);
        }
    }

    /// containerd reads `hosts.toml` at each pull, so a registry is no cause.
    fn containerd_cause(&self, writes: &Writes<'_>) -> Option<String> {
        let wanted = self.desired.containerd.as_ref()?;
        let same_settings = self.ledger.state.containerd.as_ref().is_some_and(|known| {
            (&known.sandbox_image, known.systemd_cgroup, &known.plugins)
                == (&wanted.sandbox_image, wanted.systemd_cgroup, &wanted.plugins)
        });
        let is_config = |path: &&NodePath| path.as_str() == layout::CONTAINERD_CONFIG;
        if !same_settings {
            Some("its settings changed".to_owned())
        } else {
            writes.changed.iter().any(is_config).then(|| format!("{} changed", layout::CONTAINERD_CONFIG))
        }
    }

    /// The agent reloads its config and CA bundle in place, and what is on disk already is what it runs from.
    fn own_restart_cause(&self, writes: &Writes<'_>, owed: &Owed) -> Option<String> {
        let agent = UnitName::agent();
        let listed = |path: &NodePath| self.desired.units.get(&agent).is_some_and(|it| it.file_paths.contains(path));
        let reloaded =
            |path: &NodePath| path.as_str() == layout::CLUSTER_CA || config::is_config_file(path, self.config_dir);
        let written = writes.new_bytes.iter().copied().find(|path| {
            path.as_str() == layout::AGENT_BINARY
                || self.desired.files.get(*path).is_some_and(|spec| spec.unit() == Some(&agent))
                || (listed(path) && !reloaded(path))
        });
        let removed = owed.unit_removals.iter().find(|path| {
            self.ledger.state.files.get(*path).is_some_and(|spec| spec.origin == Origin::DropIn(agent.clone()))
        });
        written.or(removed).map(|path| format!("{path} changed"))
    }
}

fn cause(known: &UnitSpec, wanted: &UnitSpec, writes: &Writes<'_>) -> Option<String> {
    if let Some(path) = wanted.file_paths.iter().find(|path| writes.changed.contains(path)) {
        Some(format!("{path} changed"))
    } else if (known.enable, known.stop) != (wanted.enable, wanted.stop) {
        Some("its enable or command changed".to_owned())
    } else {
        (known.file_paths != wanted.file_paths).then(|| "its filePaths changed".to_owned())
    }
}

/// Whether a reload makes a difference for a file that the config delivers as a plain file.
pub(in crate::apply) fn systemd_reads(path: &NodePath) -> bool {
    path.as_str().contains("/systemd/system") || ["/etc/fstab", "/etc/crypttab"].contains(&path.as_str())
}
