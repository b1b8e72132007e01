//! The config as the cluster holds it.

use std::collections::{BTreeMap, btree_map::Entry};

use anyhow::{Context as _, Result};
use bytes::Bytes;

use crate::{
    apply::resolve::{self, Request, Secrets},
    cluster::{
        Resource, Secret,
        names::{NAMESPACE, OSC_KEY, annotation},
    },
    context::Context,
    osc::Content,
};

/// All that decides whether a config is one that we have seen. Other changes to the Secret mean nothing.
#[derive(Clone, PartialEq)]
pub struct Source {
    pub checksum: String,
    /// Whether the pool's nodes apply it one at a time.
    pub serial: bool,
    secret_name: String,
    document: Option<Bytes>,
    host_name: String,
}

impl Source {
    /// The config that the Secret holds now, if there is a Secret.
    pub fn current(context: &Context) -> Option<Self> {
        let secret = context.secret.borrow().present()?;
        Some(Self::of(&secret, context.host_name.borrow().clone()))
    }

    pub fn of(secret: &Secret, host_name: String) -> Self {
        let document = secret.data.get(OSC_KEY).cloned();
        Self {
            serial: secret.annotation(annotation::SERIAL) == Some("true"),
            checksum: secret.config_checksum(),
            secret_name: secret.name().to_owned(),
            document,
            host_name,
        }
    }

    /// Whether `next` is the same Secret with another document.
    pub fn is_changed_by(&self, next: &Self) -> bool {
        self.secret_name == next.secret_name && self.document != next.document
    }

    /// Decodes the document. No retry mends a failure here.
    pub fn decode(&self, context: &Context) -> Result<Request> {
        let secret = format!("Secret {NAMESPACE}/{}", self.secret_name);
        let document = self.document.as_ref().with_context(|| format!("{secret} has no key {OSC_KEY}: add it"))?;
        let checked = resolve::decode_for_the_agent(document, &context.config_dir);
        let mut osc =
            checked.with_context(|| format!("{OSC_KEY} in {secret} is not valid, and nothing was changed"))?;
        osc.warnings.iter().for_each(|warning| tracing::warn!(checksum = self.checksum, "{OSC_KEY}: {warning}"));
        osc.inject_containerd_drop_in(&std::env::var("PATH").unwrap_or_default());
        Ok(Request { osc, checksum: self.checksum.clone(), host_name: self.host_name.clone(), secrets: Secrets::new() })
    }
}

/// Reads each Secret that the config's files point at, once.
pub async fn fetch_secrets(context: &Context, request: &mut Request) -> Result<()> {
    let mut fetched: BTreeMap<&str, Secret> = BTreeMap::new();
    for file in request.osc.files_for(&request.host_name) {
        let Content::Secret { name, key } = &file.content else { continue };
        let needs = || format!("{} needs Secret {NAMESPACE}/{name}", file.path);
        let secret = match fetched.entry(name) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let secret = context.api.get::<Secret>(name).await.with_context(needs)?;
                entry.insert(secret.with_context(|| format!("{}, which does not exist: create it", needs()))?)
            }
        };
        let bytes = secret.data.get(key).with_context(|| format!("{}, which has no key {key}: add it", needs()))?;
        request.secrets.insert((name.clone(), key.clone()), bytes.as_ref().into());
    }
    Ok(())
}
