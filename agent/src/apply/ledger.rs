//! The ledger: what we own on this machine, and the work that we still owe it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use host::{Digest, NodePath, Root};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use systemd::UnitName;

use super::{
    desired::Desired,
    go_agent,
    history::{Generation, Totals},
    in_place::Update,
    trial::{Rejected, Trial},
};
use crate::config::Config;

/// The version of the ledger's format. Fields may be added under the same version.
pub const FORMAT_VERSION: u32 = 1;

/// The ledger. It is replaced whole, once per phase.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ledger {
    /// See [`FORMAT_VERSION`].
    pub version: u32,
    /// Counts the commits.
    pub generation: u64,
    /// What the last commit asked for.
    pub state: Desired,
    /// What is still to be done to get there.
    pub owed: Owed,
    /// Whether the last commit is not yet applied in full.
    pub unfinished: bool,
    /// The last config that was applied in full.
    pub applied: Option<Applied>,
    /// Whether that happened in a directory, so that no unit has been started yet.
    pub offline: bool,
    /// The directories that we made. They stay when their files go.
    pub directories: BTreeSet<NodePath>,
    /// Those made since the last finished apply. They go if the config that finishes has no use for them.
    pub fresh_directories: BTreeSet<NodePath>,
    /// The way back, while the last commit may yet be taken back.
    pub trial: Option<Trial>,
    /// The config that was last rolled back, until another comes.
    pub rejected: Option<Rejected>,
    /// The last commits, oldest first.
    pub history: Vec<Generation>,
    /// What became of all commits, for the metrics.
    pub totals: Totals,
}

/// A config that was applied in full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    /// Its id.
    pub checksum: String,
    /// When.
    pub since: Timestamp,
}

/// Work, in the order in which it is done. Every item can be repeated without harm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owed {
    /// Our own files and directories that stand where a new file or its directory belongs.
    pub in_the_way: BTreeSet<NodePath>,
    /// Staged files that are to be renamed into place.
    pub writes: BTreeMap<NodePath, Write>,
    /// Units that left the config: disabled and stopped while their files are still there.
    pub retired: BTreeSet<UnitName>,
    /// Files that go before the reload: unit files, drop-ins, and all that a rollback removes.
    pub unit_removals: BTreeSet<NodePath>,
    /// Units to enable or disable.
    pub links: BTreeMap<UnitName, Link>,
    /// Whether systemd has to read its units again.
    pub reload: bool,
    /// Why the agent has to restart, if it has to.
    pub own_restart: Option<String>,
    /// Restarts and stops.
    pub commands: BTreeMap<UnitName, Command>,
    /// Commands whose jobs outlasted our wait. They hold nothing up, but are owed again if they fail.
    pub slow: BTreeMap<UnitName, Command>,
    /// The `hosts.toml` files, by upstream, that are written once their mirrors answer.
    pub probes: BTreeMap<String, NodePath>,
    /// Upstreams whose directories go.
    pub dropped_registries: BTreeSet<String>,
    /// Files that go once no running unit needs them.
    pub removals: BTreeSet<NodePath>,
    /// The steps that need a drained node and the cluster, which the daemon does last.
    pub in_place: Update,
}

/// What a write finds in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Write {
    /// Nothing.
    Create,
    /// A file of ours.
    Update,
    /// A file that was not ours until now.
    Replace,
}

/// A change to a unit's enablement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Link {
    /// Enable it.
    Enable,
    /// Drop the links of its earlier `[Install]` section, then enable it.
    Reenable,
    /// Disable it.
    Disable,
}

/// A job for a unit, with its reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    /// What to do.
    pub verb: Verb,
    /// Why.
    pub cause: String,
}

/// What a [`Command`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verb {
    /// Start the unit, after stopping it if it runs.
    Restart,
    /// Restart it only if it runs: it is no longer ours to start.
    TryRestart,
    /// Stop it.
    Stop,
}

impl Ledger {
    /// The agent's configuration and its file: the one that this state names, unless the Go agent has been here since.
    pub(crate) fn agent_config(&self, root: &Root, dir: &Path) -> anyhow::Result<(PathBuf, Config)> {
        Config::load(root, dir, self.state.agent_config(dir).filter(|_| !go_agent::has_been_here(root)))
    }

    /// The contents that the store has to keep.
    pub(super) fn stored_digests(&self) -> BTreeSet<Digest> {
        self.state.stored_digests().chain(self.trial.iter().flat_map(Trial::stored_digests)).collect()
    }
}

impl Verb {
    /// The word that `systemctl` has for it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Restart => "restart",
            Self::TryRestart => "try-restart",
            Self::Stop => "stop",
        }
    }
}

impl Owed {
    /// Whether nothing is owed.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
