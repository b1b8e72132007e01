//! Which parts of a change need the node drained first, in a pool that is updated in place.

mod os_version;

use anyhow::Result;
use host::{Digest, Root};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::os_version::{matches, running_os_version};
use super::{Pass, desired::Desired, ledger::Ledger};
use crate::{
    osc::{CredentialsRotation, InPlace, Rotation},
    yaml,
};

/// The file whose settings may call for a drained node.
pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config/kubelet";
const EVICTION_SIGNALS: [&str; 5] =
    ["memory.available", "imagefs.available", "imagefs.inodesFree", "nodefs.available", "nodefs.inodesFree"];
const RESERVED: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pid"];

/// What is left of an in-place update. The shape is that of the Go agent's plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Update {
    /// Another version of the operating system has to run.
    pub operating_system: bool,
    /// The kubelet has to be healthy after these changes.
    pub kubelet: KubeletChanges,
    /// These need certificates of the new CA.
    pub certificate_authorities_rotation: Holders,
    /// The tokens have to be fetched again.
    pub service_account_key_rotation: bool,
}

/// See [`Update::kubelet`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletChanges {
    /// Its minor version.
    pub minor_version: bool,
    /// Its eviction thresholds or reservations.
    pub config: bool,
    /// Its CPU manager's policy.
    pub cpu_manager_policy: bool,
}

/// See [`Update::certificate_authorities_rotation`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Holders {
    /// The kubelet.
    pub kubelet: bool,
    /// The agent.
    pub node_agent: bool,
}

/// The kubelet's settings that running Pods depend on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KubeletSettings {
    resources: Digest,
    cpu_manager_policy: String,
}

impl KubeletSettings {
    /// Those in the bytes of [`KUBELET_CONFIG`].
    pub fn read(bytes: &[u8]) -> Self {
        let config = yaml::parse(bytes).unwrap_or_default();
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let eviction = EVICTION_SIGNALS.map(|signal| text(&config["evictionHard"][signal]));
        let reserved = RESERVED.map(|resource| text(&config["kubeReserved"][resource]));
        Self {
            resources: Digest::of(json!([eviction, reserved]).to_string()),
            cpu_manager_policy: config["cpuManagerPolicy"].as_str().unwrap_or_default().to_owned(),
        }
    }
}

impl Update {
    /// Whether anything is left.
    pub fn is_due(&self) -> bool {
        *self != Self::default()
    }

    /// What it takes to go from the ledger to `desired`, with what an earlier update has left.
    pub fn towards(desired: &Desired, ledger: &Ledger, root: &Root) -> Result<Self> {
        let left = ledger.owed.in_place;
        let Some(new) = &desired.in_place else { return Ok(Self::default()) };
        let is_change = desired.checksum != ledger.state.checksum && !ledger.offline;
        let Some(old) = ledger.state.in_place.as_ref().filter(|_| is_change) else { return Ok(left) };
        let operating_system = !matches(&running_os_version(root)?, &new.os_version)?;
        let settings = ledger.state.kubelet.as_ref().zip(desired.kubelet.as_ref());
        Ok(Self { operating_system, ..left }.with_changes(old, new, settings))
    }

    fn with_changes(
        mut self,
        old: &InPlace,
        new: &InPlace,
        settings: Option<(&KubeletSettings, &KubeletSettings)>,
    ) -> Self {
        self.kubelet.minor_version |= old.kubelet_version.split('.').nth(1) != new.kubelet_version.split('.').nth(1);
        if let Some((old, new)) = settings {
            self.kubelet.config |= old.resources != new.resources;
            self.kubelet.cpu_manager_policy |= old.cpu_manager_policy != new.cpu_manager_policy;
        }
        if has_begun(old, new, |all| &all.certificate_authorities) {
            self.certificate_authorities_rotation = Holders { kubelet: true, node_agent: true };
        }
        self.service_account_key_rotation |= has_begun(old, new, |all| &all.service_account_key);
        self
    }
}

/// Gardener's rule would miss a rotation whose kind is new beside an older one of the other kind.
fn has_begun(old: &InPlace, new: &InPlace, kind: fn(&CredentialsRotation) -> &Option<Rotation>) -> bool {
    let time = |of: &InPlace| kind(of.credentials_rotation.as_ref()?).as_ref()?.last_initiation_time;
    time(new).is_some() && time(new) != time(old)
}

impl Pass<'_> {
    /// Records that a step of the update is done.
    pub fn note_update(&mut self, edit: impl FnOnce(&mut Update)) -> Result<()> {
        let before = self.ledger.owed.in_place;
        edit(&mut self.ledger.owed.in_place);
        if self.ledger.owed.in_place == before { Ok(()) } else { self.save() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_running_pods_depend_on_calls_for_a_drain() {
        let pool = |kubelet: &str, rotation: Value| -> InPlace {
            serde_json::from_value(
                json!({"osVersion": "1", "kubeletVersion": kubelet, "credentialsRotation": rotation}),
            )
            .unwrap()
        };
        let at = |time: &str| json!({"lastInitiationTime": time});
        let rotated = || json!({"certificateAuthorities": at("2026-01-01T00:00:00Z")});
        let old = (pool("1.34.1", rotated()), KubeletSettings::read(b"kubeReserved: {memory: 1Gi}"));
        let set = |new: InPlace, config: &str| {
            let update =
                Update::default().with_changes(&old.0, &new, Some((&old.1, &KubeletSettings::read(config.as_bytes()))));
            let Update { kubelet, certificate_authorities_rotation: ca, service_account_key_rotation: key, .. } =
                update;
            [kubelet.minor_version, kubelet.config, kubelet.cpu_manager_policy, ca.kubelet, key].map(u8::from)
        };
        let same = "kubeReserved: {memory: 1Gi}\nmaxPods: 3\nsystemReserved: {cpu: 1}";
        assert_eq!(
            set(pool("1.34.9", json!({"certificateAuthorities": at("2026-01-01T01:00:00+01:00")})), same),
            [0; 5]
        );
        assert_eq!(set(pool("1.35.1", Value::Null), same), [1, 0, 0, 0, 0]);
        assert_eq!(set(old.0.clone(), "kubeReserved: {memory: 1024Mi}\ncpuManagerPolicy: static"), [0, 1, 1, 0, 0]);
        let both = json!({"certificateAuthorities": at("2026-02-01T00:00:00Z"), "serviceAccountKey": at("2026-02-01T00:00:00Z")});
        assert_eq!(set(pool("1.34.1", both), same), [0, 0, 0, 1, 1]);
    }
}
