//! `/healthz` and `/readyz`, which tell whether the watches have their first answer.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use host::retry::Retry;
use http::{Response, StatusCode};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    sync::watch::Receiver,
    task::JoinSet,
    time::{Instant, timeout},
};

use crate::{
    cluster::{NodeView, SecretView},
    config::Config,
};

/// How long the watches may be without an answer before the agent counts as unhealthy.
const PATIENCE: Duration = Duration::from_secs(180);
/// The port is open to all, so its clients get only so much of us.
const MAX_CLIENTS: usize = 32;
const CLIENT_DEADLINE: Duration = Duration::from_secs(5);
const MAX_REQUEST: usize = 16 << 10;

/// Since when a watch has been without its first answer, if one is.
type Unsynced = Option<Instant>;

/// Serves on the config's address, also after that changes.
pub(super) async fn serve(
    mut config: Receiver<Arc<Config>>,
    mut node: Receiver<NodeView>,
    mut secret: Receiver<SecretView>,
) -> Result<()> {
    let unsynced = tokio::sync::watch::Sender::new(Some(Instant::now()));
    let track = async {
        loop {
            let unknown = *node.borrow() == NodeView::Unknown || *secret.borrow() == SecretView::Unknown;
            unsynced.send_modify(|since| *since = unknown.then(|| since.unwrap_or_else(Instant::now)));
            tokio::select! {
                changed = node.changed() => changed?,
                changed = secret.changed() => changed?,
            }
        }
    };
    let listen = async {
        loop {
            let address = config.borrow().health_address;
            tokio::select! {
                moved = config.wait_for(|config| config.health_address != address) => drop(moved?),
                never = listen(address, unsynced.subscribe()) => match never {},
            }
        }
    };
    tokio::select! { outcome = track => outcome, outcome = listen => outcome }
}

async fn listen(address: SocketAddr, unsynced: Receiver<Unsynced>) -> Infallible {
    let mut retry = Retry::new(Duration::from_millis(100), Duration::from_secs(30));
    let mut told = false;
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut told, true) => tracing::warn!(
                "Cannot serve /healthz on {address} ({error}); trying on: free the port, or change server.healthProbes"
            ),
            Err(_) => {}
        }
        retry.wait().await;
    };
    retry.reset();
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = clients.join_next() => {}
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok((stream, _)) => {
                    let unsynced = unsynced.clone();
                    let service = service_fn(move |request| {
                        let unsynced_for = unsynced.borrow().map(|since| since.elapsed());
                        std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), unsynced_for)))
                    });
                    let mut http = http1::Builder::new();
                    http.keep_alive(false).max_buf_size(MAX_REQUEST);
                    clients.spawn(timeout(CLIENT_DEADLINE, http.serve_connection(TokioIo::new(stream), service)));
                }
                Err(error) => {
                    tracing::debug!("Cannot accept a health probe: {error}");
                    retry.wait().await;
                }
            },
        }
    }
}

fn answer(path: &str, unsynced_for: Option<Duration>) -> Response<Full<Bytes>> {
    let well = match path.trim_end_matches('/') {
        "/healthz/ping" => Some(true),
        "/healthz" | "/healthz/informer-sync" => Some(unsynced_for.is_none_or(|time| time < PATIENCE)),
        "/readyz" | "/readyz/informer-sync" => Some(unsynced_for.is_none()),
        _ => None,
    };
    let (status, text) = match well {
        Some(true) => (StatusCode::OK, "ok"),
        Some(false) => (StatusCode::INTERNAL_SERVER_ERROR, "the watches are not synced"),
        None => (StatusCode::NOT_FOUND, "not found"),
    };
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readiness_needs_synced_watches_and_health_has_patience() {
        for (unsynced_for, health, ready) in [(None, 200, 200), (Some(179), 200, 500), (Some(180), 500, 500)] {
            let status = |path| answer(path, unsynced_for.map(Duration::from_secs)).status().as_u16();
            assert_eq!([status("/healthz"), status("/readyz"), status("/other")], [health, ready, 404]);
        }
    }
}
