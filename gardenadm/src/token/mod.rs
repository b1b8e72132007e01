//! `token`: bootstrap tokens, which are Secrets that the API server takes as logins.

mod create;
mod delete;
mod list;
mod value;

use anyhow::Result;

pub use self::{
    create::{parse_validity, register},
    value::Token,
};
use crate::output;

const SECRET_TYPE: &str = "bootstrap.kubernetes.io/token";

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the cluster's bootstrap tokens
    List(list::Args),
    /// Print a random token, without creating it in a cluster
    Generate,
    /// Create a bootstrap token in the cluster
    Create(create::Args),
    /// Delete bootstrap tokens from the cluster
    Delete(delete::Args),
}

pub async fn run(command: Command, flags: &crate::credentials::Flags) -> Result<()> {
    match command {
        Command::List(args) => list::run(args, flags).await,
        Command::Generate => output::result(&Token::generate()?.expose()),
        Command::Create(args) => create::run(args, flags).await,
        Command::Delete(args) => delete::run(args, flags).await,
    }
}
