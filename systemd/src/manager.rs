//! What we ask of the running systemd.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use anyhow::{Context, Result};
use serde::Serialize;
use tokio::sync::Mutex;
use zbus::{DynamicType, Message, OwnedObjectPath};

use crate::{
    Job, UnitName, UnitState,
    bus::{self, Bus, is_refusal},
    job::{Goal, Listener},
    state,
};

const MISSING: &[&str] = &["NoSuchUnit", "FileNotFound"];

/// A handle on systemd. Clones share one connection, which is made on first use and again after it is lost.
#[derive(Clone)]
pub struct Systemd {
    pub(crate) bus: Arc<Bus>,
    listener: Arc<Mutex<Weak<Listener>>>,
}

impl Systemd {
    /// The systemd on the system bus.
    pub fn system() -> Self {
        Self { bus: Arc::new(Bus::new(None)), listener: Arc::default() }
    }

    /// The systemd on the bus at a D-Bus address such as `unix:path=/run/dbus/system_bus_socket`.
    pub fn at(address: impl Into<String>) -> Self {
        Self { bus: Arc::new(Bus::new(Some(address.into()))), listener: Arc::default() }
    }

    /// Has systemd read all unit files again, and waits until it has.
    pub async fn reload(&self) -> Result<()> {
        self.call("Reload", &()).await.map(drop).context("cannot reload systemd")
    }

    /// Enables units for good, replacing links that are in the way.
    pub async fn enable(&self, units: &[UnitName]) -> Result<()> {
        if units.is_empty() {
            return Ok(());
        }
        let (runtime_only, force) = (false, true);
        let enabled = self.call("EnableUnitFiles", &(names(units), runtime_only, force)).await;
        enabled.map(drop).with_context(|| format!("cannot enable {}", summary(units)))
    }

    /// Disables units for good. A missing unit is disabled already.
    pub async fn disable(&self, units: &[UnitName]) -> Result<()> {
        if units.is_empty() || self.disable_if_present(units).await? || units.len() == 1 {
            return Ok(());
        }
        // One missing unit fails the whole call.
        for unit in units.chunks(1) {
            self.disable_if_present(unit).await?;
        }
        Ok(())
    }

    /// Queues a start.
    pub async fn start(&self, unit: &UnitName) -> Result<Job> {
        self.queue("StartUnit", unit, Goal::Up).await.with_context(|| format!("cannot start {unit}"))
    }

    /// Queues a restart, which also starts a stopped unit.
    pub async fn restart(&self, unit: &UnitName) -> Result<Job> {
        self.queue("RestartUnit", unit, Goal::Up).await.with_context(|| format!("cannot restart {unit}"))
    }

    /// Queues a restart that earlier failures cannot block: the unit may have been mended since.
    pub async fn restart_afresh(&self, unit: &UnitName) -> Result<Job> {
        self.reset_failed(unit).await?;
        self.restart(unit).await
    }

    /// Queues a stop. A unit that is not loaded is stopped already.
    pub async fn stop(&self, unit: &UnitName) -> Result<Job> {
        match self.queue("StopUnit", unit, Goal::Down).await {
            Err(error) if is_refusal(&error, MISSING) => Ok(Job::done()),
            queued => queued.with_context(|| format!("cannot stop {unit}")),
        }
    }

    /// Clears a unit's failure and its start limit. A unit that is not loaded has neither.
    pub async fn reset_failed(&self, unit: &UnitName) -> Result<()> {
        match self.call("ResetFailedUnit", &(unit.as_str(),)).await {
            Err(error) if is_refusal(&error, MISSING) => Ok(()),
            reset => reset.map(drop).with_context(|| format!("cannot reset {unit}")),
        }
    }

    /// How a unit stands. One that does not exist has the load state `not-found`.
    pub async fn state(&self, unit: &UnitName) -> Result<UnitState> {
        state::read(&self.bus, unit).await.with_context(|| format!("cannot read the state of {unit}"))
    }

    async fn disable_if_present(&self, units: &[UnitName]) -> Result<bool> {
        let runtime_only = false;
        match self.call("DisableUnitFiles", &(names(units), runtime_only)).await {
            Err(error) if is_refusal(&error, MISSING) => Ok(false),
            disabled => disabled.map(|_| true).with_context(|| format!("cannot disable {}", summary(units))),
        }
    }

    async fn queue(&self, method: &str, unit: &UnitName, goal: Goal) -> Result<Job> {
        // Listen first: a job can end before the reply that names it is read.
        let listener = self.listener().await?;
        let path: OwnedObjectPath = self.call(method, &(unit.as_str(), "replace")).await?.body().deserialize()?;
        Job::queued(self.clone(), listener, &path, unit.clone(), goal)
    }

    async fn listener(&self) -> Result<Arc<Listener>> {
        let connection = self.bus.connection().await?;
        let mut shared = self.listener.lock().await;
        if let Some(listener) = shared.upgrade().filter(|listener| listener.is_alive()) {
            return Ok(listener);
        }
        let listener = Arc::new(Listener::on(&connection).await?);
        *shared = Arc::downgrade(&listener);
        Ok(listener)
    }

    async fn call(&self, method: &str, body: &(impl Serialize + DynamicType + Sync)) -> Result<Message> {
        let reply = self.bus.call(bus::MANAGER_PATH, bus::MANAGER, method, body).await;
        host::fail_point::hit("called", method);
        reply
    }
}

impl fmt::Debug for Systemd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Systemd").finish_non_exhaustive()
    }
}

fn names(units: &[UnitName]) -> Vec<&str> {
    units.iter().map(UnitName::as_str).collect()
}

fn summary(units: &[UnitName]) -> String {
    match units.split_at_checked(5) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", names(first).join(", "), rest.len()),
        _ => names(units).join(", "),
    }
}
