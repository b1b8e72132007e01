//! Takes a config from the Secret through the gates to its commit.

use anyhow::{Context as _, Result};
use host::layout;
use tokio::{sync::watch::Receiver, time::Instant};

use super::{
    Trouble,
    delay::Delay,
    in_place::Handshake,
    serial::Claim,
    source::{self, Source},
    worker::Next,
};
use crate::{
    apply::{
        Machine, Pass,
        in_place::Update,
        ledger::{Ledger, Owed},
        plan::{self, Repairs},
        resolve::{Request, Resolved},
    },
    cluster::{Access, Api, ApiError, NodeView, Resource, Secret, names::annotation},
    config::Config,
    context::Context,
};

pub struct Intake {
    context: Context,
    /// The checksum of the serial config for which it is this node's turn.
    turn: Receiver<Option<String>>,
    delay: Delay,
    /// The last config that was committed, or refused for good.
    settled: Option<Source>,
    /// Why it was refused.
    refusal: Option<Trouble>,
    /// When it is looked at again: for the Secrets that it points at, or for a new attempt after a rollback.
    revisit: Option<Instant>,
    /// Where the current config waits.
    gate: Option<Gate>,
    /// Whether it has got as far as needing the serial Lease, and is not committed yet.
    needs_turn: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Gate {
    Delay(Instant),
    /// For the first word on whether there is a Node.
    Node,
    Turn,
    /// For the node to be drained. The worker follows the handshake.
    Drain,
}

impl Intake {
    pub fn new(context: Context, turn: Receiver<Option<String>>) -> Self {
        let delay = Delay::default();
        Self { context, turn, delay, settled: None, refusal: None, revisit: None, gate: None, needs_turn: false }
    }

    /// Commits the config if it is new and may pass, or says what is in its way.
    pub async fn consider(
        &mut self,
        machine: &Machine,
        pass: &mut Pass<'_>,
        source: Option<&Source>,
    ) -> (Next, Option<Trouble>) {
        self.gate = None;
        let is_lost = pass.needs_import() && self.refusal.is_none();
        if self.revisit.take_if(|at| *at <= Instant::now()).is_some() || is_lost {
            self.settled = None;
        }
        let Some(source) = source.filter(|source| self.settled.as_ref() != Some(source)) else {
            return (Next::Rest, self.refusal.clone());
        };
        (self.settled, self.refusal, self.revisit, self.needs_turn) = (None, None, None, false);
        let trouble = |reason, what: &dyn std::fmt::Display| Some(Trouble::new(reason, &source.checksum, what));
        let node = self.context.node.borrow().present();
        if let Some(until) = self.delay.hold(source, node.as_deref().filter(|node| !Handshake::of(node).is_open())) {
            self.gate = Some(Gate::Delay(until));
            return (
                Next::Rest,
                trouble("Waiting", &format_args!("it waits for {}", annotation::RECONCILIATION_DELAY)),
            );
        }
        if *self.context.node.borrow_and_update() == NodeView::Unknown && (source.serial || pass.needs_import()) {
            self.gate = Some(Gate::Node);
            return (Next::Rest, None);
        }
        let rejected = pass.ledger().rejected.as_ref().filter(|_| !pass.needs_import());
        if rejected.is_some_and(|rejected| rejected.checksum == source.checksum && rejected.rest().is_some()) {
            self.settled = Some(source.clone());
            return (Next::Rest, None);
        }
        let request = match source.decode(&self.context) {
            Ok(request) => request,
            Err(error) => {
                (self.settled, self.refusal) = (Some(source.clone()), trouble("InvalidConfig", &error));
                return (Next::Rest, self.refusal.clone());
            }
        };
        match self.take_up(machine, pass, source, request).await {
            Err(error) => return (Next::Retry, trouble("ApplyFailed", &error)),
            Ok(None) => (self.settled, self.needs_turn) = (Some(source.clone()), false),
            Ok(gate) => self.gate = gate,
        }
        match self.gate {
            Some(Gate::Turn) => (Next::Rest, trouble("Waiting", &"it is applied to one node at a time")),
            Some(Gate::Drain) => (Next::Rest, trouble("Waiting", &Handshake::CLOSED)),
            _ => (Next::Rest, None),
        }
    }

    /// Resolves, plans and commits a config, unless it has to wait at the gate that is returned.
    async fn take_up(
        &mut self,
        machine: &Machine,
        pass: &mut Pass<'_>,
        source: &Source,
        mut request: Request,
    ) -> Result<Option<Gate>> {
        self.context.progress.reached("config received");
        let view = self.context.node.borrow().clone();
        source::fetch_secrets(&self.context, &mut request).await?;
        let mut repairs = Repairs::default();
        if pass.needs_import() {
            let node = view.present();
            repairs =
                pass.import(&request, node.as_ref().and_then(|it| it.annotation(annotation::APPLIED_CHECKSUM))).await?;
        }
        let resolved = pass.resolve(&request, &repairs).await?;
        let mut owed = plan::make(machine, &resolved.desired, pass.ledger(), &repairs)?;
        owed.in_place = Update::towards(&resolved.desired, pass.ledger(), &machine.root)?;
        if pass.is_news(&resolved, &owed) {
            if owed.in_place.is_due() && !Handshake::current(&self.context).is_open() {
                return Ok(Some(Gate::Drain));
            }
            self.check_new_ca(&resolved, &owed).await?;
            self.check_new_secret(&resolved).await?;
            self.needs_turn = source.serial && view.present().is_some() && is_work(&owed, pass.ledger());
            if self.needs_turn && self.turn.borrow_and_update().as_ref() != Some(&source.checksum) {
                return Ok(Some(Gate::Turn));
            }
            pass.commit(&resolved, owed).await?;
        }
        let period = self.context.config.borrow().sync_period;
        self.revisit = Instant::now().checked_add(period).filter(|_| !request.secrets.is_empty());
        Ok(None)
    }

