//! inotify on every directory along our paths, so that a directory or a link may go and come back.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs, io,
    os::fd::{AsFd, AsRawFd, RawFd},
    path::{Path, PathBuf},
};

use host::{Root, layout::UNIT_DIR};
use nix::{
    errno::Errno,
    sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent, WatchDescriptor},
};
use tokio::io::{Interest, unix::AsyncFd};

/// Without `IN_MODIFY`, which would wake us for each line of a neighbour's log.
const CHANGES: Flags = Flags::IN_CLOSE_WRITE
    .union(Flags::IN_ATTRIB)
    .union(Flags::IN_CREATE)
    .union(Flags::IN_DELETE)
    .union(Flags::IN_MOVE)
    .union(Flags::IN_ONLYDIR);
const LINKS_FOLLOWED: usize = 4;
/// A flood of events is read in turns, as all controllers share one thread.
const READS_PER_TURN: usize = 64;

/// What has to be looked at again.
#[derive(Debug, PartialEq)]
pub enum Touched {
    All,
    /// These paths, and all beneath them.
    Paths(BTreeSet<PathBuf>),
}

impl Touched {
    pub const NOTHING: Self = Self::Paths(BTreeSet::new());

    pub fn covers(&self, path: impl AsRef<Path>) -> bool {
        match self {
            Self::All => true,
            Self::Paths(paths) => path.as_ref().ancestors().any(|above| paths.contains(above)),
        }
    }

    /// Whether any unit's enablement may have changed.
    pub fn concerns_units(&self) -> bool {
        self.covers(UNIT_DIR) || matches!(self, Self::Paths(paths) if paths.iter().any(|it| it.starts_with(UNIT_DIR)))
    }

    fn add(&mut self, path: &Path) {
        if let Self::Paths(paths) = self {
            paths.insert(path.to_owned());
        }
    }
}

/// For each watched directory: a name in it, or `None` for any name, and the path of ours that depends on it.
type Routes = BTreeMap<WatchDescriptor, BTreeSet<(Option<OsString>, PathBuf)>>;

struct Queue(Inotify);

impl Queue {
    #[allow(unsafe_code)]
    fn open() -> io::Result<AsyncFd<Self>> {
        let queue = Self(Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?);
        // SAFETY: the queue owns its descriptor, and is never replaced inside the `AsyncFd`.
        Ok(unsafe { AsyncFd::register_with_interest(queue, Interest::READABLE) }?)
    }
}

impl AsRawFd for Queue {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

pub struct Watches {
    root: Root,
    /// None while the kernel refuses one. The sweep works without.
    queue: Option<AsyncFd<Queue>>,
    routes: Routes,
    is_incomplete: bool,
}

impl Watches {
    pub fn new(root: Root) -> Self {
        Self { root, queue: None, routes: Routes::new(), is_incomplete: false }
    }

    /// Watches these paths and the units' links, as the directories stand now, and nothing else.
    pub fn arm<'a>(&mut self, paths: impl Iterator<Item = &'a Path>) {
        let earlier = std::mem::take(&mut self.routes);
        let outcome = self.add_all(paths);
        if let Some(queue) = &self.queue {
            for unused in earlier.keys().filter(|watch| !self.routes.contains_key(watch)) {
                // It is gone already if its directory is.
                let _ = queue.get_ref().0.rm_watch(*unused);
            }
        }
        if let (Err(error), false) = (&outcome, self.is_incomplete) {
            tracing::warn!("Some drift will be seen only by the sweep; check the fs.inotify limits: {error}");
        }
        self.is_incomplete = outcome.is_err();
    }

