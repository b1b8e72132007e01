//! What a pass has found, as a table, as JSON and in the log.

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::object::Id;
use crate::output::{self, Format};

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    #[serde(rename = "name")]
    pub target: String,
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
    pub fn log(&self, earlier: Option<&Self>) {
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
