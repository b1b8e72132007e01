//! The loop that changes the machine. Each pass works from the latest state, and is safe to repeat.

use std::time::Duration;

use anyhow::Result;
use host::{Root, retry::Retry};
use systemd::UnitName;
use tokio::{
    sync::watch::{Receiver, Sender},
    time::{Instant, sleep, sleep_until},
};

use super::{
    Standing, TOPIC, Trouble,
    in_place::{self, Handshake, Stand},
    intake::Intake,
    observer::Narrator,
    source::Source,
};
use crate::{
    apply::{
        Machine, Memory, Pass, go_agent,
        ledger::Ledger,
        plan::Repairs,
        store::{Stamp, Store},
    },
    cluster::names::label,
    context::Context,
    controllers::restart::restart_self,
};

const API_SERVER_MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
/// How soon we notice an `apply --live`, also one that was killed half way.
const LEDGER_CHECK: Duration = Duration::from_secs(3);

/// What follows a pass.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    /// Nothing, until an input changes.
    #[default]
    Rest,
    /// Another attempt, after a growing delay.
    Retry,
    /// Another look soon, as something outside us is under way.
    Poll,
    /// Our own restart, for this reason.
    Restart(String),
}

struct Worker {
    context: Context,
    standing: Sender<Standing>,
    intake: Intake,
    repairs: Receiver<Repairs>,
    /// The ledger as our last pass left it.
    stamp: Option<Stamp>,
    /// The handshake of an in-place update, as last seen.
    handshake: Handshake,
}

pub async fn run(context: Context, standing: Sender<Standing>, turn: Receiver<Option<String>>) -> Result<()> {
    let systemd = Some(context.systemd.clone());
    let machine = Machine { root: context.root.clone(), config_dir: context.config_dir.clone(), systemd };
    let mut memory = Memory::default();
    let (intake, repairs) = (Intake::new(context.clone(), turn), context.engine.repairs.subscribe());
    let mut worker = Worker { context, standing, intake, repairs, stamp: None, handshake: Handshake::default() };
    let mut retry = Retry::new(Duration::from_millis(500), Duration::from_secs(120));
    let mut poll = Retry::new(Duration::from_millis(250), Duration::from_secs(5));
    loop {
        let source = Source::current(&worker.context);
        worker.handshake = Handshake::current(&worker.context);
        worker.context.engine.busy.send_replace(true);
        let begun = Pass::begin(&machine, &mut memory).await;
        let has_begun = begun.is_ok();
        let next = match begun {
            Ok(mut pass) => {
                let next = worker.pass(&machine, &mut pass, source.as_ref()).await;
                worker.stamp = stamp(&machine.root);
                next
            }
            Err(error) => {
                worker.stamp = stamp(&machine.root);
                let checksum = source.as_ref().map_or("", |source| &source.checksum);
                worker.publish(None, Some(Trouble::new("ApplyFailed", checksum, error)));
                Next::Retry
            }
        };
        host::startup::release_memory();
        let again = match next {
            Next::Restart(cause) => {
                restart_self(&worker.context.systemd, &cause).await;
                return Ok(());
            }
            Next::Retry => Some(Instant::now() + retry.delay()),
            Next::Poll => Some(Instant::now() + poll.delay()),
            Next::Rest => None,
        };
        worker.context.engine.busy.send_replace(false);
        let wake = again.into_iter().chain(worker.intake.wake().filter(|_| has_begun)).min();
        if worker.sleep(source.as_ref(), wake).await? || next == Next::Rest {
            retry.reset();
            poll.reset();
        }
    }
}

impl Worker {
    /// A config that cannot be taken up does not hold back what an earlier one still owes.
    async fn pass(&mut self, machine: &Machine, pass: &mut Pass<'_>, source: Option<&Source>) -> Next {
        let (intake_next, intake_trouble) = self.intake.consider(machine, pass, source).await;
        if go_agent::has_been_here(&machine.root) {
            self.publish(None, intake_trouble);
            self.claim(pass.ledger(), source);
            return intake_next;
        }
        self.repair(pass).await;
        self.claim(pass.ledger(), source);
        let advanced = self.advance(pass, source).await;
        // The result of an in-place update has to be on the Node before the checksum is.
        let is_reportable = advanced.is_ok() || pass.ledger().state.in_place.is_none();
        let (next, trouble) = advanced.unwrap_or_else(|error| {
            (Next::Retry, Some(Trouble::new("ApplyFailed", &pass.ledger().state.checksum, error)))
        });
        let rolled_back = self.intake.note_rollback(pass.ledger(), source, trouble.as_ref());
        let overridden = self.intake.overridden(pass.ledger(), source);
        self.publish(
            Some(pass.ledger()).filter(|_| is_reportable),
            intake_trouble.or(rolled_back).or(trouble).or(overridden),
        );
        self.claim(pass.ledger(), source);
        next.max(intake_next)
    }

    fn claim(&self, ledger: &Ledger, source: Option<&Source>) {
        let claim = self.intake.claim(ledger, source);
        self.standing.send_if_modified(|standing| standing.set_claim(claim));
    }

