//! The list of what we may have made in a target, in a ConfigMap there. An object enters it before it is created.

use std::collections::BTreeMap;

use agent::cluster::{Api, names::NAMESPACE};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Settings, object::Id};

const FORMAT_VERSION: u32 = 1;
const KEY: &str = "inventory.json";

pub struct Inventory {
    /// Each object with its Secret.
    pub entries: BTreeMap<Id, String>,
    saved: BTreeMap<Id, String>,
    name: String,
    origin: String,
    /// None until the ConfigMap exists.
    resource_version: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    origin: String,
    secrets: BTreeMap<String, Vec<Id>>,
}

impl Inventory {
    pub async fn load(api: &Api, settings: &Settings) -> Result<Self> {
        let (name, origin) = (format!("static-manifests-{}", settings.name), settings.origin());
        let mut inventory =
            Self { entries: BTreeMap::new(), saved: BTreeMap::new(), name, origin, resource_version: None };
        let found = api.read_path(&inventory.path()).await.context("cannot read the inventory")?;
        let Some(map) = found else { return Ok(inventory) };
        let title = format!("the inventory {NAMESPACE}/{}", inventory.name);
        let stored = serde_json::from_str::<Stored>(map["data"][KEY].as_str().unwrap_or_default()).ok();
        let stored = stored.filter(|it| it.version == FORMAT_VERSION).with_context(|| {
            format!(
                "{title} is damaged, or of a newer gardenadm: delete it, and what is still wanted is taken up again"
            )
        })?;
        ensure!(
            stored.origin == inventory.origin,
            "{title} belongs to {}: give this source another name",
            stored.origin
        );
        for (secret, ids) in stored.secrets {
            inventory.entries.extend(ids.into_iter().map(|id| (id, secret.clone())));
        }
        inventory.saved.clone_from(&inventory.entries);
        inventory.resource_version = map["metadata"]["resourceVersion"].as_str().map(Into::into);
        Ok(inventory)
    }

    /// It fails if another has written since we read.
    pub async fn save(&mut self, api: &Api) -> Result<()> {
        if self.entries == self.saved {
            return Ok(());
        }
        let mut stored = Stored { version: FORMAT_VERSION, origin: self.origin.clone(), secrets: BTreeMap::new() };
        for (id, secret) in &self.entries {
            stored.secrets.entry(secret.clone()).or_default().push(id.clone());
        }
        let metadata = json!({"name": self.name, "resourceVersion": self.resource_version});
        let data = json!({KEY: serde_json::to_string(&stored)?});
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
        let (method, path) =
            if self.resource_version.is_some() { ("PUT", self.path()) } else { ("POST", collection()) };
        let written =
            api.request(method, &path, "application/json", &map).await.context("cannot write the inventory")?;
        self.resource_version = written["metadata"]["resourceVersion"].as_str().map(Into::into);
        self.saved.clone_from(&self.entries);
        Ok(())
    }

    fn path(&self) -> String {
        format!("{}/{}", collection(), self.name)
    }
}

fn collection() -> String {
    format!("/api/v1/namespaces/{NAMESPACE}/configmaps")
}
