//! Of several controllers, the one that holds a Lease works. Clocks are never compared between machines.

use std::{cell::Cell, convert::Infallible, time::Duration};

use agent::cluster::{
    Api, ApiError, Lease,
    objects::{LeaseSpec, micro_time},
};
use anyhow::Result;
use host::retry::Retry;
use jiff::Timestamp;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

const LEASE_SECONDS: u8 = 15;
/// From the start of a leader's last claim to its stop, which is before another may start.
const TERM: Duration = Duration::from_secs(12);
const CALL_DEADLINE: Duration = Duration::from_secs(5);
const PERIOD: Duration = Duration::from_secs(3);

pub struct Election {
    api: Api,
    identity: String,
    lease: &'static str,
    /// Whether the last look at the Lease succeeded.
    pub is_connected: Cell<bool>,
    pub is_leader: Cell<bool>,
}

enum Claim {
    Held { until: Instant },
    Lost,
    Unknown,
}

impl Election {
    pub fn new(api: &Api, lease: &'static str) -> Result<Self> {
        let identity = format!("{}_{}", host::startup::host_name()?, std::process::id());
        Ok(Self {
            api: api.within(CALL_DEADLINE),
            identity,
            lease,
            is_connected: false.into(),
            is_leader: false.into(),
        })
    }

    /// Runs `work` whenever this process leads.
    pub async fn lead(&self, work: impl AsyncFn() -> Infallible) -> Infallible {
        let (mut pause, mut seen) = (Retry::new(PERIOD, PERIOD), None);
        loop {
            let Claim::Held { mut until } = self.claim(&mut seen).await else {
                pause.wait().await;
                continue;
            };
            tracing::info!(identity = self.identity, lease = self.lease, "Leading");
            self.is_leader.set(true);
            let renew = async {
                loop {
                    let next = async {
                        pause.wait().await;
                        self.claim(&mut seen).await
                    };
                    match timeout_at(until, next).await {
                        Ok(Claim::Held { until: later }) => until = later,
                        Ok(Claim::Unknown) => {}
                        Ok(Claim::Lost) | Err(_) => break,
                    }
                }
            };
            tokio::select! { never = work() => match never {}, () = renew => {} }
            tracing::warn!(lease = self.lease, "No longer leading");
            self.is_leader.set(false);
        }
    }

    /// Lets the next one start at once.
    pub async fn resign(&self) {
        if let Ok(Some(lease)) = self.api.get::<Lease>(self.lease).await
            && lease.spec.holder_identity.as_ref() == Some(&self.identity)
            && let Err(error) = self.api.replace(&Lease { spec: LeaseSpec::default(), ..lease }).await
        {
            tracing::warn!("Cannot release the Lease {}: {error}", self.lease);
        }
    }

    async fn claim(&self, seen: &mut Option<(LeaseSpec, Instant)>) -> Claim {
        let until = Instant::now() + TERM;
        let claim = match self.take(seen).await {
            Ok(true) => Claim::Held { until },
            Ok(false) | Err(ApiError::Conflict(_)) => Claim::Lost,
            Err(error) => {
                tracing::warn!("Cannot take the Lease {}: {error}", self.lease);
                Claim::Unknown
            }
        };
        self.is_connected.set(!matches!(claim, Claim::Unknown));
        claim
    }

    /// `seen` is another's claim, and since when it has stood unchanged.
    async fn take(&self, seen: &mut Option<(LeaseSpec, Instant)>) -> Result<bool, ApiError> {
        let spec = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_SECONDS.into()),
            acquire_time: None,
            renew_time: Some(micro_time(Timestamp::now())),
        };
        let Some(lease) = self.api.get::<Lease>(self.lease).await? else {
            return self
                .api
                .create::<Lease>(&json!({"metadata": {"name": self.lease}, "spec": spec}))
                .await
                .map(|_| true);
        };
        if lease.spec.holder_identity.as_ref().is_some_and(|holder| *holder != self.identity) {
            seen.take_if(|(spec, _)| *spec != lease.spec);
            let (_, since) = seen.get_or_insert_with(|| (lease.spec.clone(), Instant::now()));
            if since.elapsed().as_secs() < LEASE_SECONDS.into() {
                return Ok(false);
            }
        }
        self.api.replace(&Lease { spec, ..lease }).await.map(|_| true)
    }
}
