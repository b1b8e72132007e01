//! Fetches gardener-node-agent onto a new machine, installs it and runs its `bootstrap`.

mod cli;
mod install;

use std::{ffi::OsString, process::ExitCode, time::Duration};

use clap::{CommandFactory, Parser};
use host::{Root, logging, startup};

/// The name of the program, and of its progress report.
pub const PROGRAM: &str = "gardener-node-init";
/// No attempt starts later than this. systemd then runs us again, with its environment file read afresh.
const PATIENCE: Duration = Duration::from_secs(5 * 60);

/// The command line, for manual pages and completions.
pub fn command() -> clap::Command {
    cli::Arguments::command()
}

/// Runs the program on this machine. `args` starts with the program's name.
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let job = match cli::Arguments::try_parse_from(args).and_then(cli::Arguments::into_job) {
        Ok(job) => job,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    logging::configure(logging::Level::Info, logging::Format::Text);
    match startup::runtime().and_then(|runtime| runtime.block_on(job.run(&Root::live(), PATIENCE))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("Giving up: {error:#}");
            ExitCode::FAILURE
        }
    }
}
