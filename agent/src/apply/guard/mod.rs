//! The guard of a self-update: the previous binary in a unit of its own, which brings the old agent back if the new
//! one does not come up.
//!
//! It is armed before the commit, so at no moment could a new binary start unguarded. It survives a reboot and removes
//! itself.

mod watch;

use std::{
    fs::{self, File},
    io,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use host::{Root, durable, layout, process};
use serde::{Deserialize, Serialize};
use systemd::{JobOutcome, Systemd, UnitName, units};

pub(super) use self::watch::api_server_answers;
pub use self::watch::run;
use super::{Pass, ledger::Ledger, stage};

/// Beside the agent, where programs are sure to run.
const PREVIOUS_BINARY: &str = "/opt/bin/.gardener-node-agent.previous";
const NOTE: &str = "/var/lib/gardener-node-agent/state/guard.json";
const ENVIRONMENT: &str = "/var/lib/gardener-node-agent/state/guard.env";
const UNIT_FILE: &str = "/etc/systemd/system/gardener-node-agent-guard.service";
const UNIT_LINK: &str = "/etc/systemd/system/multi-user.target.wants/gardener-node-agent-guard.service";
pub(crate) const PARTS: [&str; 5] = [NOTE, UNIT_LINK, UNIT_FILE, ENVIRONMENT, PREVIOUS_BINARY];
/// What the guard needs of our environment to reach the API server.
const PASSED_ON: [&str; 7] =
    ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "NO_PROXY", "no_proxy", "KUBECONFIG"];
const NOTE_VERSION: u32 = 1;
const DEADLINE: Duration = Duration::from_secs(30);

/// What the guard is told.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Note {
    version: u32,
    /// The old agent's run, whose health proves nothing.
    old_invocation: String,
    /// A copy, as a newer agent may rewrite the ledger in a format that the guard cannot read.
    ledger: Ledger,
    /// The guard's verdict, once the new agent has failed.
    failure: Option<String>,
}

impl Note {
    fn save(&self, root: &Root) -> Result<()> {
        root.write(NOTE, serde_json::to_vec(self)?, 0o600)
    }
}

impl Pass<'_> {
    /// Runs the staged agent once. This catches a binary for another machine before anything has changed.
    pub(super) async fn try_new_binary(&self, next: &Ledger) -> Result<()> {
        let staged = stage::find_staged(self.root(), &layout::AGENT_BINARY.parse()?, next.generation)?;
        let Some(staged) = staged.filter(|_| self.machine.systemd.is_some()) else { return Ok(()) };
        let tried = process::run(process::Command::new(staged).arg("--version"), DEADLINE).await;
        tried.map(drop).context("the new agent does not run, so nothing was changed: check the agent's image")
    }

    /// Starts the guard, if `next` restarts an agent that is on trial.
    pub(super) async fn arm_guard(&self, next: &Ledger) -> Result<()> {
        let (root, agent) = (self.root(), UnitName::agent());
        let is_due =
            next.owed.own_restart.is_some() && next.trial.as_ref().is_some_and(|it| it.watched.contains_key(&agent));
        let Some(systemd) = self.machine.systemd.as_ref().filter(|_| is_due) else { return Ok(()) };
        // While a trial is open we may be the very binary that is in doubt.
        if self.ledger.trial.is_none() || !root.exists(PREVIOUS_BINARY) {
            keep_own_binary(&root.entry(PREVIOUS_BINARY)?)
                .with_context(|| format!("cannot write {PREVIOUS_BINARY}"))?;
        }
        let old_invocation = systemd.state(&agent).await?.invocation_id;
        Note { version: NOTE_VERSION, old_invocation, ledger: next.clone(), failure: None }.save(root)?;
        root.write(ENVIRONMENT, environment(), 0o600)?;
        let config_dir = format!("--config-dir={}", self.machine.config_dir.display());
        root.write(UNIT_FILE, units::guard(&[PREVIOUS_BINARY, "guard", &config_dir]), 0o644)?;
        let guard = UnitName::guard();
        systemd.enable(std::slice::from_ref(&guard)).await?;
        durable::sync_path(durable::parent(&root.entry(UNIT_LINK)?))?;
        systemd.reload().await?;
        let started = systemd.restart(&guard).await?.wait(DEADLINE).await;
        ensure!(
            started == JobOutcome::Done,
            "cannot start {guard}, so the agent stays as it is: see journalctl -u {guard}"
        );
        Ok(())
    }

    /// Whether a guard is at work, and has yet to give its verdict.
    pub(super) async fn is_guarded(&self) -> bool {
        let Some(systemd) = self.machine.systemd.as_ref().filter(|_| self.root().exists(NOTE)) else { return false };
        let state = systemd.state(&UnitName::guard()).await;
        !state.is_ok_and(|state| matches!(state.active_state.as_str(), "inactive" | "failed") && !state.has_job)
    }

    /// Stops and removes a guard that has nothing left to watch.
    pub(super) async fn dismiss_guard(&self) -> Result<()> {
        let is_there =
            PARTS.iter().any(|part| self.root().entry(part).is_ok_and(|real| real.symlink_metadata().is_ok()));
        let Some(systemd) = self.machine.systemd.as_ref().filter(|_| is_there && self.ledger.trial.is_none()) else {
            return Ok(());
        };
        systemd.stop(&UnitName::guard()).await?.wait(DEADLINE).await;
        remove(self.root(), systemd).await
    }
}

/// The note goes first: a guard that finds none only finishes this.
async fn remove(root: &Root, systemd: &Systemd) -> Result<()> {
    [NOTE, UNIT_LINK, UNIT_FILE].iter().try_for_each(|part| root.remove(part).map(drop))?;
    // Until it has read this, systemd may start the guard again, and would try for ever without its program.
    systemd.reload().await?;
    [ENVIRONMENT, PREVIOUS_BINARY].iter().try_for_each(|part| root.remove(part).map(drop))
}

fn keep_own_binary(copy: &Path) -> Result<()> {
    durable::remove(copy)?;
    if std::env::current_exe().and_then(|own| fs::hard_link(own, copy)).is_ok() {
        return durable::sync_path(durable::parent(copy));
    }
    durable::write_with(copy, 0o755, |file| io::copy(&mut File::open("/proc/self/exe")?, file).map(drop))
}

/// In a file that only root reads, as a proxy's address may hold a password.
fn environment() -> String {
    let set = PASSED_ON.iter().filter_map(|name| Some((name, std::env::var(name).ok()?)));
    set.map(|(name, value)| systemd::text::environment_file_line(name, &value)).collect()
}
