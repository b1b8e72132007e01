//! All that follows a commit, in order.

use anyhow::Result;
use systemd::UnitName;

use super::{JobReport, Pass};

/// Whoever wants to hear of the steps as they happen.
pub trait Observer {
    /// The files are in place, and no unit knows yet.
    fn placed(&self) -> impl Future<Output = ()> {
        async {}
    }

    /// A job has come to its end.
    fn ran(&self, _job: &JobReport) {}

    /// These units are being watched, before the apply may stand.
    fn judging(&self, _units: &[&UnitName]) {}
}

/// Nobody.
impl Observer for () {}

/// What is left after a pass.
#[derive(Debug, Default)]
pub struct Remainder {
    /// Why the agent has to restart before the rest is done, if it has to.
    pub own_restart: Option<String>,
    /// What failed and is owed again, one line each.
    pub failures: Vec<String>,
    /// What is waited for, one line each.
    pub waits: Vec<String>,
}

impl Pass<'_> {
    /// Does all that the ledger owes. If a trial fails, that includes the rollback: see [`Ledger::rejected`].
    ///
    /// [`Ledger::rejected`]: super::ledger::Ledger::rejected
    pub async fn carry_out(&mut self, observer: &impl Observer) -> Result<Remainder> {
        // A rebuilt ledger is only the ground for a plan.
        if self.imported_document.is_some() {
            return Ok(Remainder::default());
        }
        let mut failures = Vec::new();
        while self.ledger.unfinished || !self.ledger.owed.is_empty() {
            self.place()?;
            observer.placed().await;
            let activation = self.activate().await?;
            activation.jobs.iter().for_each(|job| observer.ran(job));
            if activation.own_restart.is_some() {
                return Ok(Remainder { own_restart: activation.own_restart, ..Remainder::default() });
            }
            failures = activation.failures;
            if self.trial_holds(observer).await? {
                break;
            }
        }
        self.dismiss_guard().await?;
        Ok(Remainder { own_restart: None, failures, waits: self.finish().await? })
    }

    async fn trial_holds(&mut self, observer: &impl Observer) -> Result<bool> {
        let Some(trial) = &self.ledger.trial else { return Ok(true) };
        observer.judging(&trial.watched.keys().collect::<Vec<_>>());
        if let Some(reason) = self.judge_trial().await? {
            self.roll_back(&reason).await?;
            return Ok(false);
        }
        (self.ledger.trial, self.ledger.rejected) = (None, None);
        self.save().map(|()| true)
    }
}