    fn add_all<'a>(&mut self, paths: impl Iterator<Item = &'a Path>) -> io::Result<()> {
        if self.queue.is_none() {
            self.queue = Some(Queue::open()?);
        }
        let units = Path::new(UNIT_DIR);
        // In this order a directory is watched before we look into it, so nothing can appear unseen.
        let steps: BTreeSet<_> = paths.chain([units]).flat_map(Path::ancestors).collect();
        let mut outcome = Ok(());
        for step in steps {
            outcome = outcome.and(self.add_entry(step, step, LINKS_FOLLOWED));
        }
        outcome = outcome.and(self.add(units, None, units));
        for entry in self.root.follow(units).into_iter().flat_map(fs::read_dir).flatten().flatten() {
            let dir = units.join(entry.file_name());
            if systemd::install::is_link_dir(&dir) {
                outcome = outcome.and(self.add(&dir, None, &dir));
            }
        }
        outcome
    }

    /// Watches one directory entry and, if it is a link, the way to its target.
    fn add_entry(&mut self, entry: &Path, ours: &Path, links: usize) -> io::Result<()> {
        let (Some(dir), Some(name)) = (entry.parent(), entry.file_name()) else { return Ok(()) };
        self.add(dir, Some(name.to_owned()), ours)?;
        let target = self.root.entry(entry).ok().and_then(|real| fs::read_link(real).ok());
        let Some(target) = target.filter(|_| links > 0).map(|target| dir.join(target)) else { return Ok(()) };
        let steps: Vec<_> = target.ancestors().collect();
        steps.into_iter().rev().try_for_each(|step| self.add_entry(step, ours, links - 1))
    }

    fn add(&mut self, dir: &Path, name: Option<OsString>, ours: &Path) -> io::Result<()> {
        let (Some(queue), Ok(real)) = (&self.queue, self.root.follow(dir)) else { return Ok(()) };
        match queue.get_ref().0.add_watch(&real, CHANGES) {
            Ok(watch) => drop(self.routes.entry(watch).or_default().insert((name, ours.to_owned()))),
            // The directory above tells when it is back.
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Waits for a change to something of ours. Nothing is lost if it is cancelled.
    pub async fn next(&self) -> Touched {
        while let Some(queue) = &self.queue
            && let Ok(mut ready) = queue.readable().await
        {
            let mut touched = Touched::NOTHING;
            if self.drain(&mut touched) {
                ready.clear_ready();
            }
            if touched != Touched::NOTHING {
                return touched;
            }
            tokio::task::yield_now().await;
        }
        std::future::pending().await
    }

    /// Adds what is queued, and tells whether that was all.
    pub fn drain(&self, touched: &mut Touched) -> bool {
        let Some(queue) = &self.queue else { return true };
        for _ in 0..READS_PER_TURN {
            let Ok(events) = queue.get_ref().0.read_events() else { return true };
            events.iter().for_each(|event| self.note(event, touched));
        }
        false
    }

    fn note(&self, event: &InotifyEvent, touched: &mut Touched) {
        if event.mask.contains(Flags::IN_Q_OVERFLOW) {
            *touched = Touched::All;
        }
        let dir_is_gone = event.mask.intersects(Flags::IN_IGNORED | Flags::IN_UNMOUNT);
        for (name, ours) in self.routes.get(&event.wd).into_iter().flatten() {
            if dir_is_gone || name.is_none() || *name == event.name {
                touched.add(ours);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    const OURS: &str = "/etc/app/ours";

    /// What `change` touches, from a fresh start.
    fn after(watches: &mut Watches, change: impl FnOnce()) -> Touched {
        watches.arm([Path::new(OURS)].into_iter());
        while !watches.drain(&mut Touched::All) {}
        change();
        let mut touched = Touched::NOTHING;
        while !watches.drain(&mut touched) {}
        touched
    }

    #[tokio::test]
    async fn follows_directories_and_links_that_go_and_return_and_ignores_neighbours() {
        let dir = tempfile::tempdir().unwrap();
        let at = |path: &str| dir.path().join(path);
        let watches = &mut Watches::new(Root::at(dir.path()));
        assert!(after(watches, || fs::create_dir_all(at("etc/app")).unwrap()).covers(OURS));
        assert_eq!(after(watches, || fs::write(at("etc/app/theirs"), "").unwrap()), Touched::NOTHING);
        let write = || fs::write(at("etc/app/ours"), "").unwrap();
        assert_eq!(after(watches, write), Touched::Paths([OURS.into()].into()));
        assert!(after(watches, || fs::rename(at("etc/app"), at("moved")).unwrap()).covers(OURS));
        assert!(after(watches, || symlink("../real", at("etc/app")).unwrap()).covers(OURS));
        assert!(after(watches, || fs::rename(at("moved"), at("real")).unwrap()).covers(OURS));
        assert!(after(watches, write).covers(OURS));
    }

    #[tokio::test]
    async fn an_overflow_touches_all() {
        let watches = Watches::new(Root::at("/nowhere"));
        let dir = tempfile::tempdir().unwrap();
        let wd = Inotify::init(InitFlags::IN_CLOEXEC).unwrap().add_watch(dir.path(), CHANGES).unwrap();
        let mut touched = Touched::NOTHING;
        watches.note(&InotifyEvent { wd, mask: Flags::IN_Q_OVERFLOW, cookie: 0, name: None }, &mut touched);
        assert_eq!(touched, Touched::All);
    }
}
