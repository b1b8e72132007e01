//! `make compare`: our agent against Gardener's Go agent.

use std::{fs, path::PathBuf, thread};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use testbed::{
    INIT_SCRIPT,
    compare::{series, swap},
};

/// Swaps the agents on one live node, and gives the same configs to one node of each.
#[derive(Parser)]
struct Arguments {
    /// The Go agent's program
    peer: PathBuf,
    /// Run only this part
    #[arg(long)]
    only: Option<Part>,
    /// Keep the files that the tests replay in this directory
    #[arg(long, value_name = "DIR")]
    record: Option<PathBuf>,
    /// Start the nodes of the series with this script, which takes the image as its argument
    #[arg(long, value_name = "FILE")]
    init_script: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Swap,
    Series,
}

fn main() -> Result<()> {
    let Arguments { peer, only, record, init_script } = Arguments::parse();
    let peer = fs::canonicalize(&peer).with_context(|| format!("cannot find {}", peer.display()))?;
    let script = match init_script {
        Some(path) => fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?,
        None => INIT_SCRIPT.to_owned(),
    };
    let passed = thread::scope(|scope| {
        let swap = (only != Some(Part::Series)).then(|| scope.spawn(|| swap::run(&peer, record.as_deref())));
        let series = (only != Some(Part::Swap)).then(|| scope.spawn(|| series::run(&peer, &script)));
        [swap, series].map(|part| part.is_none_or(|part| part.join().is_ok()))
    });
    ensure!(passed == [true; 2], "the comparison failed: see above");
    println!("The comparison passed.");
    Ok(())
}
