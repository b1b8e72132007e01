//! Restarts and stops: all at once, each followed to its result.

use std::{collections::BTreeMap, mem, time::Duration};

use anyhow::Result;
use futures_util::future::join_all;
use systemd::{Job, JobOutcome, Systemd, UnitName};

use super::Activation;
use crate::apply::{
    Pass,
    ledger::{Command, Verb},
};

/// After this the apply goes on, as Gardener expects, and the job is followed from later passes.
const JOB_WAIT: Duration = Duration::from_secs(10);
const CPU_MANAGER_STATE: &str = "/var/lib/kubelet/cpu_manager_state";
const GLANCE: Duration = Duration::from_millis(50);

type Commands = BTreeMap<UnitName, Command>;

/// A job that came to an end.
#[derive(Debug)]
pub struct JobReport {
    /// Its unit.
    pub unit: UnitName,
    /// What it was to do.
    pub verb: Verb,
    /// systemd's word for the failure, if it failed.
    pub failure: Option<String>,
}

impl Activation {
    fn record(&mut self, unit: &UnitName, command: &Command, failure: Option<String>) {
        let verb = command.verb.as_str();
        match &failure {
            Some(result) => self.failures.push(format!("cannot {verb} {unit} ({result}): see journalctl -u {unit}")),
            None => tracing::info!(%unit, verb, cause = command.cause, "Ran a job"),
        }
        self.jobs.push(JobReport { unit: unit.clone(), verb: command.verb, failure });
    }
}

impl Pass<'_> {
    pub(super) async fn run_commands(&mut self, systemd: &Systemd, activation: &mut Activation) {
        let commands = self.ledger.owed.commands.clone();
        // The kubelet refuses to start on the state of another policy.
        if self.ledger.owed.in_place.kubelet.cpu_manager_policy
            && commands.contains_key(&UnitName::kubelet())
            && let Err(error) = self.root().remove(CPU_MANAGER_STATE)
        {
            activation.failures.push(format!("{error:#}"));
        }
        // A job that has only just failed gets its pause before the next try.
        let just_failed =
            |name: &UnitName| activation.jobs.iter().any(|job| job.unit == *name && job.failure.is_some());
        let (resting, due): (Commands, Commands) = commands.into_iter().partition(|(name, _)| just_failed(name));
        self.ledger.owed.commands = self.run_jobs(systemd, due, activation).await;
        self.ledger.owed.commands.extend(resting);
    }

    /// Runs the commands, and returns those that failed.
    pub(super) async fn run_jobs(
        &mut self,
        systemd: &Systemd,
        commands: Commands,
        activation: &mut Activation,
    ) -> Commands {
        let results = join_all(commands.iter().map(|(name, command)| run_job(systemd, name, command.verb))).await;
        let mut failed = Commands::new();
        for ((name, command), result) in commands.into_iter().zip(results) {
            match result {
                Ok(None) => {}
                Ok(Some((_, JobOutcome::Done))) => activation.record(&name, &command, None),
                Ok(Some((job, JobOutcome::Running))) => {
                    tracing::info!(unit = %name, "Going on while a job is still running");
                    self.memory.slow_jobs.insert(name.clone(), job);
                    self.ledger.owed.slow.insert(name, command);
                }
                Ok(Some((_, JobOutcome::Failed(result)))) => {
                    activation.record(&name, &command, Some(result));
                    failed.insert(name, command);
                }
                Err(error) => {
                    activation.failures.push(format!("{error:#}"));
                    failed.insert(name, command);
                }
            }
        }
        failed
    }

    /// Looks after the jobs that earlier passes left running. One that has failed is owed again.
    pub(super) async fn follow_slow_jobs(&mut self, systemd: &Systemd, activation: &mut Activation) {
        let mut handles = mem::take(&mut self.memory.slow_jobs);
        for (name, command) in mem::take(&mut self.ledger.owed.slow) {
            let mut handle = handles.remove(&name);
            let outcome = match &mut handle {
                Some(job) => job.wait(GLANCE).await,
                None => outcome_by_state(systemd, &name).await,
            };
            match outcome {
                JobOutcome::Done => activation.record(&name, &command, None),
                JobOutcome::Failed(result) => {
                    activation.record(&name, &command, Some(result));
                    self.ledger.owed.commands.insert(name, command);
                }
                JobOutcome::Running => {
                    self.memory.slow_jobs.extend(handle.map(|job| (name.clone(), job)));
                    self.ledger.owed.slow.insert(name, command);
                }
            }
        }
    }
}

async fn run_job(systemd: &Systemd, unit: &UnitName, verb: Verb) -> Result<Option<(Job, JobOutcome)>> {
    let mut job = match verb {
        Verb::Stop => systemd.stop(unit).await?,
        Verb::TryRestart if !matches!(systemd.state(unit).await?.active_state.as_str(), "active" | "activating") => {
            return Ok(None);
        }
        Verb::Restart | Verb::TryRestart => systemd.restart_afresh(unit).await?,
    };
    let outcome = job.wait(JOB_WAIT).await;
    Ok(Some((job, outcome)))
}

/// For a job that an earlier process of ours has queued.
async fn outcome_by_state(systemd: &Systemd, unit: &UnitName) -> JobOutcome {
    match systemd.state(unit).await {
        Ok(state) if state.has_job => JobOutcome::Running,
        Ok(state) if state.active_state == "failed" => JobOutcome::Failed(state.result),
        Ok(_) => JobOutcome::Done,
        Err(_) => JobOutcome::Running,
    }
}
