//! `upgrade`: makes the program that runs it the node's agent. Packages call it, as their copy is not the one that runs.

use std::{
    fs::{self, File},
    io,
    net::SocketAddr,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use host::{Root, durable, layout};
use systemd::{Systemd, UnitName};
use tokio::time::{Instant, sleep};

use super::{
    Machine, go_agent,
    guard::api_server_answers,
    store::Store,
    trial::{Probation, Verdict, health},
};
use crate::{osc::Osc, policy::Policy, probe::Probe};

const REPLACED_BINARY: &str = "/opt/bin/.gardener-node-agent.replaced";
const PERIOD: Duration = Duration::from_millis(500);
const JOB_DEADLINE: Duration = Duration::from_secs(100);

/// Puts this program in the agent's place and restarts a running agent. If that was healthy and the new one is not, the
/// old one comes back. Gives the line that tells what was done.
pub async fn run(root: Root, config_dir: &Path) -> Result<&'static str> {
    if !root.exists(layout::AGENT_BINARY) {
        return Ok("No agent has been set up on this machine yet.");
    }
    let (systemd, agent, store) = (Systemd::system(), UnitName::agent(), Store::of(&root)?);
    let machine = Machine { root: root.clone(), config_dir: config_dir.into(), systemd: Some(systemd.clone()) };
    let lock = store.lock().await?;
    if config_brings_the_agent(&root, &store)? {
        return Ok("This node's config brings its own agent, which stays as it is.");
    }
    let is_running = matches!(systemd.state(&agent).await?.active_state.as_str(), "active" | "activating");
    let address = store
        .ledger()?
        .unwrap_or_default()
        .agent_config(&root, config_dir)
        .ok()
        .map(|(_, config)| config.health_address);
    let mut probe = answered_probe(address).await;

    let (binary, replaced) = (root.entry(layout::AGENT_BINARY)?, root.entry(REPLACED_BINARY)?);
    if probe.is_none() && replaced.exists() {
        // An upgrade was cut short, and the agent that it kept is the last good one.
        probe = address.map(Probe::Healthz);
    } else {
        durable::remove(&replaced)?;
        fs::hard_link(&binary, &replaced).with_context(|| format!("cannot write {REPLACED_BINARY}"))?;
    }
    durable::write_with(&binary, 0o755, |copy| io::copy(&mut File::open("/proc/self/exe")?, copy).map(drop))?;
    if is_running {
        systemd.restart_afresh(&agent).await?.wait(JOB_DEADLINE).await;
    }
    drop(lock);

    let rollback = Policy::load_or_default(&root).rollback;
    let probe = probe.filter(|_| is_running && rollback.enabled);
    if let Some(probe) = probe
        && let Some(why) = failure(&machine, &systemd, probe, Probation::new(rollback.terms)).await
    {
        // Meanwhile a config may have brought an agent, which has a guard of its own.
        if !config_brings_the_agent(&root, &store)? {
            durable::install(&replaced, &binary, 0o755)?;
            systemd.restart_afresh(&agent).await?.wait(JOB_DEADLINE).await;
            bail!("the previous agent is back, as the new one {why}: see journalctl -u {agent}");
        }
    }
    durable::remove(&replaced)?;
    Ok(match probe {
        Some(_) => "The new agent is running.",
        None if is_running => "The new agent was started, and is not watched: see `gardener-node-agent status`.",
        None => "The new agent is in place, and was not started.",
    })
}

fn config_brings_the_agent(root: &Root, store: &Store) -> Result<bool> {
    if let Some(ledger) = store.ledger()?.filter(|_| !go_agent::has_been_here(root)) {
        return Ok(ledger.state.files.contains_key(layout::AGENT_BINARY));
    }
    let Some(bytes) = root.read(layout::LAST_APPLIED)? else { return Ok(false) };
    let osc = Osc::decode(&bytes).with_context(|| format!("{} is damaged: remove it", layout::LAST_APPLIED))?;
    Ok(osc.files.iter().any(|file| file.path.as_str() == layout::AGENT_BINARY))
}

/// The strictest probe that the running agent answers.
async fn answered_probe(address: Option<SocketAddr>) -> Option<Probe> {
    for probe in [Probe::Readyz(address?), Probe::Healthz(address?)] {
        if probe.ask().await.is_ok() {
            return Some(probe);
        }
    }
    None
}

async fn failure(machine: &Machine, systemd: &Systemd, probe: Probe, mut record: Probation) -> Option<String> {
    loop {
        let started = Instant::now();
        sleep(PERIOD).await;
        // No agent gets ready without the API server.
        let probe = match probe {
            Probe::Readyz(address) if !api_server_answers(machine).await => Probe::Healthz(address),
            probe => probe,
        };
        let look = health(systemd, &UnitName::agent(), Some(probe)).await;
        match record.observe(look.unwrap_or_else(|error| Err(format!("{error:#}"))), started.elapsed()) {
            Verdict::Open => {}
            Verdict::Passed => return None,
            Verdict::Failed(why) => return Some(why),
        }
    }
}
