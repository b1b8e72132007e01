//! The forms in which a cloud hands the script to a machine.

use serde_json::json;

use super::{NAME_PLACEHOLDER, TOKEN_PLACEHOLDER};

/// In memory, as cloud-init writes it and runs it in one boot.
const CLOUD_INIT_SCRIPT: &str = "/run/gardener-node-user-data.sh";
/// On disk, as Ignition runs once, and the script has to be there until it has succeeded.
const IGNITION_SCRIPT: &str = "/etc/gardener-node-user-data.sh";

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    /// For cloud-init
    #[default]
    CloudConfig,
    /// A POSIX shell script
    Shell,
    /// Ignition 3.0, for Flatcar and Fedora CoreOS
    Ignition,
}

impl Format {
    /// Where the machine stores the script, if we choose that.
    pub fn script_path(self) -> Option<&'static str> {
        match self {
            Self::CloudConfig => Some(CLOUD_INIT_SCRIPT),
            Self::Shell => None,
            Self::Ignition => Some(IGNITION_SCRIPT),
        }
    }

    /// The user data that runs `script`, without a last line end.
    pub fn wrap(self, script: &str) -> String {
        match self {
            Self::CloudConfig => cloud_config(script),
            Self::Shell => script.trim_end().to_owned(),
            Self::Ignition => ignition(script),
        }
    }
}

fn cloud_config(script: &str) -> String {
    let block: String =
        script.lines().map(|line| if line.is_empty() { "\n".to_owned() } else { format!("    {line}\n") }).collect();
    format!(
        "#cloud-config\nwrite_files:\n- path: {CLOUD_INIT_SCRIPT}\n  permissions: '0600'\n  content: |\n{block}\
         runcmd:\n- [/bin/sh, {CLOUD_INIT_SCRIPT}]"
    )
}

fn ignition(script: &str) -> String {
    let unit = format!(
        "[Unit]\nDescription=Sets this machine up to join its cluster\nConditionPathExists={IGNITION_SCRIPT}\n\
         # The host name may come from the network.\nWants=network-online.target\nAfter=network-online.target\n\
         StartLimitIntervalSec=0\n\n\
         [Service]\nType=oneshot\nExecStart=/bin/sh {IGNITION_SCRIPT}\nRestart=on-failure\nRestartSec=5\n\
         StandardOutput=journal+console\n\n\
         [Install]\nWantedBy=multi-user.target\n"
    );
    let file =
        json!({"path": IGNITION_SCRIPT, "mode": 0o600, "overwrite": true, "contents": {"source": data_url(script)}});
    let config = json!({
        "ignition": {"version": "3.0.0"},
        "storage": {"files": [file]},
        "systemd": {"units": [{"name": "gardener-node-user-data.service", "enabled": true, "contents": unit}]},
    });
    config.to_string()
}

/// The machine controller looks for its placeholders as plain text, and what it puts there needs no encoding.
fn data_url(text: &str) -> String {
    let url = format!("data:,{}", percent_encoded(text));
    [TOKEN_PLACEHOLDER, NAME_PLACEHOLDER].iter().fold(url, |url, plain| url.replace(&percent_encoded(plain), plain))
}

fn percent_encoded(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~/:=".contains(&byte);
    text.bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") })
        .collect()
}
