//! Keeps the node as its OperatingSystemConfig says.
//!
//! Inputs: the Secret, the Secrets that it points at, the ledger, the disk. Outputs: files and units; the Node's labels,
//! checksum annotation and `OperatingSystemConfigApplied` condition; Events; the serial Lease.
//!
//! The worker changes the machine, on a thread of its own so that a slow disk never delays the heartbeat. The reporter
//! tells the Node. They share only a [`Standing`], so trouble with the API server never makes an apply run again.

mod delay;
mod in_place;
mod intake;
mod observer;
mod pod_gate;
mod reporter;
mod serial;
mod source;
mod worker;

use anyhow::Result;
use tokio::{runtime::Handle, sync::watch};

use self::serial::Claim;
use crate::{apply::static_pods::StaticPods, context::Context};

/// The name under which Events are reported.
const CONTROLLER: &str = "operatingsystemconfig";
/// The topic of what we wait for, in the progress report.
const TOPIC: &str = "config";

/// Where the machine stands, as the Node is to show it.
#[derive(Clone, Debug, Default, PartialEq)]
struct Standing {
    /// The checksum of the config that is applied in full.
    applied: Option<String>,
    /// The Node's role label.
    role: Option<&'static str>,
    /// Why the newest config is not applied, or a unit of it has failed since.
    trouble: Option<Trouble>,
    /// The units whose jobs the apply has stopped waiting for.
    pending: Vec<String>,
    /// What has to run before the Node gets a new checksum.
    static_pods: StaticPods,
    /// Whether this node needs the serial Lease.
    claim: Claim,
}

impl Standing {
    /// Tells whether that is a change. `None` leaves the claim as it is.
    fn set_claim(&mut self, claim: Option<Claim>) -> bool {
        claim.is_some_and(|claim| std::mem::replace(&mut self.claim, claim) != self.claim)
    }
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
    let (turn_sender, turn) = watch::channel(None);
    let (runtime, for_worker) = (Handle::current(), context.clone());
    let worker = tokio::task::spawn_blocking(move || runtime.block_on(worker::run(for_worker, sender, turn)));
    tokio::select! {
        biased;
        outcome = worker => outcome?,
        outcome = reporter::run(context.clone(), standing.clone()) => outcome,
        outcome = serial::run(context, standing, turn_sender) => outcome,
    }
}
