//! The loop that changes the machine. Each pass works from the latest state, and is safe to repeat.

use std::time::Duration;

use anyhow::Result;
use host::retry::Retry;
use systemd::UnitName;
use tokio::{
    sync::watch::Sender,
    time::{Instant, sleep_until},
};

use super::{
    CONTROLLER, Standing, Trouble,
    source::{self, Source},
};
use crate::{
    apply::{
        JobReport, Machine, Memory, Pass,
        ledger::{Ledger, Verb},
        plan::{self, Repairs},
        resolve::Request,
    },
    cluster::names::label,
    context::Context,
};

/// The topic of what we wait for, in the progress report.
const TOPIC: &str = "config";
const API_SERVER_MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
/// If systemd has not stopped us by then, we exit, and it starts us again.
const RESTART_DEADLINE: Duration = Duration::from_secs(10);

/// What follows a pass.
enum Next {
    /// Nothing, until an input changes.
    Rest,
    /// Another look soon, as something outside us is under way.
    Poll,
    /// Another attempt, after a growing delay.
    Retry,
    /// Our own restart, for this reason.
    Restart(String),
}

struct Worker {
    context: Context,
    standing: Sender<Standing>,
    /// The last config that was committed, or refused for good.
    settled: Option<Source>,
    /// Why it was refused.
    refusal: Option<Trouble>,
    /// When the Secrets that it points at are read again.
    resync: Option<Instant>,
}

pub async fn run(context: Context, standing: Sender<Standing>) -> Result<()> {
    let systemd = Some(context.systemd.clone());
    let machine = Machine { root: context.root.clone(), config_dir: context.config_dir.clone(), systemd };
    let mut memory = Memory::default();
    let mut worker = Worker { context, standing, settled: None, refusal: None, resync: None };
    let mut retry = Retry::new(Duration::from_millis(500), Duration::from_secs(120));
    let mut poll = Retry::new(Duration::from_millis(250), Duration::from_secs(5));
    loop {
        let source = Source::current(&worker.context);
        let next = match Pass::begin(&machine, &mut memory).await {
            Ok(mut pass) => worker.pass(&machine, &mut pass, source.as_ref()).await,
            Err(error) => {
                let checksum = source.as_ref().map_or("", |source| &source.checksum);
                worker.publish(None, Some(Trouble::new("ApplyFailed", checksum, error)));
                Next::Retry
            }
        };
        host::startup::release_memory();
        let wake = match next {
            Next::Restart(cause) => return worker.restart(&cause).await,
            Next::Retry => Some(Instant::now() + retry.delay()),
            Next::Poll => Some(Instant::now() + poll.delay()),
            Next::Rest => worker.resync,
        };
        if worker.sleep(source.as_ref(), wake).await? || matches!(next, Next::Rest) {
            retry.reset();
            poll.reset();
        }
    }
}

impl Worker {
    /// A config that cannot be taken up does not hold back what an earlier one still owes.
    async fn pass(&mut self, machine: &Machine, pass: &mut Pass<'_>, source: Option<&Source>) -> Next {
        let mut failure = None;
        if self.resync.take_if(|at| *at <= Instant::now()).is_some() {
            self.settled = None;
        }
        if let Some(source) = source.filter(|source| self.settled.as_ref() != Some(source)) {
            (self.settled, self.refusal) = (Some(source.clone()), None);
            match source.decode(&self.context) {
                Err(error) => self.refusal = Some(Trouble::new("InvalidConfig", &source.checksum, error)),
                Ok(request) => {
                    if let Err(error) = self.take_up(machine, pass, request).await {
                        self.settled = None;
                        failure = Some(Trouble::new("ApplyFailed", &source.checksum, error));
                    }
                }
            }
        }
        let (next, trouble) = self.advance(pass).await.unwrap_or_else(|error| {
            (Next::Retry, Some(Trouble::new("ApplyFailed", &pass.ledger().state.checksum, error)))
        });
        let next = if failure.is_some() && matches!(next, Next::Rest) { Next::Retry } else { next };
        self.publish(Some(pass.ledger()), failure.or_else(|| self.refusal.clone()).or(trouble));
        next
    }

