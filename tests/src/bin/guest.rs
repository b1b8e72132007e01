//! Runs the testbed's commands inside a VM. Its one argument is the VM's address.

use anyhow::{Context, Result};

fn main() -> Result<()> {
    let address = std::env::args().nth(1).context("give the address to listen on")?;
    Ok(testbed::guest::serve(address.parse()?)?)
}
