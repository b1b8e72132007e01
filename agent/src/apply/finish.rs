//! Finishing: probed mirrors, deletions, and the record that the config is applied.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use host::{NodePath, Root, durable, fail_point, layout, root::if_present};
use jiff::Timestamp;

use super::{
    Pass, disk,
    history::Outcome,
    in_place::KubeletChanges,
    ledger::{Applied, Owed},
    plan, stage,
};
use crate::{containerd, osc::Registry};

impl Pass<'_> {
    /// Does what is owed after the units have started. Returns why it has to be called again, one line per mirror.
    pub async fn finish(&mut self) -> Result<Vec<String>> {
        let awaits_kubelet = self.ledger.owed.in_place.kubelet != KubeletChanges::default();
        if awaits_kubelet || (!self.ledger.unfinished && self.ledger.owed.is_empty()) {
            return Ok(Vec::new());
        }
        let before = self.ledger.owed.clone();
        let waits = self.probe_mirrors().await?;
        if waits.is_empty() {
            self.drop_registries()?;
        }
        self.remove_files(&before.removals)?;
        if let Some(systemd) = self.machine.systemd.as_ref().filter(|_| before.removals.iter().any(plan::systemd_reads))
        {
            systemd.reload().await?;
        }
        self.ledger.owed.removals.clear();
        if self.ledger.unfinished && waits.is_empty() && self.only_slow_work_is_left() {
            self.conclude()?;
        } else if self.ledger.owed != before {
            self.save()?;
        }
        self.sweep_staging()?;
        Ok(waits)
    }

    fn only_slow_work_is_left(&self) -> bool {
        Owed { slow: BTreeMap::new(), probes: BTreeMap::new(), ..self.ledger.owed.clone() }.is_empty()
    }

    fn conclude(&mut self) -> Result<()> {
        let state = &self.ledger.state;
        if let Some(document) = state.document.and_then(|digest| self.store.read(digest))
            && self.root().read(layout::LAST_APPLIED)?.as_ref() != Some(&document)
        {
            self.root().write(layout::LAST_APPLIED, document, 0o600)?;
        }
        self.root().remove(layout::GO_PLAN)?;
        let mut used: BTreeSet<&str> = state.files.keys().flat_map(NodePath::parents).collect();
        used.extend(state.containerd.iter().flat_map(|_| containerd::DIRECTORIES));
        stage::remove_if_empty(
            self.root(),
            self.ledger.fresh_directories.iter().filter(|dir| !used.contains(dir.as_str())),
        )?;
        self.store.prune(&self.ledger.stored_digests())?;

        let root = self.root();
        self.ledger.directories.retain(|dir| root.entry(dir).is_ok_and(|real| real.is_dir()));
        self.ledger.fresh_directories.clear();
        self.ledger.unfinished = false;
        self.ledger.close_generation(Outcome::Applied);
        let checksum = self.ledger.state.checksum.clone();
        if self.ledger.applied.as_ref().is_none_or(|applied| applied.checksum != checksum) {
            self.ledger.applied = Some(Applied { checksum: checksum.clone(), since: Timestamp::now() });
        }
        self.save()?;
        tracing::info!(checksum, "Applied");
        Ok(())
    }

    /// Writes the `hosts.toml` of each registry whose mirrors all answer. In a directory they stay owed.
    async fn probe_mirrors(&mut self) -> Result<Vec<String>> {
        if self.machine.systemd.is_none() {
            return Ok(Vec::new());
        }
        let (root, state) = (self.root(), &self.ledger.state);
        let owed = self.ledger.owed.probes.iter();
        let due: Vec<_> = owed.filter_map(|(upstream, path)| Some((state.registry(upstream)?, path))).collect();
        let answers = join_all(due.iter().map(|(registry, path)| probe(root, registry, path))).await;
        let (mut waits, mut silent) = (Vec::new(), BTreeMap::new());
        for ((registry, path), answer) in due.into_iter().zip(answers) {
            match answer {
                Ok(()) => root.write(path, containerd::hosts_toml(registry), 0o644)?,
                Err(error) => {
                    waits.push(format!("a mirror of {} is not ready: {error:#}", registry.upstream));
                    silent.insert(registry.upstream.clone(), path.clone());
                }
            }
        }
        self.ledger.owed.probes = silent;
        Ok(waits)
    }

    /// A registry's directory goes whole, as under the Go agent, but for files that the config still delivers.
    fn drop_registries(&mut self) -> Result<()> {
        for upstream in &self.ledger.owed.dropped_registries {
            let dir = format!("{}/{upstream}", layout::REGISTRY_HOSTS_DIR);
            let real = self.root().entry(&dir)?;
            if self.ledger.state.files.keys().any(|path| path.is_beneath(&dir)) {
                let hosts_toml: NodePath = format!("{dir}/hosts.toml").parse()?;
                if !self.ledger.state.files.contains_key(&hosts_toml) {
                    self.remove_files(&BTreeSet::from([hosts_toml]))?;
                }
            } else if if_present(fs::remove_dir_all(&real)).with_context(|| format!("cannot remove {dir}"))?.is_some() {
                fail_point::hit("removed", &dir);
                durable::sync_path(durable::parent(&real))?;
            }
        }
        self.ledger.owed.dropped_registries.clear();
        Ok(())
    }

    /// Removes files that were ours, unless the config still has them under another name.
    pub(super) fn remove_files(&self, paths: &BTreeSet<NodePath>) -> Result<()> {
        let mut by_name: BTreeMap<&str, Vec<&NodePath>> = paths.iter().map(|it| (it.file_name(), Vec::new())).collect();
        for wanted in self.ledger.state.files.keys() {
            by_name.get_mut(wanted.file_name()).into_iter().for_each(|namesakes| namesakes.push(wanted));
        }
        let mut changed = BTreeSet::new();
        for path in paths {
            let real = self.root().entry(path)?;
            let mut namesakes = by_name.get(path.file_name()).into_iter().flatten();
            let is_file = fs::symlink_metadata(&real).is_ok_and(|metadata| !metadata.is_dir());
            if is_file && !namesakes.any(|wanted| *wanted != path && disk::same_entry(self.root(), path, wanted)) {
                fs::remove_file(&real).with_context(|| format!("cannot remove {path}"))?;
                fail_point::hit("removed", path);
                tracing::debug!(%path, "Removed a file");
            }
            changed.insert(durable::parent(&real).to_owned());
        }
        durable::sync_all(&changed)
    }
}

async fn probe(root: &Root, registry: &Registry, hosts_toml: &NodePath) -> Result<()> {
    let dir: &Path = durable::parent(hosts_toml.as_ref());
    for host in &registry.hosts {
        let ca_files: Vec<PathBuf> = host.ca_certs.iter().map(|file| dir.join(file)).collect();
        image::probe(root, &host.url, &ca_files).await?;
    }
    Ok(())
}
