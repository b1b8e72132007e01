//! Where an operator's credentials come from.

use std::{ffi::OsString, path::PathBuf};

use agent::cluster::{Access, Api};
use anyhow::{Context, Result};
use host::Root;

const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";

/// Runs an operator's command against their cluster. A failure says which credentials were used.
pub async fn as_operator(command: impl AsyncFnOnce(&Api) -> Result<()>) -> Result<()> {
    let (path, source) = kubeconfig(std::env::var_os("KUBECONFIG"));
    let api = Access::load(&Root::live(), &path).and_then(Api::new);
    let api = api.with_context(|| format!("cannot use the kubeconfig ({source})"))?;
    command(&api).await.map_err(|error| anyhow::anyhow!("{error:#} (using {})", path.display()))
}

fn kubeconfig(variable: Option<OsString>) -> (PathBuf, &'static str) {
    match variable.filter(|path| !path.is_empty()) {
        Some(path) => (path.into(), "named by $KUBECONFIG"),
        None => (ADMIN_KUBECONFIG.into(), "the default; set $KUBECONFIG for another"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_variable_is_none() {
        let chosen = [None, Some(""), Some("/mine")].map(|variable| kubeconfig(variable.map(Into::into)).0);
        assert_eq!(chosen, [ADMIN_KUBECONFIG, ADMIN_KUBECONFIG, "/mine"].map(PathBuf::from));
    }
}
