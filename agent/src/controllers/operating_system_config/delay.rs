//! Spreads a change over a fleet: each Node's annotation says how long it waits.

use std::time::Duration;

use tokio::time::Instant;

use super::source::Source;
use crate::cluster::{Node, Resource, names::annotation};

#[derive(Default)]
pub struct Delay {
    seen: Option<Source>,
    /// The annotation's last good value.
    length: Duration,
    until: Option<Instant>,
}

impl Delay {
    /// The time before which `source` is not to be taken up, if that is still to come.
    ///
    /// Only a change waits: not the config that we find at the start, not a serial one, and none without a Node.
    pub fn hold(&mut self, source: &Source, node: Option<&Node>) -> Option<Instant> {
        let asked =
            node.and_then(|node| host::duration::parse(node.annotation(annotation::RECONCILIATION_DELAY)?).ok());
        self.length = asked.unwrap_or(self.length);
        let now = Instant::now();
        // A further change does not put off the one that waits.
        if self.seen.replace(source.clone()).is_some_and(|seen| seen.is_changed_by(source)) && self.until.is_none() {
            self.until = now.checked_add(self.length);
        }
        self.until = self.until.filter(|until| *until > now && !source.serial && node.is_some());
        self.until
    }
}
