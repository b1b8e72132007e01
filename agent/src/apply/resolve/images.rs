//! Image files: pulled in parallel into the store, and only when their entry or their bytes are new to us.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use host::{Digest, NodePath, Root};
use image::{Puller, Settings, Wanted};

use super::Resolved;
use crate::apply::{
    Pass,
    desired::{Desired, FileSpec, ImageFile, Origin},
    disk::{self, Found},
    plan::Repairs,
    store::Store,
};

const PARALLEL_PULLS: usize = 3;

/// What was pulled for a config that is not committed yet, so that its retries pull nothing twice.
pub type Pulled = BTreeMap<ImageFile, Digest>;

impl ImageFile {
    /// Stands for the content until it is pulled. It matches no real file.
    pub fn unknown_digest(&self) -> Digest {
        Digest::of(format!("not pulled: {} {}", self.image, self.path))
    }
}

impl Resolved {
    /// An entry that has not changed has the content that it had.
    pub(super) fn guess_image_files(&mut self, known: &Desired) {
        for (path, spec) in self.desired.files.iter_mut().filter(|(_, spec)| matches!(spec.origin, Origin::Image(_))) {
            if let Some(known) = known.files.get(path).filter(|known| known.origin == spec.origin) {
                spec.digest = known.digest;
            }
        }
    }

    /// The config's own mirrors, CA files and logins count already, or a node behind a mirror could never start.
    fn pull_settings(&self, root: &Root, known: &Desired) -> Settings {
        let mut settings = Settings { logins: self.policy(root).login_files, ..Settings::default() };
        for (path, _) in known.files.iter().filter(|(path, _)| !self.desired.files.contains_key(*path)) {
            settings.overlay.insert(path.clone(), None);
        }
        for (path, spec) in &self.desired.files {
            let probed =
                matches!(&spec.origin, Origin::Registry(it) if self.desired.registry(it).is_some_and(|it| it.probe));
            if let Some(bytes) = self.contents.get(&spec.digest).filter(|_| !probed) {
                settings.overlay.insert(path.clone(), Some(bytes.clone()));
            }
        }
        settings
    }
}

impl Pass<'_> {
    pub(super) async fn pull_image_files(&mut self, resolved: &mut Resolved, repairs: &Repairs) -> Result<()> {
        let is_settled = |path: &NodePath, spec: &FileSpec| {
            self.ledger.state.files.get(path) == Some(spec)
                && !self.ledger.owed.writes.contains_key(path)
                && (!repairs.files.contains(path) || self.is_on_disk(path, spec))
        };
        let files = resolved.desired.files.iter();
        let needed = files.filter(|(path, spec)| !is_settled(path, spec)).map(|(path, _)| path.clone()).collect();
        self.pull_missing(resolved, &needed).await
    }

    fn is_on_disk(&self, path: &NodePath, spec: &FileSpec) -> bool {
        disk::look(self.root(), path)
            .is_ok_and(|found| found == Found::File { digest: Some(spec.digest), mode: spec.mode })
    }

    /// Sees to it that the store holds those of `needed` that come from images.
    pub(in crate::apply) async fn pull_missing(
        &mut self,
        resolved: &mut Resolved,
        needed: &BTreeSet<NodePath>,
    ) -> Result<()> {
        let mut missing = BTreeMap::new();
        for (path, spec) in resolved.desired.files.iter().filter(|(path, _)| needed.contains(*path)) {
            if let Origin::Image(source) = &spec.origin
                && !self.store.holds(spec.digest)
            {
                missing.insert(path.clone(), source.clone());
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        let mut settings = resolved.pull_settings(self.root(), &self.ledger.state);
        for image in missing.values().map(|source| &source.image).collect::<BTreeSet<_>>() {
            settings.signers.extend(resolved.signers(self.root(), &self.ledger.state, image)?);
        }
        if self.memory.signers != settings.signers {
            (self.memory.pulled, self.memory.signers) = (Pulled::new(), settings.signers.clone());
        }
        let is_at_hand = |source: &ImageFile| self.memory.pulled.get(source).is_some_and(|it| self.store.holds(*it));
        let sources: BTreeSet<_> = missing.values().filter(|source| !is_at_hand(source)).collect();
        if !sources.is_empty() {
            self.pull(&Puller::new(self.root(), settings), sources).await?;
        }
        for (path, source) in &missing {
            if let Some((spec, digest)) = resolved.desired.files.get_mut(path).zip(self.memory.pulled.get(source)) {
                spec.digest = *digest;
            }
        }
        Ok(())
    }

    /// One failure does not cancel the other pulls: the next attempt finds their files in the store.
    async fn pull(&mut self, puller: &Puller, sources: BTreeSet<&ImageFile>) -> Result<()> {
        let mut by_image: BTreeMap<&str, Vec<Wanted>> = BTreeMap::new();
        for (index, source) in sources.into_iter().enumerate() {
            let wanted = Wanted { path_in_image: source.path.clone(), destination: self.store.incoming(index) };
            by_image.entry(&source.image).or_default().push(wanted);
        }
        let pulls = by_image.into_iter().map(|(image, wanted)| pull_image(puller, &self.store, image, wanted));
        let results: Vec<_> = stream::iter(pulls).buffer_unordered(PARALLEL_PULLS).collect().await;
        let mut outcome = Ok(());
        for result in results {
            outcome = outcome.and(result.map(|pulled| self.memory.pulled.extend(pulled)));
        }
        outcome
    }
}

async fn pull_image(puller: &Puller, store: &Store, image: &str, wanted: Vec<Wanted>) -> Result<Pulled> {
    tracing::info!(image, files = wanted.len(), "Pulling");
    let reference = image.parse().map_err(|error| anyhow::anyhow!("{image}: {error}"))?;
    let digests = crate::metrics::pull(puller.pull(&reference, &wanted)).await?;
    let mut pulled = Pulled::new();
    for (wanted, digest) in wanted.into_iter().zip(digests) {
        std::fs::rename(&wanted.destination, store.blob(digest)).context("cannot keep a pulled file")?;
        pulled.insert(ImageFile { image: image.to_owned(), path: wanted.path_in_image }, digest);
    }
    Ok(pulled)
}
