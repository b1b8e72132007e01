//! API objects of which we read more than the agent does, or that it never reads.

use std::collections::BTreeMap;

use agent::cluster::{
    Node, Resource, Secret,
    names::NAMESPACE,
    objects::{Condition, Kind, Metadata, WholeMetadata},
};
use serde::Deserialize;

macro_rules! resource {
    ($type:ty, $($metadata:ident).+, $kind:expr) => {
        impl Resource for $type {
            const KIND: Kind = $kind;

            fn metadata(&self) -> &Metadata {
                &self.$($metadata).+
            }
        }
    };
}

/// A Secret of any namespace, with its age.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DatedSecret {
    pub metadata: WholeMetadata,
    /// In base64.
    pub data: BTreeMap<String, String>,
}
resource!(DatedSecret, metadata.known, Kind { namespace: None, ..Secret::KIND });

#[derive(Deserialize)]
pub struct ConfigMap {
    metadata: Metadata,
}
resource!(
    ConfigMap,
    metadata,
    Kind { api_version: "v1", name: "ConfigMap", plural: "configmaps", namespace: Some(NAMESPACE) }
);

#[derive(Deserialize)]
pub struct Shoot {
    metadata: Metadata,
}
resource!(
    Shoot,
    metadata,
    Kind { api_version: "core.gardener.cloud/v1beta1", name: "Shoot", plural: "shoots", namespace: None }
);

/// A Node, with what tells its machine from another of the same name.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct BootedNode {
    metadata: Metadata,
    status: NodeStatus,
}
resource!(BootedNode, metadata, Node::KIND);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    conditions: Vec<Condition>,
    node_info: NodeInfo,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeInfo {
    #[serde(rename = "bootID")]
    boot_id: String,
}

impl BootedNode {
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.type_ == type_)
    }

    /// The kernel's random ID of the boot in which the kubelet last reported.
    pub fn boot_id(&self) -> Option<&str> {
        Some(self.status.node_info.boot_id.as_str()).filter(|id| !id.is_empty())
    }
}
