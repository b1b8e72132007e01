//! Our own state on disk: the ledger, the lock, and contents by digest.

use std::{
    collections::BTreeSet,
    fs::{self, File, Permissions, TryLockError},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use host::{Digest, Root, durable, fail_point, retry::Retry, root::if_present};
use tokio::time::Instant;

use super::ledger::{FORMAT_VERSION, Ledger};

/// The store's place on a node.
pub const STATE_DIR: &str = "/var/lib/gardener-node-agent/state";
/// The ledger's place on a node.
pub const LEDGER_FILE: &str = "/var/lib/gardener-node-agent/state/ledger.json";
/// Long enough for another process to finish an ordinary apply.
const LOCK_DEADLINE: Duration = Duration::from_secs(120);

/// The state directory.
pub struct Store {
    dir: PathBuf,
}

/// Held for the time of a pass. The kernel lets go of it when the process dies.
pub struct Lock(#[expect(dead_code, reason = "closing it releases the lock")] File);

/// Differs after each write of the ledger.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp([i64; 3]);

impl Store {
    /// The store of a machine. Nothing is created yet.
    pub fn of(root: &Root) -> Result<Self> {
        Ok(Self { dir: root.follow(STATE_DIR)? })
    }

    /// The real path of the directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Creates the store if need be, and waits for the right to change it.
    pub(super) async fn lock(&self) -> Result<Lock> {
        let blobs = self.blobs();
        if !fs::symlink_metadata(&blobs).is_ok_and(|blobs| blobs.is_dir()) {
            durable::create_dirs(&self.dir)?;
            fs::set_permissions(&self.dir, Permissions::from_mode(0o700))?;
            durable::remove(&blobs)?;
            durable::create_dirs(&blobs)?;
        }
        // The directory is its own lock file, which works on a full or read-only disk too.
        let file = File::open(&self.dir).with_context(|| format!("cannot open {}", self.dir.display()))?;
        let deadline = Instant::now() + LOCK_DEADLINE;
        let mut retry = Retry::new(Duration::from_millis(10), Duration::from_millis(500));
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Lock(file)),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => retry.wait().await,
                Err(TryLockError::WouldBlock) => bail!("another apply holds {}: try again later", self.dir.display()),
                Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", self.dir.display()),
            }
        }
    }

    /// Whether an apply is under way at this moment.
    pub fn is_locked(&self) -> bool {
        File::open(&self.dir).is_ok_and(|dir| dir.try_lock_shared().is_err())
    }

    /// The ledger, or `None` if there is none that we can read.
    pub fn ledger(&self) -> Result<Option<Ledger>> {
        let path = self.ledger_file();
        let bytes = if_present(fs::read(&path)).with_context(|| format!("cannot read {}", path.display()))?;
        let problem = match bytes.map(|bytes| serde_json::from_slice::<Ledger>(&bytes)) {
            None => return Ok(None),
            Some(Ok(ledger)) if ledger.version == FORMAT_VERSION => return Ok(Some(ledger)),
            Some(Ok(ledger)) => format!("it has format version {}", ledger.version),
            Some(Err(error)) => error.to_string(),
        };
        tracing::warn!(file = %path.display(), "The ledger is unusable and will be rebuilt: {problem}");
        Ok(None)
    }

    /// The ledger's stamp, if there is a ledger.
    pub fn stamp(&self) -> Option<Stamp> {
        let file = fs::metadata(self.ledger_file()).ok()?;
        Some(Stamp([file.ino().cast_signed(), file.mtime(), file.mtime_nsec()]))
    }

    pub(super) fn save(&self, ledger: &Ledger) -> Result<()> {
        durable::write(&self.ledger_file(), &serde_json::to_vec(ledger)?, 0o600)
    }

    /// Where the content with this digest is kept.
    pub fn blob(&self, digest: Digest) -> PathBuf {
        self.blobs().join(digest.to_string())
    }

    /// Where a download goes until its digest is known.
    pub(super) fn incoming(&self, index: usize) -> PathBuf {
        self.blobs().join(format!("incoming-{index}"))
    }

    /// Whether the content is there and whole. It may share its inode with a file that somebody has edited.
    pub(super) fn holds(&self, digest: Digest) -> bool {
        Digest::of_file(&self.blob(digest)).is_ok_and(|found| found == digest)
    }

    /// A content's bytes, if they are there and whole.
    pub fn read(&self, digest: Digest) -> Option<Vec<u8>> {
        fs::read(self.blob(digest)).ok().filter(|bytes| Digest::of(bytes) == digest)
    }

    /// Gives back the space of every content but those in `keep`.
    pub(super) fn prune(&self, keep: &BTreeSet<Digest>) -> Result<()> {
        for entry in fs::read_dir(self.blobs())? {
            let entry = entry?;
            let digest = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if !digest.is_some_and(|digest| keep.contains(&digest)) {
                fs::remove_file(entry.path()).with_context(|| format!("cannot remove {}", entry.path().display()))?;
                fail_point::hit("pruned", entry.path().display());
            }
        }
        Ok(())
    }

    fn blobs(&self) -> PathBuf {
        self.dir.join("blobs")
    }

    fn ledger_file(&self) -> PathBuf {
        self.dir.join("ledger.json")
    }
}
