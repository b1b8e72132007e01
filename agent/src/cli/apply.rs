//! `apply`: one run of the engine, from a file.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use host::{Digest, Root};
use systemd::Systemd;

use super::{
    diff::{Changes, Detail},
    input, live,
    output::{self, Format},
};
use crate::apply::{
    Machine, Memory, Pass,
    plan::{self, Repairs},
    resolve::Resolved,
    store::Store,
};

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true).args(["root", "live"]))]
pub struct Arguments {
    /// An OperatingSystemConfig, or a Secret that holds one, as YAML or JSON; - is standard input
    #[arg(short, long)]
    file: PathBuf,
    /// Apply to this directory, with no systemd, cluster or root rights; nothing outside it is written
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Apply to this machine, restarting its units; needs root
    #[arg(long, conflicts_with = "host_name")]
    live: bool,
    /// The name that the files' hostName is compared with [default: the machine's]
    #[arg(long, value_name = "NAME")]
    host_name: Option<String>,
    /// The form of the report
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(arguments: &Arguments, config_dir: PathBuf) -> Result<ExitCode> {
    let machine = machine(arguments, config_dir)?;
    let bytes = input::read(&arguments.file)?;
    let mut request = input::request(&arguments.file, &bytes, arguments.host_name.as_deref(), &machine)?;
    if arguments.live {
        // An edited copy of the Secret still has its annotation, which the Node would then claim for another state.
        request.checksum = Digest::of(&bytes).to_string();
    }
    if Store::of(&machine.root)?.ledger()?.is_none() {
        // A refusal should not leave even our state directory behind.
        let preview = Resolved::preview(&request, &machine, &Default::default()).await?;
        plan::make(&machine, &preview.desired, &Default::default(), &Repairs::default())?;
    }
    if Store::of(&machine.root)?.is_locked() {
        output::note("waiting: another apply is under way");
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
    if let Some(systemd) = &machine.systemd {
        output::note(format_args!("applying config {}", output::short(&request.checksum)));
        live::see_through(&machine, systemd, pass).await?;
        return output::report(arguments.output, &changes.done()).map(|()| ExitCode::SUCCESS);
    }
    let left = pass.carry_out(&()).await?;
    output::report(arguments.output, &changes.done())?;
    ensure!(left.failures.is_empty(), "{}", left.failures.join("; "));
    Ok(ExitCode::SUCCESS)
}

fn machine(arguments: &Arguments, config_dir: PathBuf) -> Result<Machine> {
    let Some(dir) = &arguments.root else {
        let root = Root::live();
        ensure!(nix::unistd::geteuid().is_root(), "--live changes this machine: run it as root");
        ensure!(root.exists("/run/systemd/system"), "--live needs a running systemd: use --root for a directory");
        return Ok(Machine { root, config_dir, systemd: Some(Systemd::system()) });
    };
    let machine = input::directory(dir, config_dir)?;
    ensure!(!machine.root.is_live(), "--root is this machine's own /: name a directory, or pass --live");
    Ok(machine)
}
