//! A directory with some foreign files in it, on which the engine runs and is killed.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use anyhow::Result;
use host::{Digest, Root, durable, fail_point, layout};
use serde_json::{Value, json};

use super::configs::TAKEN;
use crate::{
    apply::{
        Machine, Memory, Pass,
        ledger::Owed,
        plan::{self, Repairs},
        resolve::{Request, Resolved},
        store::STATE_DIR,
    },
    osc::Osc,
};

/// What is at each path, in words.
pub type Tree = BTreeMap<String, String>;
pub const DIRECTORY: &str = "directory 755";

pub struct Sandbox {
    pub machine: Machine,
    _dir: tempfile::TempDir,
}

impl Sandbox {
    pub fn new() -> Self {
        // In memory, syncing costs nothing.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let root = Root::at(dir.path());
        let os_unit = "[Service]\nExecStart=/bin/true\n[Install]\nWantedBy=multi-user.target\n";
        root.write("/usr/lib/systemd/system/os.service", os_unit, 0o644).unwrap();
        for path in [TAKEN[0], "/etc/shared/foreign", "/etc/systemd/system/a.service.d/foreign.conf"] {
            root.write(path, "# foreign", 0o640).unwrap();
        }
        for dir in ["/etc/systemd/system/multi-user.target.wants", "/etc/systemd/system/other.target.wants"] {
            durable::create_dirs(&root.entry(dir).unwrap()).unwrap();
        }
        durable::create_dirs(&root.entry(layout::KUBELET_DIR).unwrap()).unwrap();
        symlink("foreign", root.entry(TAKEN[1]).unwrap()).unwrap();
        symlink("usr/lib", root.entry("/lib").unwrap()).unwrap();
        Self { machine: Machine { root, config_dir: layout::BASE_DIR.into(), systemd: None }, _dir: dir }
    }

    /// One process's life: it does `work`, unless it dies at fail point number `kill`.
    pub fn run(&self, kill: Option<usize>, work: impl AsyncFnOnce(&mut Pass<'_>) -> Result<()>) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let life = async { work(&mut Pass::begin(&self.machine, &mut Memory::default()).await?).await };
        fail_point::run_until(kill, || runtime.block_on(life)).unwrap_or(Ok(()))
    }

    pub fn apply(&self, spec: &Value, kill: Option<usize>) -> Result<()> {
        self.run(kill, async |pass| {
            let (resolved, owed) = prepare(pass, spec).await?;
            if pass.is_news(&resolved, &owed) {
                pass.commit(&resolved, owed).await?;
            }
            carry_out(pass).await
        })
    }

    /// Of the store it gives only the names.
    pub fn tree(&self) -> Tree {
        let mut tree = Tree::new();
        describe(self.machine.root.dir(), "", &mut tree);
        tree
    }
}

pub async fn prepare(pass: &mut Pass<'_>, spec: &Value) -> Result<(Resolved, Owed)> {
    let document = json!({"spec": spec}).to_string();
    let (osc, checksum) = (Osc::decode(document.as_bytes())?, Digest::of(&document).to_string());
    let request = Request { osc, checksum, host_name: "node".into(), secrets: BTreeMap::new() };
    let repairs = if pass.needs_import() { pass.import(&request, None).await? } else { Repairs::default() };
    let resolved = pass.resolve(&request, &repairs).await?;
    let owed = plan::make(pass.machine, &resolved.desired, pass.ledger(), &repairs)?;
    Ok((resolved, owed))
}

pub async fn carry_out(pass: &mut Pass<'_>) -> Result<()> {
    let left = pass.carry_out(&()).await?;
    anyhow::ensure!(left.failures.is_empty() && !pass.ledger().unfinished, "{left:?}");
    Ok(())
}

fn describe(dir: &Path, name: &str, tree: &mut Tree) {
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let (real, metadata) = (entry.path(), entry.metadata().unwrap());
        let (path, mode) = (format!("{name}/{}", entry.file_name().display()), metadata.mode() & 0o7777);
        let words = if metadata.is_dir() {
            describe(&real, &path, tree);
            format!("directory {mode:o}")
        } else if metadata.is_symlink() {
            format!("link to {}", fs::read_link(&real).unwrap().display())
        } else if path.starts_with(STATE_DIR) {
            "state".to_owned()
        } else {
            format!("file {mode:o} {}", fs::read_to_string(&real).unwrap())
        };
        tree.insert(path, words);
    }
}
