//! What the guard's own process does.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use host::{Root, retry::Retry};
use systemd::{Systemd, UnitName};
use tokio::time::{Instant, sleep};

use super::{DEADLINE, NOTE, Note};
use crate::{
    apply::{
        Machine, Memory, Pass, go_agent, stage,
        store::Store,
        trial::{Probation, Verdict, health},
    },
    cluster::{Api, ApiError, credentials},
    config::Config,
};

const PERIOD: Duration = Duration::from_millis(500);
const API_DEADLINE: Duration = Duration::from_secs(5);

/// Watches the new agent, brings the old one back if need be, and removes the guard. systemd repeats it after an error.
pub async fn run(root: Root, config_dir: PathBuf) -> Result<()> {
    host::logging::configure(host::logging::Level::Info, host::logging::Format::Json);
    let systemd = Systemd::system();
    let machine = Machine { root: root.clone(), config_dir, systemd: Some(systemd.clone()) };
    if let Some(mut note) = root.read(NOTE)?.and_then(|bytes| serde_json::from_slice::<Note>(&bytes).ok()) {
        if note.failure.is_none() {
            note.failure = judge(&machine, &systemd, &note).await?;
        }
        match &note.failure {
            Some(reason) => {
                note.save(&root)?;
                // Between attempts, an agent that half works gets the time to take a correction.
                let mut retry = Retry::new(Duration::from_secs(2), Duration::from_mins(10));
                while let Err(error) = restore(&machine, &systemd, &note, reason).await {
                    tracing::warn!("Cannot bring the old agent back: {error:#}");
                    retry.wait().await;
                }
            }
            None => go_agent::give_back_space(&root)?,
        }
    }
    super::remove(&root, &systemd).await
}

/// Gives the reason if the new agent has failed.
async fn judge(machine: &Machine, systemd: &Systemd, note: &Note) -> Result<Option<String>> {
    let (agent, store) = (UnitName::agent(), Store::of(&machine.root)?);
    let trial = note.ledger.trial.as_ref().context("the guard's note has no trial")?;
    let probe = trial.watched.get(&agent).copied().flatten();
    let mut record = Probation::new(trial.terms);
    let mut outage = Retry::new(PERIOD, Duration::from_secs(15));
    loop {
        let started = Instant::now();
        sleep(PERIOD).await;
        // Asked before the ledger is read: a commit that is under way holds the lock.
        let is_idle = !store.is_locked();
        match store.ledger()? {
            Some(ledger) if ledger.generation < note.ledger.generation && is_idle => return Ok(None),
            Some(ledger) if ledger.generation < note.ledger.generation => continue,
            // After a rollback by the new agent, the old binary needs no guard.
            Some(ledger) if ledger.trial.is_none() && !ledger.owed.writes.contains_key(host::layout::AGENT_BINARY) => {
                return Ok(None);
            }
            _ => {}
        }
        let health = health(systemd, &agent, probe).await?;
        match &health {
            Ok(run) if *run == note.old_invocation || is_still_staged(machine, note) => continue,
            // The Go agent exits when the API server is away, which is no fault of its own.
            Err(_) if !api_server_answers(machine).await => {
                record = Probation::new(trial.terms);
                outage.wait().await;
                continue;
            }
            _ => outage.reset(),
        }
        match record.observe(health, started.elapsed()) {
            Verdict::Open => {}
            Verdict::Passed => return Ok(None),
            Verdict::Failed(why) => return Ok(Some(format!("{agent} {why}: see journalctl -u {agent}"))),
        }
    }
}

fn is_still_staged(machine: &Machine, note: &Note) -> bool {
    let mut paths = note.ledger.owed.writes.keys();
    paths.any(|path| stage::find_staged(&machine.root, path, note.ledger.generation).is_ok_and(|it| it.is_some()))
}

/// What goes wrong on this machine, such as a config that does not load, is no excuse.
pub(in crate::apply) async fn api_server_answers(machine: &Machine) -> bool {
    let config = Config::load(&machine.root, &machine.config_dir, None).ok();
    let access = config.and_then(|(_, config)| credentials::load(&machine.root, &config).ok().flatten());
    let Some(api) = access.and_then(|access| Api::new(access).ok()) else { return true };
    !matches!(
        api.within(API_DEADLINE).version().await,
        Err(ApiError::Unreachable { .. }
            | ApiError::TimedOut { .. }
            | ApiError::Throttled { .. }
            | ApiError::Failed { .. })
    )
}

/// Puts the old files back and starts the old agent, which does the rest. Every step can be repeated.
async fn restore(machine: &Machine, systemd: &Systemd, note: &Note, reason: &str) -> Result<()> {
    let agent = UnitName::agent();
    // A hung agent would keep the lock.
    systemd.stop(&agent).await?.wait(DEADLINE).await;
    let restored = async {
        let mut memory = Memory::default();
        let mut pass = Pass::begin(machine, &mut memory).await?;
        if pass.ledger.generation < note.ledger.generation {
            pass.ledger = note.ledger.clone();
        }
        pass.roll_back(reason).await?;
        pass.place()?;
        pass.activate().await.map(drop)
    };
    // Even a bad agent is better started than left stopped.
    let restored = restored.await;
    systemd.restart_afresh(&agent).await?.wait(DEADLINE).await;
    restored
}
