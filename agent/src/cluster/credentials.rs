//! Who the agent is: an explicit kubeconfig, else the stored one, else a certificate bought with the bootstrap token.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use host::{Root, layout, progress::Progress, retry::Retry};

use super::{
    Access, Api, ApiError, Token,
    certificate::{self, Refused, TOPIC},
};
use crate::config::Config;

/// Reads the explicit or else the stored kubeconfig, with its CA bundle. `None` if we have yet to get one.
pub fn load(root: &Root, config: &Config) -> Result<Option<Access>> {
    match &config.kubeconfig {
        Some(path) => Access::load(root, path).map(Some),
        None if root.exists(layout::AGENT_KUBECONFIG) => {
            Access::load(root, Path::new(layout::AGENT_KUBECONFIG)).map(Some)
        }
        None => Ok(None),
    }
}

/// Returns a handle with the agent's own credentials, however long it takes to get them. Each attempt reads all files
/// anew, and `progress` says what stands in the way.
pub async fn obtain(root: &Root, config: &Config, progress: &Progress) -> Api {
    let mut soon = Retry::new(Duration::from_millis(100), Duration::from_secs(15));
    // Each refusal leaves a request behind in the cluster.
    let mut slowly = Retry::new(Duration::from_secs(15), Duration::from_secs(300));
    loop {
        match attempt(root, config, progress).await {
            Ok(api) => {
                progress.settled(TOPIC);
                return api;
            }
            Err(error) => {
                progress.waiting(TOPIC, &error);
                let delay = if error.is::<Refused>() { slowly.delay() } else { soon.delay() };
                tokio::time::sleep(delay + error.downcast_ref().map(ApiError::retry_after).unwrap_or_default()).await;
            }
        }
    }
}

async fn attempt(root: &Root, config: &Config, progress: &Progress) -> Result<Api> {
    let existing = load(root, config).and_then(|access| access.map(Api::new).transpose());
    let existing = existing.with_context(|| match &config.kubeconfig {
        Some(path) => format!("mend {}", path.display()),
        None => format!("mend {}, or delete it and the Node and supply a bootstrap token", layout::AGENT_KUBECONFIG),
    })?;
    if let Some(api) = existing {
        return Ok(api);
    }
    let with_token = Api::new(bootstrap_access(root, config)?)?;
    Api::new(certificate::request_and_store(root, &with_token, progress).await?)
}

/// Requests a new certificate with the one that `api` has, and stores it.
pub async fn renew(root: &Root, api: &Api, progress: &Progress) -> Result<()> {
    let stored = certificate::request_and_store(root, api, progress).await;
    progress.settled(TOPIC);
    stored.map(drop)
}

/// Access with the bootstrap token, which is good for certificate requests and `/version` alone.
pub fn bootstrap_access(root: &Root, config: &Config) -> Result<Access> {
    let token = bootstrap_token(root)?.with_context(|| {
        format!("there is no bootstrap token in {}: put one there (`gardenadm token create`)", layout::BOOTSTRAP_TOKEN)
    })?;
    // Gardener keeps the bundle at the fixed path up to date, whatever the config names.
    let ca_file = if root.exists(layout::CLUSTER_CA) { Path::new(layout::CLUSTER_CA) } else { &config.ca_file };
    token_access(root, config, ca_file, token)
}

/// Hands the bootstrap token to a kubelet that has no credentials yet, and tells whether there was a need.
pub fn write_kubelet_bootstrap_kubeconfig(root: &Root, config: &Config) -> Result<bool> {
    if root.exists(layout::KUBELET_KUBECONFIG) || root.exists(layout::KUBELET_CLIENT_CERTIFICATE) {
        return Ok(false);
    }
    let Some(token) = bootstrap_token(root)? else { return Ok(false) };
    let kubeconfig = token_access(root, config, &config.ca_file, token)?.to_kubeconfig("kubelet-bootstrap");
    if root.read(layout::KUBELET_BOOTSTRAP_KUBECONFIG)?.as_deref() != Some(kubeconfig.as_bytes()) {
        root.write(layout::KUBELET_BOOTSTRAP_KUBECONFIG, kubeconfig, 0o600)?;
    }
    Ok(true)
}

/// Removes the bootstrap token and the kubelet's copy of it. Call it only once the Node exists.
pub fn forget_bootstrap_token(root: &Root) -> Result<()> {
    // In a CA rotation the bootstrap kubeconfig is for a while all that the kubelet has.
    let is_spent = root.exists(layout::KUBELET_CLIENT_CERTIFICATE) || root.exists(layout::BOOTSTRAP_TOKEN);
    if (is_spent && root.remove(layout::KUBELET_BOOTSTRAP_KUBECONFIG)?) | root.remove(layout::BOOTSTRAP_TOKEN)? {
        tracing::info!("Deleted the bootstrap token");
    }
    Ok(())
}

fn bootstrap_token(root: &Root) -> Result<Option<Token>> {
    let text = root.read_text(layout::BOOTSTRAP_TOKEN)?.unwrap_or_default();
    Ok(Some(text.trim()).filter(|token| !token.is_empty()).map(|token| Token::Inline(token.to_owned())))
}

fn token_access(root: &Root, config: &Config, ca_file: &Path, token: Token) -> Result<Access> {
    ensure!(!config.server.is_empty(), "apiServer.server is not set: set it in the agent's config");
    let anonymous = Access::anonymous(root, &config.server, ca_file)?;
    Ok(Access { token: Some(token), ..anonymous })
}