    /// A bundle that does not vouch for the API server would cut us off from its own correction.
    async fn check_new_ca(&self, resolved: &Resolved, owed: &Owed) -> Result<()> {
        let new = resolved.bytes_of(layout::CLUSTER_CA).filter(|_| owed.writes.contains_key(layout::CLUSTER_CA));
        let Some(ca) = new.filter(|_| self.context.config.borrow().kubeconfig.is_none()) else { return Ok(()) };
        match Api::new(Access { ca: ca.to_vec(), ..self.context.api.access() })?.version().await {
            Err(error @ ApiError::WrongCa { .. }) => {
                Err(error).context(format!("the new {} is refused", layout::CLUSTER_CA))
            }
            _ => Ok(()),
        }
    }

    /// So would a Secret that we cannot read.
    async fn check_new_secret(&self, resolved: &Resolved) -> Result<()> {
        let delivered = resolved.agent_config(&self.context.config_dir).map(|config| config.secret_name);
        let on_disk = Config::load(&self.context.root, &self.context.config_dir, None)
            .map(|(_, config)| config.secret_name_in_file);
        let in_use = self.context.config.borrow().secret_name.clone();
        let Some(name) = delivered.filter(|name| *name != in_use && on_disk.ok().as_ref() != Some(name)) else {
            return Ok(());
        };
        let refused =
            || format!("the agent's new config names the Secret {name}, which it cannot read: correct secretName");
        self.context.api.get::<Secret>(&name).await.with_context(refused)?.with_context(refused).map(drop)
    }

    /// Whether the Secret's config is the one that the ledger has.
    pub fn is_settled(&self, ledger: &Ledger, source: Option<&Source>) -> bool {
        source.is_some_and(|source| self.settled.as_ref() == Some(source) && source.checksum == ledger.state.checksum)
    }

    /// Arranges the next attempt at a config that was rolled back, and says why it was.
    pub fn note_rollback(
        &mut self,
        ledger: &Ledger,
        source: Option<&Source>,
        since: Option<&Trouble>,
    ) -> Option<Trouble> {
        let rejected =
            ledger.rejected.as_ref().filter(|it| source.is_none_or(|source| source.checksum == it.checksum))?;
        if let Some(rest) = rejected.rest() {
            self.revisit = Instant::now().checked_add(rest);
        }
        let since = since.map(|trouble| format!("; and since then, {}", trouble.message)).unwrap_or_default();
        let (reason, at) = (&rejected.reason, rejected.retry_at);
        let message = format!("rolled back, as {reason}; correct the config, or it is tried again at {at:.0}{since}");
        (ledger.state.checksum != rejected.checksum).then(|| Trouble::new("RolledBack", &rejected.checksum, message))
    }

    /// Says so if `apply --live` has replaced the Secret's config.
    pub fn overridden(&self, ledger: &Ledger, source: Option<&Source>) -> Option<Trouble> {
        let source = source.filter(|it| self.settled.as_ref() == Some(it) && it.checksum != ledger.state.checksum)?;
        let what = format!(
            "`apply --live` has put config {} in its place: change the Secret, or restart the agent",
            ledger.state.checksum
        );
        Some(Trouble::new("Overridden", &source.checksum, what))
    }

    /// Whether this node needs the serial Lease, or has to keep it.
    pub fn claim(&self, ledger: &Ledger, source: Option<&Source>) -> Option<Claim> {
        let source = source.filter(|_| self.gate != Some(Gate::Node))?;
        let is_under_way =
            ledger.unfinished && ledger.applied.as_ref().is_none_or(|it| it.checksum != ledger.state.checksum);
        let is_rejected = ledger.rejected.as_ref().is_some_and(|rejected| rejected.checksum == source.checksum);
        // While a correction cannot be taken up here, the pool stays stopped. A bad `apply --live` stops nobody.
        let is_stuck = ledger.rejected.is_some() && self.settled.as_ref() != Some(source);
        let is_wanted = self.needs_turn || is_under_way || is_rejected || is_stuck;
        match &*self.context.node.borrow() {
            NodeView::Unknown => None,
            NodeView::Present(_) if source.serial && is_wanted => Some(Claim::Wanted(source.checksum.clone())),
            _ => Some(Claim::Done),
        }
    }

    /// When there is something to consider with no new input.
    pub fn wake(&self) -> Option<Instant> {
        if let Some(Gate::Delay(until)) = self.gate { Some(until) } else { self.revisit }
    }

    /// Returns when the gate at which the config waits may have opened.
    pub async fn gate_opens(&mut self) -> Result<()> {
        match self.gate {
            Some(Gate::Node) => Ok(self.context.node.changed().await?),
            Some(Gate::Turn) => Ok(self.turn.changed().await?),
            Some(Gate::Delay(_) | Gate::Drain) | None => std::future::pending().await,
        }
    }
}

/// A new checksum over the same files and units need not wait for its turn.
fn is_work(owed: &Owed, ledger: &Ledger) -> bool {
    !owed.is_empty() && (*owed != ledger.owed || ledger.state.document.is_none())
}
