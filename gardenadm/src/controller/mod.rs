//! `controller`: the cluster's side of a join, where there is no Gardener to play it.

mod approver;
mod election;
mod rules;

use std::{cell::Cell, net::SocketAddr};

use agent::{http_server, metrics::text::Page};
use anyhow::Result;
use http::StatusCode;
use tokio::signal::unix::{SignalKind, signal};

use self::election::Election;
use crate::credentials::Flags;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  gardenadm controller --listen 127.0.0.1:2753")]
pub struct Args {
    /// Serve /healthz, /readyz and /metrics at this address
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
}

/// What the probes and the metrics show.
#[derive(Default)]
struct Gauges {
    /// Whether the last look at the leader's Lease succeeded.
    is_connected: Cell<bool>,
    is_leader: Cell<bool>,
    approved: Cell<u64>,
    denied: Cell<u64>,
    errors: Cell<u64>,
}

pub async fn run(args: Args, flags: &Flags) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let gauges = Gauges::default();
    let serve = async {
        match args.listen {
            Some(address) => http_server::serve(address, "--listen", &|path| gauges.page(path)).await,
            None => std::future::pending().await,
        }
    };
    flags
        .run(async |api| {
            let election = Election::new(api, &gauges)?;
            tokio::select! {
                never = election.lead(async || approver::run(api, &gauges).await) => match never {},
                never = serve => match never {},
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            election.resign().await;
            Ok(())
        })
        .await
}

impl Gauges {
    fn page(&self, path: &str) -> Option<(StatusCode, String)> {
        match path {
            "/readyz" if !self.is_connected.get() => {
                Some((StatusCode::SERVICE_UNAVAILABLE, "the API server does not answer".into()))
            }
            "/healthz" | "/readyz" => Some((StatusCode::OK, "ok".into())),
            "/metrics" => {
                let mut page = Page::default();
                page.gauge("gardenadm_controller_leader", "Whether this process does the work.")
                    .sample(&[], u8::from(self.is_leader.get()))
                    .counter("gardenadm_controller_certificate_requests_total", "Requests that were decided.")
                    .sample(&[("verdict", "approved")], self.approved.get())
                    .sample(&[("verdict", "denied")], self.denied.get())
                    .counter("gardenadm_controller_errors_total", "Decisions that failed, to be tried again.")
                    .sample(&[], self.errors.get());
                Some((StatusCode::OK, page.finish()))
            }
            _ => None,
        }
    }
}
