//! Activation: tells systemd of the new files, and restarts only what they change.

mod jobs;
mod links;

use anyhow::Result;

pub use self::jobs::JobReport;
use super::Pass;

/// How an activation went. What failed stays owed.
#[derive(Debug, Default)]
pub struct Activation {
    /// Why the agent has to restart before anything else is done, if it has to.
    pub own_restart: Option<String>,
    /// The jobs that came to an end.
    pub jobs: Vec<JobReport>,
    /// What failed, one line each.
    pub failures: Vec<String>,
}

impl Pass<'_> {
    /// Does the units' part of what is owed. A unit that fails holds up no other.
    ///
    /// If the agent has to restart, this returns before any other unit is restarted. Call it again afterwards.
    pub async fn activate(&mut self) -> Result<Activation> {
        let before = self.ledger.owed.clone();
        let mut activation = Activation::default();
        self.retire_units(&mut activation).await?;
        self.link_units(&mut activation).await?;
        match &self.machine.systemd {
            Some(systemd) => {
                if self.ledger.owed.reload {
                    systemd.reload().await?;
                    self.ledger.owed.reload = false;
                }
                activation.own_restart = self.ledger.owed.own_restart.take();
                if activation.own_restart.is_some() {
                    self.write_go_plan(systemd).await?;
                } else {
                    self.follow_slow_jobs(systemd, &mut activation).await;
                    self.run_commands(systemd, &mut activation).await;
                }
            }
            None => {
                let owed = &mut self.ledger.owed;
                (owed.reload, owed.own_restart) = (false, None);
                owed.commands.clear();
                owed.slow.clear();
            }
        }
        if self.ledger.owed != before {
            self.save()?;
        }
        Ok(activation)
    }
}
