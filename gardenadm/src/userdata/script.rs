//! The shell script that sets a machine up. Every format carries it, so all behave alike.

use host::{
    Digest,
    layout::{self, EXTRA_CA},
};
use systemd::UnitName;

use crate::{join::INIT_BINARY, output::shell_word, seed::File};

/// Where the package has init.
const PACKAGED_INIT: &str = "/usr/bin/gardener-node-init";
const DOWNLOADER: &str = "/var/lib/gardener-node-agent/download-init.sh";

pub struct Download {
    pub url: String,
    pub sha256: Digest,
}

pub enum Agent {
    Packaged,
    Image { reference: String, public_key: Option<String> },
    Download(Download),
}

/// How a machine gets our programs.
pub struct Programs {
    /// None if the package has brought it.
    pub init: Option<Download>,
    pub agent: Agent,
    pub extra_ca: Option<String>,
}

impl Programs {
    fn files(&self) -> Vec<File> {
        let mut files = Vec::from_iter(self.extra_ca.as_deref().map(|ca| File::new(EXTRA_CA, ca, 0o644)));
        let source: Vec<String> = match &self.agent {
            // The package's own unit does that.
            Agent::Packaged => return files,
            Agent::Image { reference, public_key: None } => vec!["--image".into(), reference.clone()],
            Agent::Image { reference, public_key: Some(key) } => {
                files.push(File::new(layout::AGENT_IMAGE_KEY, key.as_str(), 0o644));
                vec!["--image".into(), reference.clone(), "--public-key".into(), layout::AGENT_IMAGE_KEY.into()]
            }
            Agent::Download(Download { url, sha256 }) => {
                vec!["--url".into(), url.clone(), "--sha256".into(), sha256.to_string()]
            }
        };
        let source: Vec<_> = source.iter().map(String::as_str).collect();
        let unit = match &self.init {
            None => systemd::units::init(PACKAGED_INIT, &source),
            Some(Download { url, sha256 }) => {
                files.push(File::new(DOWNLOADER, include_str!("download-init.sh"), 0o600));
                let download = ["/bin/sh", DOWNLOADER, url, &sha256.to_string(), INIT_BINARY, EXTRA_CA];
                // Not a drop-in, which would outlive the unit's replacement by a later `join`.
                let lines = format!("\nExecStartPre={}\nExecStart=", systemd::text::command_line(&download));
                systemd::units::init(INIT_BINARY, &source).replacen("\nExecStart=", &lines, 1)
            }
        };
        files.push(File::new(format!("{}/{}", layout::UNIT_DIR, UnitName::init()), unit, 0o644));
        files
    }
}

/// The script that writes `seed` and starts init. If it is stored at `own_path`, it removes that once it is done.
pub fn render(programs: &Programs, seed: &[File], own_path: Option<&str>) -> String {
    let mut steps = Vec::new();
    if programs.init.is_none() {
        let cure = "this image lacks the package gardener-node-agent: make the user data with --init-url";
        steps.push(format!("[ -x {PACKAGED_INIT} ] || {{ echo '{cure}' >&2; exit 1; }}"));
    }
    // What an earlier run left has old settings.
    steps.push(format!("systemctl stop {} {} 2>/dev/null || true", UnitName::init(), UnitName::agent()));
    steps.push(format!("rm -f {}/{}", layout::UNIT_DIR, UnitName::init()));
    if !seed.iter().any(|file| file.path == layout::MACHINE_NAME) {
        let path = layout::MACHINE_NAME;
        steps.push(format!("[ -s {path} ] || put {path} 640 \"$(uname -n | tr '[:upper:]' '[:lower:]')\""));
    }
    steps.extend(programs.files().iter().chain(seed).map(|File { path, contents, mode }| {
        // Always in quotes, as a placeholder's replacement has to be.
        let text = String::from_utf8_lossy(contents).replace('\'', r"'\''");
        format!("put {} {mode:o} '{text}'", shell_word(path))
    }));
    let signs_of_a_join = [layout::AGENT_KUBECONFIG, layout::AGENT_KUBECONFIG_COPY, layout::LAST_APPLIED];
    format!(
        r#"#!/bin/sh
# Made by gardenadm {version}. It does nothing on a machine that has joined.
# shellcheck disable=SC2016,SC1003
set -eu
umask 022

finish() {{
    {removal}exit 0
}}

for sign in {signs}; do
    [ ! -e "$sign" ] || {{ echo 'This machine has joined already'; finish; }}
done

# printf is part of the shell, so the text is in no process's arguments.
put() {{
    mkdir -p "${{1%/*}}"
    (umask 077 && printf %s "$3" >"$1.new")
    chmod "$2" "$1.new"
    mv -f "$1.new" "$1"
}}

{steps}

systemctl reenable {init}
sync
systemctl restart --no-block {init}
finish
"#,
        version = env!("CARGO_PKG_VERSION"),
        removal = own_path.map(|path| format!("rm -f {path}\n    ")).unwrap_or_default(),
        signs = signs_of_a_join.join(" "),
        steps = steps.join("\n"),
        init = UnitName::init(),
    )
}
