//! What runs inside the node, as `testbed-witness`: it finds the moment to strike, and surveys the disk.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    net::{SocketAddr, TcpStream},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Parser;
use host::{Digest, layout, root::if_present};
use nix::{
    sys::{
        inotify::{AddWatchFlags, InitFlags, Inotify},
        signal::{Signal, kill},
    },
    unistd::Pid,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) const DIRECTORIES: [&str; 2] = ["/etc/soak", "/var/lib/soak"];
pub(super) const KUBELET_CONFIG: &str = "/var/lib/kubelet/config/kubelet";
const STATE: &str = "/var/lib/gardener-node-agent/state";
const AGENT_PROCESSES: &str = "/sys/fs/cgroup/system.slice/gardener-node-agent.service/cgroup.procs";

/// The soak's eyes and hands inside a node.
#[derive(Parser)]
pub enum Order {
    /// Print what is on the disk
    Survey,
    /// Connect to the soak, wait for a moment of an apply, and tell it
    Ambush {
        /// Where the soak listens
        soak: SocketAddr,
        /// How many names have to come or go first; the end of an apply counts as enough
        changes: usize,
        /// How many microseconds to wait after that
        delay: u64,
        /// Then freeze the agent, survey the disk, and kill the agent
        #[arg(long)]
        kill: bool,
        /// Then sync a file of our own, as any workload might, which commits the file system's journal
        #[arg(long)]
        commit: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Entry {
    File {
        digest: Digest,
        mode: u32,
    },
    Link,
    /// The agent writes its copy of the config in its own words, so that is known by the contents of its `number`.
    Config(Option<String>),
}

impl Entry {
    pub fn config(document: &Value) -> Self {
        let mut files = document["spec"]["files"].as_array().into_iter().flatten();
        let number = files.find(|file| file["path"] == "/etc/soak/number");
        Self::Config(number.and_then(|file| file["content"]["inline"]["data"].as_str()).map(str::to_owned))
    }

    pub fn file(contents: impl AsRef<[u8]>, mode: u32) -> Self {
        Self::File { digest: Digest::of(contents), mode }
    }
}

pub(super) type Tree = BTreeMap<String, Entry>;

/// How far an apply had come, by the ledger and the staging notes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Phase {
    Staging,
    Placing,
    Activating,
    OnTrial,
    Idle,
    LedgerTorn,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Survey {
    pub tree: Tree,
    /// Staged files and staging notes.
    pub scraps: Vec<String>,
    pub phase: Phase,
}

impl Order {
    /// Carries it out.
    pub fn run(self) -> Result<()> {
        let Self::Ambush { soak, changes, delay, kill, commit } = self else {
            return Ok(io::stdout().write_all(&serde_json::to_vec(&survey()?)?)?);
        };
        let inotify = Inotify::init(InitFlags::empty())?;
        for directory in DIRECTORIES.into_iter().chain([STATE, layout::BASE_DIR, layout::UNIT_DIR]) {
            let events = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_DELETE;
            inotify.add_watch(directory, events).with_context(|| format!("cannot watch {directory}"))?;
        }
        let mut soak = TcpStream::connect(soak)?;
        await_changes(&inotify, changes)?;
        std::thread::sleep(Duration::from_micros(delay));
        if commit {
            let mut file = File::create("/var/tmp/workload")?;
            file.write_all(b"data").and_then(|()| file.sync_all())?;
        }
        let report = if kill { serde_json::to_vec(&kill_agent()?)? } else { b"null".to_vec() };
        Ok(soak.write_all(&report)?)
    }
}

fn await_changes(inotify: &Inotify, changes: usize) -> Result<()> {
    let mut seen = 0;
    while seen < changes {
        let events = inotify.read_events()?;
        if events.iter().any(|event| event.name.as_deref() == Path::new(layout::LAST_APPLIED).file_name()) {
            break;
        }
        seen += events.len();
    }
    Ok(())
}

/// The survey is made between a freeze and the kill, as the next agent would mend what it is to find.
fn kill_agent() -> Result<Survey> {
    for _ in 0..60_000 {
        // There is none while it restarts itself.
        let processes = if_present(fs::read_to_string(AGENT_PROCESSES))?.unwrap_or_default();
        let processes = processes.lines().filter_map(|id| id.parse().ok()).filter(|id| *id > 1).map(Pid::from_raw);
        let frozen: Vec<_> = processes.filter(|id| kill(*id, Signal::SIGSTOP).is_ok()).collect();
        if !frozen.is_empty() {
            let survey = survey();
            if frozen.into_iter().filter(|id| kill(*id, Signal::SIGKILL).is_ok()).count() > 0 {
                return survey;
            }
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    anyhow::bail!("the agent does not run")
}

fn survey() -> Result<Survey> {
    let mut survey = Survey { tree: Tree::new(), scraps: Vec::new(), phase: Phase::Idle };
    for directory in DIRECTORIES.into_iter().chain([layout::BASE_DIR, layout::UNIT_DIR, layout::KUBELET_DIR]) {
        walk(Path::new(directory), &mut survey)?;
    }
    for entry in fs::read_dir("/run")?.flatten().filter(|it| it.file_name().as_encoded_bytes().starts_with(b"soak")) {
        walk(&entry.path(), &mut survey)?;
    }
    let ledger = if_present(fs::read(format!("{STATE}/ledger.json")))?.unwrap_or_default();
    survey.phase = serde_json::from_slice(&ledger).map_or(Phase::LedgerTorn, |ledger| phase(&ledger, &survey.scraps));
    Ok(survey)
}

fn phase(ledger: &Value, scraps: &[String]) -> Phase {
    let generation = ledger["generation"].as_u64().unwrap_or_default();
    let has = |ending: String| scraps.iter().any(|path| path.ends_with(&ending));
    match ledger["unfinished"] == true {
        _ if has(format!("/staging-{}.json", generation + 1)) => Phase::Staging,
        true if has(format!(".{generation}.gna-tmp")) => Phase::Placing,
        true if ledger["trial"].is_null() => Phase::Activating,
        true => Phase::OnTrial,
        false => Phase::Idle,
    }
}

/// systemd carries on meanwhile, so what is listed may be gone when it is read.
fn walk(directory: &Path, survey: &mut Survey) -> Result<()> {
    for entry in if_present(fs::read_dir(directory))?.into_iter().flatten().flatten() {
        let (kind, path) = (entry.file_type()?, entry.path().to_string_lossy().into_owned());
        if kind.is_dir() {
            walk(&entry.path(), survey)?;
        } else if path.ends_with(".gna-tmp") || path.contains("/staging-") {
            survey.scraps.push(path);
        } else if path == layout::LAST_APPLIED {
            let document = serde_json::from_slice(&fs::read(&path)?).unwrap_or_default();
            survey.tree.insert(path, Entry::config(&document));
        } else if !path.contains("/soak") && path != KUBELET_CONFIG {
            continue;
        } else if kind.is_symlink() {
            survey.tree.insert(path, Entry::Link);
        } else if let Some(mut file) = if_present(File::open(&path))? {
            let mut contents = Vec::new();
            io::copy(&mut file, &mut contents)?;
            survey.tree.insert(path, Entry::file(contents, file.metadata()?.permissions().mode() & 0o7777));
        }
    }
    Ok(())
}
