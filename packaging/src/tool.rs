//! The programs that the packager calls.

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Runs `command` in a fixed locale and time zone, and gives what it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.env("LC_ALL", "C.UTF-8").env("TZ", "UTC").output();
    let output = output.with_context(|| format!("cannot run {program}: `make packages` installs it"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?)
}

/// Cargo, on this workspace as it is locked.
pub fn cargo(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args([subcommand, "--locked"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    command.env("RUSTC", rustc().get_program());
    command
}

/// The compiler that belongs to that Cargo.
pub fn rustc() -> Command {
    let beside = std::path::Path::new(env!("CARGO")).with_file_name("rustc");
    Command::new(if beside.exists() { beside } else { "rustc".into() })
}
