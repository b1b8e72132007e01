//! `apply`: one run of the engine, from a file.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};

use super::{
    diff::{Changes, Detail},
    input,
    output::{self, Format},
};
use crate::apply::{
    Memory, Pass,
    plan::{self, Repairs},
    resolve::Resolved,
    store::Store,
};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// An OperatingSystemConfig, or a Secret that holds one, as YAML or JSON; - is standard input
    #[arg(short, long)]
    file: PathBuf,
    /// Apply to this directory, with no systemd, cluster or root rights; nothing outside it is written
    #[arg(long, value_name = "DIR")]
    root: PathBuf,
    /// The name that the files' hostName is compared with [default: the machine's]
    #[arg(long, value_name = "NAME")]
    host_name: Option<String>,
    /// The form of the report
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(arguments: &Arguments, config_dir: PathBuf) -> Result<ExitCode> {
    let machine = input::directory(&arguments.root, config_dir)?;
    ensure!(!machine.root.is_live(), "--root is this machine's own /: name a directory");
    let request = input::request(&arguments.file, arguments.host_name.as_deref(), &machine)?;
    if Store::of(&machine.root)?.ledger()?.is_none() {
        // A refusal should not leave even our state directory behind.
        let preview = Resolved::preview(&request, &machine, &Default::default()).await?;
        plan::make(&machine, &preview.desired, &Default::default(), &Repairs::default())?;
    }
    let mut memory = Memory::default();
    let mut pass = Pass::begin(&machine, &mut memory).await?;
    let repairs = if pass.needs_import() { pass.import(&request, None).await? } else { Repairs::default() };
    let resolved = pass.resolve(&request, &repairs).await?;
    let owed = plan::make(&machine, &resolved.desired, pass.ledger(), &repairs)?;
    let changes = Changes::new(&machine, &resolved, pass.ledger(), &owed, Detail::Names);
    if pass.is_news(&resolved, &owed) {
        pass.commit(&resolved, owed).await?;
    }
    let left = pass.carry_out(&()).await?;
    output::report(arguments.output, &changes.done())?;
    ensure!(left.failures.is_empty(), "{}", left.failures.join("; "));
    Ok(ExitCode::SUCCESS)
}
