//! From a decoded document to [`Desired`]: fetches what the document only points at.

mod containerd;
mod document;
mod images;
mod own_files;
mod signers;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use host::{Digest, NodePath, Root, layout};

pub use self::{
    containerd::path_for_containerd,
    images::Pulled,
    own_files::{decode_for_the_agent, problems_for_the_agent},
};
use super::{
    Machine, Pass,
    desired::{Desired, FileSpec, Origin},
    ledger::Ledger,
    plan::Repairs,
};
use crate::{config::Config, osc::Osc, policy::Policy, yaml::Problems};

/// The data of the Secrets that a config points at, by name and key.
pub type Secrets = BTreeMap<(String, String), Arc<[u8]>>;

/// A config as it arrives.
pub struct Request {
    /// The document, with containerd's drop-in injected.
    pub osc: Osc,
    /// Its id.
    pub checksum: String,
    /// The machine's lower-cased host name.
    pub host_name: String,
    /// The Secrets that could be read.
    pub secrets: Secrets,
}

/// A desired state with the bytes that it takes. Those of image files are in the store.
#[derive(Default)]
pub struct Resolved {
    /// The state.
    pub desired: Desired,
    /// The bytes, by digest.
    pub contents: BTreeMap<Digest, Arc<[u8]>>,
    /// Paths that become symbolic links again, in a rollback.
    pub links: BTreeMap<NodePath, PathBuf>,
    /// What could not be resolved and is left as it is, one line each.
    pub unresolved: Vec<String>,
}

impl Resolved {
    /// Resolves a config for a plan alone: nothing is pulled or written, and a new image file counts as changed.
    pub async fn preview(request: &Request, machine: &Machine, ledger: &Ledger) -> Result<Self> {
        let problems = problems_for_the_agent(&request.osc, &request.secrets, &machine.config_dir);
        ensure!(problems.is_empty(), Problems(problems));
        let mut resolved = Self::from_document(request, &ledger.state)?;
        resolved.add_containerd_config(machine, &ledger.state).await?;
        resolved.guess_image_files(&ledger.state);
        Ok(resolved)
    }

    fn add(&mut self, path: NodePath, bytes: Arc<[u8]>, mode: u32, origin: Origin) {
        let digest = self.keep(bytes);
        self.desired.files.insert(path, FileSpec { digest, mode, origin });
    }

    fn keep(&mut self, bytes: Arc<[u8]>) -> Digest {
        let digest = Digest::of(&bytes);
        self.contents.insert(digest, bytes);
        digest
    }

    /// The agent's own configuration, if the config delivers one.
    pub fn agent_config(&self, config_dir: &Path) -> Option<Config> {
        Config::decode(self.bytes_of(self.desired.agent_config(config_dir)?.as_str())?).ok()
    }

    /// The policy under which the config is applied: the one that it delivers, else the machine's.
    pub fn policy(&self, root: &Root) -> Policy {
        let delivered = self.bytes_of(layout::POLICY).and_then(|bytes| Policy::decode(bytes).ok());
        delivered.unwrap_or_else(|| Policy::load_or_default(root))
    }

    /// The bytes that a path is to have, unless they come from an image.
    pub fn bytes_of(&self, path: &str) -> Option<&Arc<[u8]>> {
        self.contents.get(&self.desired.files.get(path)?.digest)
    }
}

impl Pass<'_> {
    /// Resolves a config, pulling those of its image files that are new, changed or to be repaired.
    pub async fn resolve(&mut self, request: &Request, repairs: &Repairs) -> Result<Resolved> {
        let mut resolved = Resolved::preview(request, self.machine, &self.ledger).await?;
        self.pull_image_files(&mut resolved, repairs).await?;
        Ok(resolved)
    }
}
