//! Passes the steps of an apply on to the rest of the daemon, the Node's Events and `status`.

use systemd::UnitName;

use super::{CONTROLLER, TOPIC};
use crate::{
    apply::{JobReport, Observer, ledger::Verb},
    context::Context,
    controllers::token,
};

pub struct Narrator<'a>(pub &'a Context);

impl Observer for Narrator<'_> {
    async fn placed(&self) {
        self.0.progress.reached("files written");
        let earlier = self.0.config.borrow().clone();
        if let Err(error) = self.0.reload().await {
            tracing::warn!("Going on with the config and the credentials as they were: {error:#}");
        }
        token::provide(self.0, &earlier.tokens).await;
    }

    fn ran(&self, job: &JobReport) {
        let (reason, action) = match job.verb {
            Verb::Stop => ("SystemDUnitStop", "stop"),
            Verb::Restart | Verb::TryRestart => ("SystemDUnitRestart", "restart"),
        };
        let (events, unit) = (&self.0.events, &job.unit);
        match &job.failure {
            None => events.normal(CONTROLLER, reason, action, &format!("The {action} of {unit} succeeded")),
            Some(result) => {
                events.warning(CONTROLLER, reason, action, &format!("The {action} of {unit} failed: {result}"))
            }
        }
    }

    fn judging(&self, units: &[&UnitName]) {
        let names: Vec<_> = units.iter().map(|unit| unit.as_str()).collect();
        self.0.progress.waiting(TOPIC, format_args!("the new config is on trial: watching {}", names.join(", ")));
    }
}