    /// Resolves, plans and commits a config.
    async fn take_up(&mut self, machine: &Machine, pass: &mut Pass<'_>, mut request: Request) -> Result<()> {
        self.context.progress.reached("config received");
        source::fetch_secrets(&self.context, &mut request).await?;
        let resolved = pass.resolve(&request).await?;
        let owed = plan::make(machine, &resolved.desired, pass.ledger(), &Repairs::default())?;
        if pass.is_news(&resolved, &owed) {
            pass.commit(&resolved, owed)?;
        }
        let has_secrets = !request.secrets.is_empty();
        self.resync = has_secrets.then(|| Instant::now() + self.context.config.borrow().sync_period);
        Ok(())
    }

    /// Does all that the ledger owes.
    async fn advance(&mut self, pass: &mut Pass<'_>) -> Result<(Next, Option<Trouble>)> {
        if !pass.ledger().unfinished && pass.ledger().owed.is_empty() {
            return Ok((Next::Rest, None));
        }
        pass.place()?;
        self.context.progress.reached("files written");
        self.context.reload().await?;
        let activation = pass.activate().await?;
        activation.jobs.iter().for_each(|job| self.record(job));
        if let Some(cause) = activation.own_restart {
            return Ok((Next::Restart(cause), None));
        }
        let waits = pass.finish().await?;
        let ledger = pass.ledger();
        let trouble = |reason, lines: Vec<String>| Some(Trouble::new(reason, &ledger.state.checksum, lines.join("; ")));
        Ok(if !activation.failures.is_empty() {
            (Next::Retry, trouble("UnitFailed", activation.failures))
        } else if !waits.is_empty() {
            (Next::Poll, trouble("Waiting", waits))
        } else if !ledger.owed.slow.is_empty() {
            (Next::Poll, None)
        } else {
            (Next::Rest, None)
        })
    }

    fn record(&self, job: &JobReport) {
        let (reason, action) = match job.verb {
            Verb::Stop => ("SystemDUnitStop", "stop"),
            Verb::Restart | Verb::TryRestart => ("SystemDUnitRestart", "restart"),
        };
        let (events, unit) = (&self.context.events, &job.unit);
        match &job.failure {
            None => events.normal(CONTROLLER, reason, action, &format!("The {action} of {unit} succeeded")),
            Some(result) => {
                events.warning(CONTROLLER, reason, action, &format!("The {action} of {unit} failed: {result}"))
            }
        }
    }

    fn publish(&self, ledger: Option<&Ledger>, trouble: Option<Trouble>) {
        let progress = &self.context.progress;
        match &trouble {
            Some(trouble) => progress.waiting(TOPIC, &trouble.message),
            None => progress.settled(TOPIC),
        }
        let mut standing = Standing { trouble, ..self.standing.borrow().clone() };
        if let Some(ledger) = ledger.filter(|ledger| ledger.generation > 0 && !ledger.offline) {
            standing.applied = ledger.applied.as_ref().map(|applied| applied.checksum.clone());
            let runs_api_server = ledger.state.files.contains_key(API_SERVER_MANIFEST);
            standing.role = Some(if runs_api_server { label::ROLE_CONTROL_PLANE } else { label::ROLE_WORKER });
        }
        if standing.applied.is_some() {
            progress.reached("units started");
        }
        self.standing.send_if_modified(|old| std::mem::replace(old, standing.clone()) != standing);
    }

    /// Sleeps until `wake`, or until there is another config than `seen`. Tells whether there is.
    async fn sleep(&mut self, seen: Option<&Source>, wake: Option<Instant>) -> Result<bool> {
        while Source::current(&self.context).is_none_or(|current| Some(&current) == seen) {
            tokio::select! {
                changed = self.context.secret.changed() => changed?,
                changed = self.context.host_name.changed() => changed?,
                () = sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Through systemd, as a plain exit would cost the unit's `RestartSec`.
    async fn restart(&self, cause: &str) -> Result<()> {
        tracing::info!(cause, "Restarting");
        let (systemd, agent) = (&self.context.systemd, UnitName::agent());
        match async { systemd.reset_failed(&agent).await.and(systemd.restart(&agent).await) }.await {
            Ok(_) => tokio::time::sleep(RESTART_DEADLINE).await,
            Err(error) => tracing::warn!("Exiting instead: {error:#}"),
        }
        Ok(())
    }
}
