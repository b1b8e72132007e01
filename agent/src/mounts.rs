//! The kernel's table of mounts. Unlike device numbers, it also shows bind mounts.

use std::{
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use host::root::if_present;
use nix::mount::{MntFlags, umount2};

const DEADLINE: Duration = Duration::from_mins(2);
const TABLE: &str = "/proc/self/mountinfo";

#[derive(Debug, PartialEq)]
struct Mount {
    device: String,
    point: PathBuf,
}

/// The `MAJOR:MINOR` of what is mounted on `dir` itself.
pub fn device_at(dir: &Path) -> Result<Option<String>> {
    let Some(dir) = real(dir)? else { return Ok(None) };
    Ok(table()?.into_iter().rfind(|mount| mount.point == dir).map(|mount| mount.device))
}

/// Whether the device with this `MAJOR:MINOR` is mounted anywhere.
pub fn is_mounted(device: &str) -> Result<bool> {
    Ok(table()?.iter().any(|mount| mount.device == device))
}

/// Succeeds only once nothing is mounted below `dir`. A mount on `dir` itself stays.
pub fn unmount_below(dir: &Path) -> Result<()> {
    let Some(dir) = real(dir)? else { return Ok(()) };
    let (mut before, mut failure) = (usize::MAX, String::new());
    // One mount can hide another, so go round for as long as they get fewer.
    loop {
        let mut below = table()?;
        below.retain(|mount| mount.point != dir && mount.point.starts_with(&dir));
        let Some(last) = below.last() else { return Ok(()) };
        if below.len() >= before {
            bail!("cannot unmount {}{failure}: end what uses it, and try again", last.point.display());
        }
        before = below.len();
        failure.clear();
        for Mount { point, .. } in below.into_iter().rev() {
            let what = format!("unmount {}", point.display());
            if let Err(errno) = within(DEADLINE, &what, move || umount2(&point, MntFlags::UMOUNT_NOFOLLOW))?
                && failure.is_empty()
            {
                failure = format!(" ({})", errno.desc());
            }
        }
    }
}

/// Flushes every file system.
pub fn sync() -> Result<()> {
    within(DEADLINE, "flush the file systems", nix::unistd::sync)
}

/// A network volume whose server has gone blocks such calls for good.
fn within<T: Send + 'static>(deadline: Duration, what: &str, call: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (sender, answer) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(call()).is_ok()).with_context(|| format!("cannot {what}"))?;
    let cure = "unmount dead network volumes with umount --force --lazy, and try again";
    answer.recv_timeout(deadline).map_err(|_| anyhow!("cannot {what} within {deadline:?}: {cure}"))
}

fn real(dir: &Path) -> Result<Option<PathBuf>> {
    if_present(fs::canonicalize(dir)).with_context(|| format!("cannot find {}", dir.display()))
}

fn table() -> Result<Vec<Mount>> {
    Ok(parse(&fs::read(TABLE).with_context(|| format!("cannot read {TABLE}"))?))
}

fn parse(table: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let mut fields = line.split(|byte| *byte == b' ');
        Some(Mount { device: String::from_utf8_lossy(fields.nth(2)?).into_owned(), point: unescape(fields.nth(1)?) })
    };
    table.split(|byte| *byte == b'\n').filter_map(mount).collect()
}

/// White space and backslashes are written as `\ooo`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let [first, rest @ ..] = field {
        let digits = rest.get(..3).filter(|_| *first == b'\\');
        let escaped = digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        path.push(escaped.unwrap_or(*first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_hangs_is_named() {
        let error = within(Duration::from_millis(1), "unmount /nfs", || thread::sleep(DEADLINE)).unwrap_err();
        assert!(error.to_string().starts_with("cannot unmount /nfs within"), "{error}");
    }

    #[test]
    fn reads_any_name() {
        let point = OsString::from_vec(b"/a b\\040\n\xff".to_vec()).into();
        let table = b"36 35 98:0 /source /a\\040b\\134040\\012\xff rw - ext4 /dev/vda rw\n";
        assert_eq!(parse(table), [Mount { device: "98:0".into(), point }]);
    }
}
