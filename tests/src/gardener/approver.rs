//! Gardener's approver of certificate signing requests, for agents, gardenadm and kubelets' serving certificates.

use std::{collections::BTreeSet, net::IpAddr, pin::pin, time::Duration};

use anyhow::{Result, bail};
use futures_util::TryStreamExt;
use k8s_openapi::api::{certificates::v1::CertificateSigningRequest, core::v1::Node};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, WatchEvent},
};
use serde_json::json;
use tokio::sync::watch;
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509CertificationRequest, parse_x509_pem};

use super::AGENT_PREFIX;

const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client";
const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";

/// What the approver does with the requests that are its business.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Approval {
    /// Decides as Gardener does.
    ByTheRules,
    /// Leaves them pending.
    Paused,
    /// Denies them.
    DenyAll,
}

pub(super) async fn run(client: Client, mut orders: watch::Receiver<Approval>) {
    loop {
        let approval = *orders.borrow_and_update();
        tokio::select! {
            result = follow(&client, approval) => {
                // No connection means that the API server is away, which some tests want.
                if let Err(error) = result && !matches!(error.downcast_ref(), Some(kube::Error::Service(_))) {
                    eprintln!("the approver starts over: {error}");
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            changed = orders.changed() => if changed.is_err() { return },
        }
    }
}

async fn follow(client: &Client, approval: Approval) -> Result<()> {
    if approval == Approval::Paused {
        return std::future::pending().await;
    }
    let api = Api::<CertificateSigningRequest>::all(client.clone());
    // A watch from version 0 starts with all that exist.
    let mut events = pin!(api.watch(&Default::default(), "0").await?);
    while let Some(event) = events.try_next().await? {
        let request = match event {
            WatchEvent::Added(request) => request,
            WatchEvent::Error(status) => bail!("the watch failed: {}", status.message),
            _ => continue,
        };
        if request.status.iter().any(|status| status.conditions.iter().flatten().next().is_some()) {
            continue;
        }
        let Some(rule) = judge(client, &request).await? else { continue };
        let (kind, message) = match (approval, rule) {
            (Approval::DenyAll, _) => ("Denied", "the approver was told to deny"),
            (_, Err(reason)) => ("Denied", reason),
            (_, Ok(())) => ("Approved", "the request meets the rules"),
        };
        let condition = json!({"type": kind, "status": "True", "reason": format!("Request{kind}"), "message": message});
        let patch = Patch::Merge(json!({"status": {"conditions": [condition]}}));
        api.patch_approval(&request.name_any(), &Default::default(), &patch).await?;
    }
    Ok(())
}

/// The verdict with the reason for a denial, or nothing if the request is somebody else's business.
async fn judge(client: &Client, request: &CertificateSigningRequest) -> Result<Option<Result<(), &'static str>>> {
    let Some(subject) = Subject::parse(&request.spec.request.0) else { return Ok(None) };
    let requester = request.spec.username.as_deref().unwrap_or_default();
    let by_token = requester.starts_with("system:bootstrap:");
    let nodes = Api::<Node>::all(client.clone());
    let rule = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };

    Ok(Some(match (request.spec.signer_name.as_str(), subject.name.strip_prefix(AGENT_PREFIX)) {
        (CLIENT_SIGNER, Some(machine)) if by_token => {
            rule(nodes.get_opt(machine).await?.is_none(), "the Node exists already")
        }
        (CLIENT_SIGNER, Some(_)) => rule(requester == subject.name, "only a token or the agent itself may ask"),
        (CLIENT_SIGNER, None) if subject.name.starts_with("gardener.cloud:gardenadm:shoot:") => {
            rule(by_token && subject.groups == ["gardener.cloud:system:shoots"], "wrong requester or organisation")
        }
        (SERVING_SIGNER, _) => match requester.strip_prefix("system:node:") {
            Some(node) if requester == subject.name && subject.groups == ["system:nodes"] => {
                let addresses = nodes.get_opt(node).await?.and_then(|node| node.status?.addresses).unwrap_or_default();
                let addresses: BTreeSet<_> = addresses.into_iter().map(|entry| entry.address).collect();
                rule(
                    !addresses.is_empty() && addresses == subject.alternatives,
                    "the names are not the Node's addresses",
                )
            }
            _ => Err("only a kubelet may ask, and for itself"),
        },
        _ => return Ok(None),
    }))
}

struct Subject {
    name: String,
    groups: Vec<String>,
    alternatives: BTreeSet<String>,
}

impl Subject {
    fn parse(pem: &[u8]) -> Option<Self> {
        let (_, pem) = parse_x509_pem(pem).ok()?;
        let (_, request) = X509CertificationRequest::from_der(&pem.contents).ok()?;
        let subject = &request.certification_request_info.subject;
        let mut alternatives = BTreeSet::new();
        for extension in request.requested_extensions().into_iter().flatten() {
            let ParsedExtension::SubjectAlternativeName(names) = extension else { continue };
            alternatives.extend(names.general_names.iter().map(|name| {
                match name {
                    GeneralName::DNSName(name) => name.to_string(),
                    GeneralName::IPAddress(bytes) => <[u8; 4]>::try_from(*bytes)
                        .map(IpAddr::from)
                        .or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from))
                        .map_or_else(|_| name.to_string(), |address| address.to_string()),
                    other => other.to_string(),
                }
            }));
        }
        Some(Self {
            name: subject.iter_common_name().next()?.as_str().ok()?.to_owned(),
            groups: subject.iter_organization().filter_map(|group| Some(group.as_str().ok()?.to_owned())).collect(),
            alternatives,
        })
    }
}
