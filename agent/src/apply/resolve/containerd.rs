//! `config.toml` as a desired file: our keys over the best base there is.

use std::{os::unix::fs::MetadataExt, time::Duration};

use anyhow::{Context, Result};
use host::{
    Root, layout,
    process::{self, Command},
};

use super::Resolved;
use crate::{
    apply::{
        Machine,
        desired::{Desired, Origin},
    },
    containerd::{self, Version},
};

const DEFAULT_MODE: u32 = 0o644;
const PROGRAM_DEADLINE: Duration = Duration::from_secs(20);
const DROP_IN: &str = "/etc/systemd/system/containerd.service.d/30-env_config.conf";
const SERVICE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The `PATH` for containerd's drop-in when we are not the daemon. A user's own would restart containerd.
pub fn path_for_containerd(root: &Root) -> String {
    let written = root.read_text(DROP_IN).ok().flatten().unwrap_or_default();
    let path = written.split_once("containerruntimes:").and_then(|(_, rest)| rest.split_once('"'));
    path.map_or(SERVICE_PATH, |(path, _)| path).to_owned()
}

impl Resolved {
    pub(in crate::apply) async fn add_containerd_config(&mut self, machine: &Machine, known: &Desired) -> Result<()> {
        let Some(settings) = self.desired.containerd.clone() else { return Ok(()) };
        let path = layout::CONTAINERD_CONFIG;
        let delivered = self.desired.files.get(path).zip(self.bytes_of(path));
        let (base, mode, origin) = match delivered {
            Some((spec, bytes)) => {
                let text = str::from_utf8(bytes).with_context(|| format!("the config's {path} is not UTF-8 text"))?;
                (text.to_owned(), spec.mode, Origin::ContainerdConfig(Some(spec.digest)))
            }
            None => {
                let mode = std::fs::metadata(machine.root.follow(path)?).map_or(DEFAULT_MODE, |it| it.mode() & 0o7777);
                // A file that an earlier config delivered leaves with that config.
                let is_withdrawn = known.files.get(path).is_some_and(|it| it.origin != Origin::ContainerdConfig(None));
                let base = match machine.root.read_text(path)?.filter(|_| !is_withdrawn) {
                    Some(text) => text,
                    None => default_config(machine).await,
                };
                (base, mode, Origin::ContainerdConfig(None))
            }
        };
        let version = if keys_depend_on_version(&base) { installed_version(machine).await } else { None };
        let patched =
            containerd::patch_config(&base, &settings, version).with_context(|| format!("cannot patch {path}"))?;
        let on_disk = machine.root.read(path)?;
        let already = on_disk.filter(|it| str::from_utf8(it).is_ok_and(|it| containerd::same_values(it, &patched)));
        self.add(path.parse()?, already.unwrap_or(patched.into_bytes()).into(), mode, origin);
        Ok(())
    }
}

/// Spares most applies the start of a large program.
fn keys_depend_on_version(base: &str) -> bool {
    let document = base.trim_start_matches('\u{feff}').parse::<toml_edit::DocumentMut>();
    document.is_ok_and(|document| document.get("version").and_then(toml_edit::Item::as_integer) >= Some(3))
}

async fn default_config(machine: &Machine) -> String {
    ask_containerd(machine, &["config", "default"]).await.unwrap_or_else(|| containerd::BUILT_IN_BASE.to_owned())
}

async fn installed_version(machine: &Machine) -> Option<Version> {
    Version::from_output(&ask_containerd(machine, &["--version"]).await?)
}

/// Asks the program and not the daemon, which may be down until this very config mends it.
async fn ask_containerd(machine: &Machine, arguments: &[&str]) -> Option<String> {
    if !machine.root.is_live() {
        return None;
    }
    let answer = process::run(Command::new("containerd").args(arguments), PROGRAM_DEADLINE).await;
    answer.inspect_err(|error| tracing::warn!("Going on without containerd's answer: {error:#}")).ok()
}
