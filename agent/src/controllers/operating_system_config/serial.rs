//! The Lease by which the nodes of a pool apply a config one at a time. Go agents take the same one.
//!
//! It is kept from the first write until the Node shows the checksum, and so for good by a node that has rolled back.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context as _, Result};
use host::retry::Retry;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use tokio::{
    sync::watch::{Receiver, Sender},
    time::{sleep, timeout},
};

use super::{Standing, source::Source};
use crate::{
    cluster::{
        ApiError, Lease, Matches, Resource, Secret, Selector,
        names::annotation,
        objects::{LeaseSpec, micro_time},
        watch,
    },
    context::Context,
};

const TOPIC: &str = "serial";
const LEASE_SECONDS: i32 = 600;
const RENEWAL: Duration = Duration::from_secs(60);

/// What the worker asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Claim {
    /// It has not seen the Secret yet, so a Lease that an earlier process took stays.
    #[default]
    Undecided,
    /// The turn of this node, for the config with this checksum.
    Wanted(String),
    /// Nothing, once the Node shows what is applied.
    Done,
}

/// Follows the claim. `turn` has the checksum of the config that this node may apply.
pub async fn run(context: Context, mut standing: Receiver<Standing>, turn: Sender<Option<String>>) -> Result<()> {
    // An earlier process may have died between its report and the release.
    let mut may_hold = None;
    loop {
        let claim = standing.borrow_and_update().claim.clone();
        let reported = standing.clone();
        let follow = async {
            match &claim {
                Claim::Undecided => {}
                Claim::Wanted(checksum) => {
                    may_hold = Some(true);
                    hold(&context, checksum, &turn).await;
                }
                Claim::Done
                    if *may_hold.get_or_insert_with(|| Source::current(&context).is_some_and(|it| it.serial)) =>
                {
                    release_once_reported(&context, &reported).await?;
                    may_hold = Some(false);
                }
                Claim::Done => {}
            }
            std::future::pending::<Result<Infallible>>().await
        };
        // Each request stands by itself, so this may be cancelled anywhere.
        tokio::select! {
            changed = standing.wait_for(|standing| standing.claim != claim) => drop(changed?),
            Err(error) = follow => return Err(error),
        }
        turn.send_replace(None);
        context.progress.settled(TOPIC);
    }
}

async fn hold(context: &Context, checksum: &str, turn: &Sender<Option<String>>) {
    let name = context.config.borrow().secret_name.clone();
    let (view, selector) = (Sender::new(Matches::<Lease>::Unknown), Selector::name(&name));
    let contend = async {
        let mut seen = view.subscribe();
        let mut retry = Retry::new(Duration::from_millis(200), Duration::from_secs(30));
        loop {
            seen.borrow_and_update();
            match take(context, &name).await {
                Ok(Turn::Ours { current }) => {
                    retry.reset();
                    context.progress.settled(TOPIC);
                    turn.send_if_modified(|turn| turn.replace(current.clone()).as_ref() != Some(&current));
                    sleep(if current == checksum { RENEWAL } else { Duration::from_secs(5) }).await;
                }
                Ok(Turn::Theirs { holder, left }) => {
                    retry.reset();
                    turn.send_if_modified(|turn| turn.take().is_some());
                    context.progress.waiting(TOPIC, format_args!("{holder} holds the Lease {name}: see that Node"));
                    let _ = timeout(left, seen.changed()).await;
                }
                Err(error) => {
                    context.progress.waiting(TOPIC, format_args!("cannot take the Lease {name}: {error:#}"));
                    sleep(retry.delay() + ApiError::retry_after_in(&error)).await;
                }
            }
        }
    };
    tokio::select! {
        () = contend => {}
        never = watch::run::<Lease, _>(&context.api, &selector, &context.progress, &view) => match never {},
    }
}

enum Turn {
    /// With the checksum that the Secret has now. Our watch may lag, and still show what another node rolled back.
    Ours {
        current: String,
    },
    Theirs {
        holder: String,
        left: Duration,
    },
}

