//! Makes the Node show the worker's [`Standing`]. It writes only what differs.

use std::time::Duration;

use anyhow::Result;
use host::{layout, retry::Retry};
use serde_json::{Map, Value, json};
use tokio::sync::watch::Receiver;

use super::{CONTROLLER, Standing, Trouble, pod_gate};
use crate::{
    cluster::{
        ApiError, Node, NodeView, Resource, credentials,
        names::{annotation, condition, label},
        set_condition,
    },
    context::Context,
};

const TOPIC: &str = "report";
const ECHO_DEADLINE: Duration = Duration::from_secs(2);
/// Enough for any reason, while a document with thousands of problems does not bloat the Node.
const MESSAGE_CHARACTERS: usize = 2000;

pub async fn run(mut context: Context, mut standing: Receiver<Standing>) -> Result<()> {
    let mut retry = Retry::new(Duration::from_millis(100), Duration::from_secs(30));
    loop {
        let node = context.node.borrow_and_update().present();
        let current = standing.borrow_and_update().clone();
        if let Some(node) = node {
            tokio::select! {
                biased;
                () = await_static_pods(&context, &node, &current) => {}
                changed = standing.changed() => {
                    changed?;
                    continue;
                }
            }
            let node = context.node.borrow_and_update().present().unwrap_or(node);
            match report(&context, Node::clone(&node), &current).await {
                Ok(written) => await_echo(context.node.clone(), &written).await,
                Err(error) => {
                    context.progress.waiting(TOPIC, format_args!("cannot report to the Node: {error:#}"));
                    let asked = ApiError::retry_after_in(&error);
                    tokio::time::sleep(asked + retry.delay()).await;
                    continue;
                }
            }
        }
        context.progress.settled(TOPIC);
        retry.reset();
        tokio::select! {
            changed = standing.changed() => changed?,
            changed = context.node.changed() => changed?,
        }
    }
}

/// Until they run, the Node is told all but the checksum.
async fn await_static_pods(context: &Context, node: &Node, standing: &Standing) {
    let checksum = standing.applied.as_deref().filter(|it| node.annotation(annotation::APPLIED_CHECKSUM) != Some(it));
    let Some(checksum) = checksum.filter(|_| !standing.static_pods.is_empty()) else { return };
    let closed = async |reason: String| {
        context.progress.waiting(TOPIC, &reason);
        let trouble = standing.trouble.clone().or_else(|| Some(Trouble::new("Waiting", checksum, reason)));
        let node = context.node.borrow().present().map_or_else(|| node.clone(), |now| Node::clone(&now));
        if let Err(error) = report(context, node, &Standing { applied: None, trouble, ..standing.clone() }).await {
            tracing::warn!("Cannot report to the Node: {error:#}");
        }
    };
    pod_gate::pass(context, node.name(), &standing.static_pods, closed).await;
}

/// Lets the watch catch up with our own write, which we would otherwise take for missing and send again.
async fn await_echo(mut view: Receiver<NodeView>, written: &Node) {
    let echoes = |seen: &Node| {
        (&seen.metadata.labels, &seen.metadata.annotations, seen.condition(condition::OSC_APPLIED))
            == (&written.metadata.labels, &written.metadata.annotations, written.condition(condition::OSC_APPLIED))
    };
    let _ =
        tokio::time::timeout(ECHO_DEADLINE, view.wait_for(|view| view.present().is_none_or(|it| echoes(&it)))).await;
}

/// The checksum goes last: whoever waits for it finds all else in place.
async fn report(context: &Context, mut node: Node, standing: &Standing) -> Result<Node> {
    let is_joining = context.root.exists(layout::BOOTSTRAP_TOKEN);
    let has_joined = standing.applied.is_some() || context.root.exists(layout::KUBELET_KUBECONFIG);
    // An update under way may be about to need the kubelet's bootstrap kubeconfig.
    // With rejected credentials the Node that we know may be long gone, and the token is our way back.
    if has_joined
        && !context.api.is_rejected()
        && (is_joining || (standing.trouble.is_none() && !*context.engine.busy.borrow()))
    {
        credentials::forget_bootstrap_token(&context.root)?;
    }
    let wanted = match (&standing.trouble, &standing.applied) {
        (Some(trouble), _) => Some((false, trouble.reason, trouble.message.chars().take(MESSAGE_CHARACTERS).collect())),
        (None, Some(checksum)) => Some((true, "Applied", applied_message(checksum, &standing.pending))),
        (None, None) => None,
    };
    if let Some((status, reason, message)) = wanted
        && node.condition(condition::OSC_APPLIED).is_none_or(|it| it.reason != reason || it.message != message)
    {
        node = set_condition(&context.api, &node, condition::OSC_APPLIED, status, reason, &message).await?;
        if !status && reason != "Waiting" {
            context.events.warning(CONTROLLER, &format!("OSC{reason}"), "Reconcile", &message);
        }
    }

    let labels = missing_labels(context, &node, standing)?;
    let checksum = standing.applied.as_deref().filter(|it| node.annotation(annotation::APPLIED_CHECKSUM) != Some(it));
    if checksum.is_some() || !labels.is_empty() {
        let annotations: Map<_, _> =
            checksum.map(|it| (annotation::APPLIED_CHECKSUM.to_owned(), it.into())).into_iter().collect();
        node = context
            .api
            .merge_patch(node.name(), &json!({"metadata": {"labels": labels, "annotations": annotations}}))
            .await?;
    }
    if let Some(checksum) = checksum {
        context.events.normal(CONTROLLER, "OSCApplied", "Reconcile", &format!("Config {checksum} is applied"));
    }
    if standing.applied.is_some() {
        context.progress.reached("config applied");
    }
    Ok(node)
}

fn applied_message(checksum: &str, pending: &[String]) -> String {
    let jobs = if pending.is_empty() { String::new() } else { format!("; jobs still pending: {}", pending.join(", ")) };
    format!("config {checksum} is applied{jobs}").chars().take(MESSAGE_CHARACTERS).collect()
}

fn missing_labels(context: &Context, node: &Node, standing: &Standing) -> Result<Map<String, Value>> {
    let zone = context.root.read_text(layout::ZONE)?.map(|zone| zone.trim().to_owned()).filter(|zone| !zone.is_empty());
    // kube-proxy is scheduled by the version, so it moves with the checksum and not with the config file.
    let is_new = standing.applied.as_deref() != node.annotation(annotation::APPLIED_CHECKSUM);
    let version_is_due = standing.applied.is_some() && (is_new || node.label(label::KUBERNETES_VERSION).is_none());
    let labels = [
        standing.role.map(|role| (role, String::new())),
        zone.map(|zone| (label::ZONE, zone)),
        version_is_due.then(|| (label::KUBERNETES_VERSION, context.config.borrow().kubernetes_version.clone())),
    ];
    let missing = labels.into_iter().flatten().filter(|(key, value)| node.label(key) != Some(value));
    Ok(missing.map(|(key, value)| (key.to_owned(), value.into())).collect())
}
