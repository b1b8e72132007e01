//! `apply --live`: what follows the commit on a running machine, which we may share with the daemon.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use host::duration;
use systemd::{JobOutcome, Systemd, UnitName};
use tokio::time::{Instant, sleep};

use super::output::{note, short};
use crate::apply::{JobReport, Machine, Memory, Observer, Pass, ledger::Ledger, store::Store};

const PERIOD: Duration = Duration::from_millis(500);
/// For jobs and mirrors, and for the agent's verdict on top of the trial's own deadline.
const PATIENCE: Duration = Duration::from_secs(120);

struct Narrator;

impl Observer for Narrator {
    fn ran(&self, job: &JobReport) {
        note(format_args!("{} {}: {}", job.verb.as_str(), job.unit, job.failure.as_deref().unwrap_or("done")));
    }

    fn judging(&self, units: &[&UnitName]) {
        let names: Vec<_> = units.iter().map(|unit| unit.as_str()).collect();
        note(format_args!("on trial: watching {}", names.join(", ")));
    }
}

/// Carries out the config that `pass` has committed. Success means that it is applied in full.
pub async fn see_through(machine: &Machine, systemd: &Systemd, mut pass: Pass<'_>) -> Result<()> {
    let checksum = pass.ledger().state.checksum.clone();
    if advance(systemd, &mut pass).await? == Left::OwnRestart {
        // Queued under the lock, so that the old agent does not take up the rest.
        let agent = UnitName::agent();
        let mut job = systemd.restart_afresh(&agent).await?;
        drop(pass);
        let started = job.wait(PATIENCE).await;
        verdict(&await_trial(machine).await?, &checksum)?;
        ensure!(started == JobOutcome::Done, "cannot restart {agent}: see journalctl -u {agent}");
        note("warning: the agent has restarted, so it applies its Secret again as soon as it can read it");

        let mut memory = Memory::default();
        let pass = Pass::begin(machine, &mut memory).await?;
        verdict(pass.ledger(), &checksum)?;
        return Box::pin(see_through(machine, systemd, pass)).await;
    }
    verdict(pass.ledger(), &checksum)
}

#[derive(PartialEq)]
enum Left {
    Nothing,
    OwnRestart,
}

/// Goes on until nothing is owed, or a running agent has to restart first.
async fn advance(systemd: &Systemd, pass: &mut Pass<'_>) -> Result<Left> {
    let checksum = pass.ledger().state.checksum.clone();
    let (mut told, mut deadline) = (String::new(), None);
    loop {
        let left = pass.carry_out(&Narrator).await?;
        if let Some(cause) = left.own_restart {
            let agent = UnitName::agent();
            // An agent on trial ran a moment ago, and its guard expects it back.
            if is_agent_on_trial(pass.ledger()) || systemd.state(&agent).await?.active_state == "active" {
                note(format_args!("restart {agent}: {cause}"));
                return Ok(Left::OwnRestart);
            }
            note(format_args!("{agent} is not running, and is not started"));
            continue;
        }
        verdict(pass.ledger(), &checksum)?;
        ensure!(left.failures.is_empty(), "{}", left.failures.join("; "));
        let jobs =
            pass.ledger().owed.slow.iter().map(|(unit, job)| format!("the {} of {unit} goes on", job.verb.as_str()));
        let waits = left.waits.into_iter().chain(jobs).collect::<Vec<_>>().join("; ");
        if waits.is_empty() {
            return Ok(Left::Nothing);
        }
        let is_in_time = Instant::now() < *deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
        ensure!(is_in_time, "not finished after {}: {waits}; the agent carries on", duration::format(PATIENCE));
        if waits != told {
            note(format_args!("waiting: {waits}"));
            told = waits;
        }
        sleep(PERIOD).await;
    }
}

/// The new agent and its guard judge a self-update between them. Taking the lock would get in their way.
async fn await_trial(machine: &Machine) -> Result<Ledger> {
    let (store, started) = (Store::of(&machine.root)?, Instant::now());
    loop {
        let ledger = store.ledger()?.context("the new agent has replaced the ledger: see its journal")?;
        let Some(trial) = ledger.trial.as_ref().filter(|_| is_agent_on_trial(&ledger)) else { return Ok(ledger) };
        ensure!(
            started.elapsed() < trial.terms.deadline + PATIENCE,
            "the new agent is still on trial: follow it with `gardener-node-agent status`"
        );
        sleep(PERIOD).await;
    }
}

fn is_agent_on_trial(ledger: &Ledger) -> bool {
    ledger.trial.as_ref().is_some_and(|trial| trial.watched.contains_key(&UnitName::agent()))
}

/// Fails unless the machine still aims at the config with this checksum.
fn verdict(ledger: &Ledger, checksum: &str) -> Result<()> {
    match &ledger.rejected {
        _ if ledger.state.checksum == checksum => Ok(()),
        Some(rejected) if rejected.checksum == checksum => bail!("the config was rolled back, as {}", rejected.reason),
        _ => bail!(
            "the agent had to restart, and has gone back to its Secret's config {}: change the Secret, or stop the \
             agent first",
            short(&ledger.state.checksum)
        ),
    }
}