    /// A repair that fails is not repeated from here: the drift is still there, and is found again.
    async fn repair(&mut self, pass: &mut Pass<'_>) {
        let mut repairs = Repairs::default();
        self.repairs.borrow_and_update();
        self.context.engine.repairs.send_if_modified(|asked| {
            std::mem::swap(asked, &mut repairs);
            false
        });
        if repairs == Repairs::default() || pass.ledger().trial.is_some() || pass.ledger().state.document.is_none() {
            return;
        }
        let host_name = self.context.host_name.borrow().clone();
        if let Err(error) = pass.repair(&repairs, &host_name).await {
            tracing::warn!("Cannot repair the drift: {error:#}");
        }
    }

    /// Does all that the ledger owes.
    async fn advance(&mut self, pass: &mut Pass<'_>, source: Option<&Source>) -> Result<(Next, Option<Trouble>)> {
        let left = pass.carry_out(&Narrator(&self.context)).await?;
        if let Some(cause) = left.own_restart {
            return Ok((Next::Restart(cause), None));
        }
        let is_complete =
            left.failures.is_empty() && left.waits.is_empty() && self.intake.is_settled(pass.ledger(), source);
        let update = in_place::advance(&self.context, pass, is_complete).await?;
        let ledger = pass.ledger();
        let trouble = |reason, lines: Vec<String>| Some(Trouble::new(reason, &ledger.state.checksum, lines.join("; ")));
        Ok(if !left.failures.is_empty() {
            (Next::Retry, trouble("UnitFailed", left.failures))
        } else if !left.waits.is_empty() {
            (Next::Poll, trouble("Waiting", left.waits))
        } else if let Stand::Waiting(reason) = update {
            (Next::Rest, trouble("Waiting", vec![reason]))
        } else if let Stand::Failed(reason) = update {
            (Next::Rest, trouble("UpdateFailed", vec![reason]))
        } else if !ledger.owed.slow.is_empty() {
            (Next::Poll, None)
        } else {
            (Next::Rest, None)
        })
    }

    fn publish(&self, ledger: Option<&Ledger>, trouble: Option<Trouble>) {
        let progress = &self.context.progress;
        match &trouble {
            Some(trouble) => progress.waiting(TOPIC, &trouble.message),
            None => progress.settled(TOPIC),
        }
        let mut standing = Standing { trouble, ..self.standing.borrow().clone() };
        if let Some(ledger) = ledger.filter(|ledger| ledger.state.document.is_some() && !ledger.offline) {
            standing.applied = ledger.applied.as_ref().map(|applied| applied.checksum.clone());
            standing.pending = ledger.owed.slow.keys().map(UnitName::to_string).collect();
            standing.static_pods.clone_from(&ledger.state.static_pods);
            let runs_api_server = ledger.state.files.contains_key(API_SERVER_MANIFEST);
            standing.role = Some(if runs_api_server { label::ROLE_CONTROL_PLANE } else { label::ROLE_WORKER });
        }
        if standing.applied.is_some() {
            progress.reached("units started");
        }
        let state = standing.trouble.as_ref().map(|trouble| trouble.reason);
        crate::metrics::config_state(state.or(standing.applied.as_ref().map(|_| "Applied")));
        self.standing.send_if_modified(|old| std::mem::replace(old, standing.clone()) != standing);
    }

    /// Sleeps until `wake`, or until there is work. Tells whether that is another config than `seen`.
    async fn sleep(&mut self, seen: Option<&Source>, wake: Option<Instant>) -> Result<bool> {
        let mut node = self.context.node.clone();
        node.mark_changed();
        while Source::current(&self.context).is_none_or(|current| Some(&current) == seen) {
            tokio::select! {
                changed = self.context.secret.changed() => changed?,
                changed = self.context.host_name.changed() => changed?,
                changed = node.changed() => {
                    changed?;
                    let earlier = std::mem::replace(&mut self.handshake, Handshake::current(&self.context));
                    if self.handshake.calls_after(&earlier) {
                        return Ok(false);
                    }
                }
                changed = self.repairs.changed() => return Ok(changed.map(|()| false)?),
                opened = self.intake.gate_opens() => return opened.map(|()| false),
                () = ledger_changes(&self.context.root, self.stamp) => {
                    // The other process may have brought new settings or a new CA bundle.
                    if let Err(error) = self.context.reload().await {
                        tracing::warn!("Going on with the config and the credentials as they were: {error:#}");
                    }
                    return Ok(false);
                }
                () = sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => return Ok(false),
            }
        }
        Ok(true)
    }
}

fn stamp(root: &Root) -> Option<Stamp> {
    Store::of(root).ok()?.stamp()
}

/// Returns once another process has written the ledger and let go of the lock.
async fn ledger_changes(root: &Root, known: Option<Stamp>) {
    while stamp(root) == known || Store::of(root).is_ok_and(|store| store.is_locked()) {
        sleep(LEDGER_CHECK).await;
    }
}
