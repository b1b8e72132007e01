//! Judges whether the watched units have come up and stay up.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use host::duration;
use systemd::{Systemd, UnitName};
use tokio::time::{Instant, sleep};

use crate::{apply::Pass, policy::Terms, probe::Probe};

const PERIOD: Duration = Duration::from_millis(500);
/// How long systemd may be out of reach before the pass gives up, to be tried again.
const BLIND_DEADLINE: Duration = Duration::from_secs(60);
/// The same for the guard, which waits while the API server is away.
const GUARD_PATIENCE: Duration = Duration::from_mins(10);

/// The id of a healthy unit's run, or what is wrong with the unit.
pub type Health = Result<String, String>;

/// One unit's record.
pub struct Probation {
    terms: Terms,
    spent: Duration,
    /// The healthy run that is under way, and how much time was spent when it began.
    run: Option<(String, Duration)>,
    fault: String,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Open,
    Passed,
    Failed(String),
}

impl Probation {
    pub fn new(terms: Terms) -> Self {
        Self { terms, spent: Duration::ZERO, run: None, fault: "it keeps restarting".into() }
    }

    /// Takes one look into account, which comes `elapsed` after the last. It fails as soon as it can no longer pass.
    pub fn observe(&mut self, health: Health, elapsed: Duration) -> Verdict {
        self.spent += elapsed;
        match health {
            Ok(id) if self.run.as_ref().is_some_and(|(running, _)| *running == id) => {}
            Ok(id) => self.run = Some((id, self.spent)),
            Err(fault) => (self.run, self.fault) = (None, fault),
        }
        let Terms { deadline, healthy_for } = self.terms;
        let passes_at = self.run.as_ref().map_or(self.spent, |(_, since)| *since) + healthy_for;
        if passes_at > deadline {
            let (healthy_for, deadline) = (duration::format(healthy_for), duration::format(deadline));
            Verdict::Failed(format!("did not run healthy for {healthy_for} within {deadline} ({})", self.fault))
        } else if passes_at <= self.spent {
            Verdict::Passed
        } else {
            Verdict::Open
        }
    }
}

/// Looks once. An error means that systemd cannot be asked, which is not the unit's fault.
pub async fn health(systemd: &Systemd, unit: &UnitName, probe: Option<Probe>) -> Result<Health> {
    let state = systemd.state(unit).await?;
    if !matches!(state.active_state.as_str(), "active" | "reloading") {
        let (active, sub, result, status) = (state.active_state, state.sub_state, state.result, state.exit_status);
        return Ok(Err(format!("it is {active}/{sub}, with result {result} and exit status {status}")));
    }
    Ok(match probe {
        Some(probe) => probe.ask().await.map(|()| state.invocation_id).map_err(|error| format!("{error:#}")),
        None => Ok(state.invocation_id),
    })
}

impl Pass<'_> {
    /// Waits for the verdict on the open trial, and gives the reason if it has failed.
    pub(in crate::apply) async fn judge_trial(&self) -> Result<Option<String>> {
        let (Some(trial), Some(systemd)) = (&self.ledger.trial, &self.machine.systemd) else { return Ok(None) };
        // The agent is no judge of itself, and only the guard can tell its faults from the API server's.
        let others = || trial.watched.iter().filter(|(unit, _)| **unit != UnitName::agent());
        let mut records: Vec<_> = others().map(|(unit, _)| (unit, Probation::new(trial.terms))).collect();
        let started = Instant::now();
        let (mut last_look, mut last_sight) = (Instant::now(), Instant::now());
        loop {
            let looks = join_all(others().map(|(unit, probe)| health(systemd, unit, *probe))).await;
            let elapsed = std::mem::replace(&mut last_look, Instant::now()).elapsed();
            match looks.into_iter().collect::<Result<Vec<_>>>() {
                Err(error) => ensure!(last_sight.elapsed() < BLIND_DEADLINE, error),
                Ok(looks) => {
                    last_sight = last_look;
                    let (mut passed, mut faults) = (true, Vec::new());
                    for ((unit, record), health) in records.iter_mut().zip(looks) {
                        // systemd refuses to restart a unit whose new text it cannot load, and the old process runs on.
                        let before = trial.units.get(*unit).and_then(|before| before.invocation.as_ref());
                        let health = health.and_then(|run| match before == Some(&run) {
                            true => Err("systemd has not restarted it".to_owned()),
                            false => Ok(run),
                        });
                        match record.observe(health, elapsed) {
                            Verdict::Passed => {}
                            Verdict::Open => passed = false,
                            Verdict::Failed(why) => faults.push(format!("{unit} {why}: see journalctl -u {unit}")),
                        }
                    }
                    if !faults.is_empty() || (passed && !self.is_guarded().await) {
                        return Ok((!faults.is_empty()).then(|| faults.join("; ")));
                    }
                }
            }
            ensure!(
                started.elapsed() < trial.terms.deadline + GUARD_PATIENCE,
                "the guard has not judged the new agent yet"
            );
            sleep(PERIOD).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter for each second: the run that is healthy then, or `-`.
    fn verdict(seconds: &str) -> (usize, bool) {
        let mut record =
            Probation::new(Terms { deadline: Duration::from_secs(8), healthy_for: Duration::from_secs(3) });
        let verdicts = seconds.chars().map(|run| {
            record.observe(if run == '-' { Err("down".into()) } else { Ok(run.into()) }, Duration::from_secs(1))
        });
        let (second, verdict) = (1..).zip(verdicts).find(|(_, verdict)| *verdict != Verdict::Open).unwrap();
        (second, verdict == Verdict::Passed)
    }

    #[test]
    fn only_one_unbroken_run_within_the_deadline_passes() {
        assert_eq!(verdict("aaaaaaaaa"), (4, true));
        assert_eq!(verdict("-a-abbbbb"), (8, true));
        assert_eq!(verdict("-----aaaa"), (6, false));
        assert_eq!(verdict("aaabbbccc"), (7, false));
    }
}
