//! A kind of machine, and the programs that were built for it.

use std::{fs, path::PathBuf, process::Command, str::FromStr};

use anyhow::{Context, Error, Result, bail, ensure};

use crate::{product::Program, tool};

#[derive(Clone)]
pub struct Platform {
    pub target: String,
    /// As Debian and OCI call it.
    pub architecture: &'static str,
    /// As RPM calls it.
    pub machine: &'static str,
    programs: PathBuf,
}

impl FromStr for Platform {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (target, programs) = text.split_once('=').context("write it as TARGET=DIR")?;
        let (architecture, machine) = match target {
            "x86_64-unknown-linux-gnu" => ("amd64", "x86_64"),
            "aarch64-unknown-linux-gnu" => ("arm64", "aarch64"),
            _ => bail!("use x86_64-unknown-linux-gnu or aarch64-unknown-linux-gnu"),
        };
        Ok(Self { target: target.into(), architecture, machine, programs: programs.into() })
    }
}

impl Platform {
    /// A program's bytes, if it is fit to ship.
    pub fn read(&self, program: &Program, is_debug: bool) -> Result<Vec<u8>> {
        let mut path = self.programs.join(program.name);
        let headers = tool::run(Command::new("readelf").args(["--program-headers", "--wide"]).arg(&path))?;
        ensure!(!headers.contains(" INTERP "), "{} is not static: build it with packaging/build.sh", path.display());
        let scratch = tempfile::tempdir()?;
        if is_debug {
            let stripped = scratch.path().join(program.name);
            tool::run(Command::new("strip").arg("-o").arg(&stripped).arg(&path))?;
            path = stripped;
        }
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let (size, limit) = (bytes.len(), program.size_limit);
        ensure!(is_debug || size < limit, "{} has {size} bytes, but has to stay under {limit}", path.display());
        Ok(bytes)
    }
}