/// Takes or renews the Lease, unless another node has it.
async fn take(context: &Context, name: &str) -> Result<Turn> {
    let (api, identity, now) = (&context.api, context.host_name.borrow().clone(), Timestamp::now());
    let found = api.get::<Lease>(name).await?;
    let old = found.as_ref().map(|lease| lease.spec.clone()).unwrap_or_default();
    let is_ours = old.holder_identity.as_ref() == Some(&identity);
    if let Some((holder, left)) = old.holder_identity.clone().zip(time_left(&old, now)).filter(|_| !is_ours) {
        return Ok(Turn::Theirs { holder, left });
    }
    let spec = LeaseSpec {
        holder_identity: Some(identity),
        lease_duration_seconds: Some(LEASE_SECONDS),
        acquire_time: old.acquire_time.filter(|_| is_ours).or_else(|| Some(micro_time(now))),
        renew_time: Some(micro_time(now)),
    };
    let secret = async || api.get::<Secret>(name).await?.context("its Secret is gone");
    match found {
        Some(lease) => api.replace(&Lease { spec, ..lease }).await?,
        None => {
            let uid = secret().await?.metadata.uid;
            let owner = json!({"apiVersion": "v1", "kind": "Secret", "name": name, "uid": uid, "controller": true});
            api.create(&json!({"metadata": {"name": name, "ownerReferences": [owner]}, "spec": spec})).await?
        }
    };
    Ok(Turn::Ours { current: Source::of(&secret().await?, String::new()).checksum })
}

fn time_left(spec: &LeaseSpec, now: Timestamp) -> Option<Duration> {
    let renewed: Timestamp = spec.renew_time.as_ref()?.parse().ok()?;
    let left = renewed.duration_since(now) + SignedDuration::from_secs(spec.lease_duration_seconds?.into());
    left.try_into().ok().filter(|_| spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()))
}

async fn release_once_reported(context: &Context, standing: &Receiver<Standing>) -> Result<()> {
    let mut view = context.node.clone();
    let is_reported = |node: &crate::cluster::Node| {
        standing.borrow().applied.as_deref().is_none_or(|it| node.annotation(annotation::APPLIED_CHECKSUM) == Some(it))
    };
    let is_ready =
        async { view.wait_for(|view| view.present().is_some_and(|node| is_reported(&node))).await.map(drop) };
    let (mut is_ready, mut retry) = (std::pin::pin!(is_ready), Retry::new(Duration::from_millis(200), RENEWAL));
    let name = context.config.borrow().secret_name.clone();
    // Static Pods may keep the report waiting for longer than the Lease lasts.
    while timeout(RENEWAL, &mut is_ready).await.ok().transpose()?.is_none() {
        if let Err(error) =
            change_if_ours(context, &name, |spec| spec.renew_time = Some(micro_time(Timestamp::now()))).await
        {
            tracing::warn!("Cannot renew the Lease {name}: {error}");
        }
    }
    // Those who wait react to an absent holder, not to an empty one.
    while let Err(error) = change_if_ours(context, &name, |spec| *spec = LeaseSpec::default()).await {
        context.progress.waiting(TOPIC, format_args!("cannot release the Lease {name}: {error}"));
        sleep(retry.delay() + error.retry_after()).await;
    }
    context.progress.settled(TOPIC);
    Ok(())
}

async fn change_if_ours(context: &Context, name: &str, edit: impl FnOnce(&mut LeaseSpec)) -> Result<(), ApiError> {
    if context.node.borrow().present().is_none() {
        return Ok(());
    }
    let identity = context.host_name.borrow().clone();
    let found = context.api.get::<Lease>(name).await?;
    let Some(mut lease) = found.filter(|lease| lease.spec.holder_identity == Some(identity)) else { return Ok(()) };
    edit(&mut lease.spec);
    context.api.replace(&lease).await.map(drop)
}
