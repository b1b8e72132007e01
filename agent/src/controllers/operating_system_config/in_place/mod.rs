//! The steps of an in-place update that follow its files and units, on a node that has been drained.

mod handshake;
mod kubelet;
mod operating_system;

use anyhow::{Context as _, Result, ensure};

pub use self::handshake::Handshake;
use crate::{
    apply::{Pass, in_place::KubeletChanges},
    cluster::{Node, Resource},
    context::Context,
};

/// Where an update stands after a pass.
pub enum Stand {
    /// Nothing is left.
    Done,
    /// Something outside us comes next.
    Waiting(String),
    /// It has failed, and stays so until a person or another config steps in.
    Failed(String),
}

/// Does what the handshake allows. Unless the rest of the apply `is_complete`, only the kubelet is looked after.
pub async fn advance(context: &Context, pass: &mut Pass<'_>, is_complete: bool) -> Result<Stand> {
    let Some(wanted) = pass.ledger().state.in_place.clone() else { return Ok(Stand::Done) };
    let left = pass.ledger().owed.in_place;
    let closed = || if left.is_due() { Stand::Waiting(Handshake::CLOSED.to_owned()) } else { Stand::Done };
    let Some(seen) = context.node.borrow().present().filter(|node| Handshake::of(node).is_open()) else {
        return Ok(closed());
    };
    // The watch may not show our own last patch yet, and Pods must not be deleted twice.
    let node = context.api.get::<Node>(seen.name()).await?.context("the Node is gone")?;
    let handshake = Handshake::of(&node);
    if !handshake.is_open() || !(left.is_due() || handshake.awaits_result()) {
        return Ok(closed());
    }
    if left.kubelet != KubeletChanges::default() {
        kubelet::await_health(context, &node).await?;
        pass.note_update(|update| update.kubelet = KubeletChanges::default())?;
    }
    if !is_complete {
        return Ok(Stand::Done);
    }
    if left.kubelet != KubeletChanges::default() {
        // The mirrors and the removals have waited for the kubelet.
        let waits = pass.finish().await?;
        ensure!(waits.is_empty(), "{}", waits.join("; "));
    }
    if let Some(stand) = operating_system::update(context, &node, &wanted).await? {
        return Ok(stand);
    }
    pass.note_update(|update| update.operating_system = false)?;
    rotate(context, pass, &node).await?;
    if handshake.awaits_result() {
        handshake::complete(context, &node).await?;
    }
    pass.finish().await.map(|_| Stand::Done)
}

async fn rotate(context: &Context, pass: &mut Pass<'_>, node: &Node) -> Result<()> {
    let left = pass.ledger().owed.in_place;
    if left.service_account_key_rotation {
        context.engine.tokens_due.notify_one();
        pass.note_update(|update| update.service_account_key_rotation = false)?;
    }
    if left.certificate_authorities_rotation.node_agent {
        context.renew_certificate().await.context("cannot get a certificate of the new CA")?;
        pass.note_update(|update| update.certificate_authorities_rotation.node_agent = false)?;
    }
    if left.certificate_authorities_rotation.kubelet {
        kubelet::bootstrap_again(context, node).await?;
        pass.note_update(|update| update.certificate_authorities_rotation.kubelet = false)?;
    }
    Ok(())
}
