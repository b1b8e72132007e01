//! The daemon's duties. Each controller is an `async fn run(Context) -> Result<()>` that retries its own failures.
//!
//! All share one task, so none may block for long. One that returns ends the process, which systemd starts again:
//! `Ok` is a wanted restart.

pub mod drift;
pub mod heartbeat;
pub mod operating_system_config;

use anyhow::Result;
use futures_util::{FutureExt, future::select_all};

use crate::context::Context;

/// Runs all controllers until one returns.
pub async fn run(context: Context) -> Result<()> {
    let controllers = [
        heartbeat::run(context.clone()).boxed_local(),
        drift::run(context.clone()).boxed_local(),
        operating_system_config::run(context.clone()).boxed_local(),
    ];
    select_all(controllers).await.0
}
