//! Keeps the node as its OperatingSystemConfig says.
//!
//! Inputs: the Secret, the Secrets that it points at, the ledger, the disk. Outputs: files and units; the Node's labels,
//! checksum annotation and `OperatingSystemConfigApplied` condition; Events.
//!
//! The worker changes the machine, on a thread of its own so that a slow disk never delays the heartbeat. The reporter
//! tells the Node. They share only a [`Standing`], so trouble with the API server never makes an apply run again.

mod reporter;
mod source;
mod worker;

use anyhow::Result;
use tokio::{runtime::Handle, sync::watch};

use crate::context::Context;

/// The name under which Events are reported.
const CONTROLLER: &str = "operatingsystemconfig";

/// Where the machine stands, as the Node is to show it.
#[derive(Clone, Debug, Default, PartialEq)]
struct Standing {
    /// The checksum of the config that is applied in full.
    applied: Option<String>,
    /// The Node's role label.
    role: Option<&'static str>,
    /// Why the newest config is not applied, or a unit of it has failed since.
    trouble: Option<Trouble>,
}

#[derive(Clone, Debug, PartialEq)]
struct Trouble {
    /// The condition's reason.
    reason: &'static str,
    message: String,
}

impl Trouble {
    fn new(reason: &'static str, checksum: &str, what: impl std::fmt::Display) -> Self {
        Self { reason, message: host::logging::one_line(&format!("config {checksum}: {what:#}")) }
    }
}

/// Runs until the agent has to restart.
pub async fn run(context: Context) -> Result<()> {
    let (sender, standing) = watch::channel(Standing::default());
    let (runtime, for_worker) = (Handle::current(), context.clone());
    let worker = tokio::task::spawn_blocking(move || runtime.block_on(worker::run(for_worker, sender)));
    tokio::select! {
        biased;
        outcome = worker => outcome?,
        outcome = reporter::run(context, standing) => outcome,
    }
}
