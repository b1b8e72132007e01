//! What a pass has found, as a table, as JSON, in the log and as metrics.

use std::{cell::RefCell, collections::BTreeMap};

use agent::metrics::text::Page;
use anyhow::Result;
use host::progress::Progress;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::object::Id;
use crate::output::{self, Format};

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    #[serde(rename = "name")]
    target: String,
    /// Why the pass ended early.
    pub error: Option<String>,
    pub rows: Vec<Row>,
}

#[derive(PartialEq, Serialize)]
pub struct Row {
    pub secret: String,
    /// None if the row is about the Secret.
    pub object: Option<Id>,
    pub state: State,
    pub healthy: Option<bool>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum State {
    Applied,
    Ignored,
    Kept,
    Created,
    Updated,
    Deleted,
    WouldCreate,
    WouldUpdate,
    WouldDelete,
    Deleting,
    // From here on they are failures.
    Held,
    Failed,
    NotOurs,
    Duplicate,
    BadSelector,
    DecodingFailed,
}

impl Row {
    pub fn of_secret(secret: &str, state: State, message: String) -> Self {
        Self { secret: secret.into(), object: None, state, healthy: None, message }
    }

    fn object_name(&self) -> String {
        self.object.as_ref().map_or("-".into(), Id::to_string)
    }
}

impl Report {
    pub fn new(target: &str) -> Self {
        Self { target: target.into(), error: None, rows: Vec::new() }
    }

    pub fn has_succeeded(&self) -> bool {
        self.error.is_none() && self.rows.iter().all(|row| row.state < State::Held)
    }

    pub fn is_well(&self) -> bool {
        self.error.is_none() && self.rows.iter().all(|row| row.state <= State::Kept && row.healthy != Some(false))
    }

    /// Whether trying again soon would change nothing.
    pub fn is_final(&self) -> bool {
        self.error.is_none() && !self.rows.iter().any(|row| matches!(row.state, State::Deleting | State::Failed))
    }

    pub fn has_changed(&self, id: &Id) -> bool {
        let is_change =
            |state| matches!(state, State::Created | State::Updated | State::WouldCreate | State::WouldUpdate);
        self.rows.iter().any(|row| row.object.as_ref() == Some(id) && is_change(row.state))
    }

    /// Changes, and the troubles that `earlier` did not have.
    fn log(&self, earlier: Option<&Self>) {
        let target = &self.target;
        if let Some(error) = self.error.as_ref().filter(|_| earlier.is_none_or(|it| it.error != self.error)) {
            tracing::warn!(target, "Cannot finish the pass: {error}");
        }
        for row @ Row { secret, state, message, .. } in &self.rows {
            if matches!(state, State::Created | State::Updated | State::Deleted) {
                tracing::info!(target, secret, "{state:?} {}", row.object_name());
            } else if !message.is_empty() && earlier.is_none_or(|it| !it.rows.contains(row)) {
                tracing::warn!(target, secret, "{state:?} {}: {message}", row.object_name());
            }
        }
    }
}

pub fn render(reports: &[Report], format: Format) -> Result<String> {
    if let Format::Json = format {
        return Ok(serde_json::to_string_pretty(&json!({"version": FORMAT_VERSION, "targets": reports}))?);
    }
    let line = |cells: [&str; 6]| cells.map(str::to_owned).to_vec();
    let mut lines = vec![line(["TARGET", "SECRET", "OBJECT", "STATE", "HEALTHY", "MESSAGE"])];
    for Report { target, error, rows } in reports {
        for row in rows {
            let healthy = row.healthy.map_or("-", |healthy| if healthy { "yes" } else { "no" });
            lines.push(line([
                target,
                &row.secret,
                &row.object_name(),
                &format!("{:?}", row.state),
                healthy,
                &row.message,
            ]));
        }
        lines.extend(error.iter().map(|error| line([target, "-", "-", "TargetFailed", "-", error])));
    }
    Ok(output::table(&lines))
}

/// What the leader knows. Other processes have no samples.
#[derive(Default)]
pub struct Metrics {
    /// Each target's last pass, and when one last succeeded.
    targets: RefCell<BTreeMap<String, (Report, i64)>>,
    /// It waits while the source cannot be watched.
    watch: RefCell<Option<Progress>>,
}

pub(super) struct Leading<'a>(&'a Metrics);

impl Drop for Leading<'_> {
    fn drop(&mut self) {
        self.0.targets.take();
        self.0.watch.take();
    }
}

impl Metrics {
    pub(super) fn lead(&self, watch: &Progress) -> Leading<'_> {
        self.watch.replace(Some(watch.clone()));
        Leading(self)
    }

    pub(super) fn record(&self, report: Report) {
        let mut targets = self.targets.borrow_mut();
        let earlier = targets.get(&report.target);
        report.log(earlier.map(|(report, _)| report));
        let success = if report.has_succeeded() { Timestamp::now().as_second() } else { earlier.map_or(0, |it| it.1) };
        targets.insert(report.target.clone(), (report, success));
    }

    pub fn write(&self, page: &mut Page) {
        page.gauge("gardenadm_static_manifests_source_up", "Whether the source's Secrets are being watched.");
        if let Some(watch) = &*self.watch.borrow() {
            page.sample(&[], u8::from(watch.report().waiting.is_empty()));
        }
        let targets = self.targets.borrow();
        let mut gauge = |name: &str, help: &str, value: &dyn Fn(&Report, i64) -> i64| {
            page.gauge(&format!("gardenadm_static_manifests_{name}"), help);
            for (target, (report, success)) in targets.iter() {
                page.sample(&[("target", target)], value(report, *success));
            }
        };
        gauge("target_up", "Whether the last pass got to its end.", &|report, _| report.error.is_none().into());
        gauge("last_success_timestamp_seconds", "When a pass last had no failure.", &|_, success| success);
        gauge("unhealthy_objects", "Objects that fail their health check.", &|report, _| {
            report.rows.iter().map(|row| i64::from(row.healthy == Some(false))).sum()
        });
        page.gauge("gardenadm_static_manifests_objects", "The rows of the last pass, by their state.");
        for (target, (report, _)) in targets.iter() {
            let mut counts = BTreeMap::<_, u64>::new();
            report.rows.iter().for_each(|row| *counts.entry(row.state).or_default() += 1);
            for (state, count) in counts {
                page.sample(&[("target", target), ("state", &format!("{state:?}"))], count);
            }
        }
    }
}
