//! The way back: an ordinary plan, whose desired state is what the trial has recorded.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use anyhow::Result;
use host::{Digest, NodePath, layout, retry::Retry};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use systemd::UnitName;

use super::{FileBefore, Trial};
use crate::{
    apply::{
        Pass,
        desired::{FileSpec, Origin},
        history::{Kind, Outcome},
        ledger::{Command, Ledger, Link, Owed, Verb},
        plan::{self, Repairs},
        resolve::Resolved,
    },
    policy::Policy,
    probe::Probe,
};

/// The cluster moves on while we go back, so the old bytes of these may no longer be accepted.
const CREDENTIALS: [&str; 5] = [
    layout::CLUSTER_CA,
    "/var/lib/kubelet/ca.crt",
    "/var/lib/ca-certificates-local",
    "/etc/pki/trust/anchors",
    "/var/lib/gardener-user-authorized-keys",
];
const FIRST_RETRY: Duration = Duration::from_mins(30);
const LONGEST_RETRY: Duration = Duration::from_hours(24);

/// A config that was rolled back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rejected {
    /// Its id.
    pub checksum: String,
    /// Why.
    pub reason: String,
    /// How often it has been tried.
    pub attempts: u32,
    /// When it is tried again, unless it changes first.
    pub retry_at: Timestamp,
    /// The units that were watched, with their probes.
    #[serde(default)]
    pub watched: BTreeMap<UnitName, Option<Probe>>,
}

impl Rejected {
    /// The time until the next attempt, if it is still to come. A clock that jumps back cannot put it off for good.
    pub fn rest(&self) -> Option<Duration> {
        let left = Duration::try_from(self.retry_at.duration_since(Timestamp::now())).ok();
        left.filter(|left| *left <= LONGEST_RETRY)
    }

    fn after(earlier: Option<&Self>, checksum: &str, reason: &str, trial: &Trial) -> Self {
        let attempts = earlier.filter(|earlier| earlier.checksum == checksum).map_or(0, |earlier| earlier.attempts) + 1;
        let mut retry = Retry::new(FIRST_RETRY, LONGEST_RETRY);
        let delay = (0..attempts.min(10)).fold(FIRST_RETRY, |_, _| retry.delay());
        let retry_at = Timestamp::now().saturating_add(delay).unwrap_or(Timestamp::MAX);
        Self {
            checksum: checksum.to_owned(),
            reason: reason.to_owned(),
            attempts,
            retry_at,
            watched: trial.watched.clone(),
        }
    }
}

/// Those of a config's files that a rollback leaves as they are.
pub(super) fn credentials(resolved: &Resolved, policy: &Policy, config_dir: &Path) -> BTreeSet<NodePath> {
    let tokens = resolved.agent_config(config_dir).map(|config| config.tokens).unwrap_or_default();
    let files = resolved.desired.files.iter().filter(|(path, spec)| {
        spec.origin == Origin::Secret
            || CREDENTIALS.iter().any(|listed| path.as_str() == *listed || path.is_beneath(listed))
            || policy.rollback.keep.cover(path)
    });
    files.map(|(path, _)| path.clone()).chain(tokens.into_iter().map(|token| token.path)).collect()
}

impl Pass<'_> {
    /// Commits the return to the state before the open trial.
    pub(in crate::apply) async fn roll_back(&mut self, reason: &str) -> Result<()> {
        let Some(mut trial) = self.ledger.trial.clone() else { return Ok(()) };
        tracing::warn!(checksum = self.ledger.state.checksum, "Rolling back: {reason}");
        let renewed = self.keep_credentials(&mut trial)?;
        let (resolved, repairs) = self.before_images(&trial);
        let mut owed = plan::make(self.machine, &resolved.desired, &self.ledger, &repairs)?;
        remove_what_was_added(&trial, &mut owed);
        self.restore_units(&trial, &renewed, &mut owed).await?;

        let mut next = Ledger {
            rejected: Some(Rejected::after(self.ledger.rejected.as_ref(), &self.ledger.state.checksum, reason, &trial)),
            state: trial.previous,
            trial: None,
            owed,
            ..self.ledger.clone()
        };
        next.close_generation(Outcome::RolledBack(reason.to_owned()));
        self.commit_as(Kind::Rollback, &resolved, next).await
    }

    /// Makes the new credentials part of the state to go back to. No document has them, so the store takes them.
    /// Returns those that have changed.
    fn keep_credentials(&self, trial: &mut Trial) -> Result<BTreeSet<NodePath>> {
        let mut renewed = BTreeSet::new();
        for path in &trial.credentials {
            let Some(spec) = self.ledger.state.files.get(path).filter(|_| trial.files.contains_key(path)) else {
                trial.files.remove(path);
                continue;
            };
            if matches!(self.preserve(path, &mut BTreeSet::new())?, FileBefore::File { digest, .. } if digest == spec.digest)
            {
                let origin = if spec.origin == Origin::Inline { Origin::Secret } else { spec.origin.clone() };
                trial.previous.files.insert(path.clone(), FileSpec { origin, ..spec.clone() });
                trial.files.remove(path);
                renewed.insert(path.clone());
            }
        }
        Ok(renewed)
    }

    /// The previous state with what really stood on disk laid over it, foreign files too.
    fn before_images(&self, trial: &Trial) -> (Resolved, Repairs) {
        let mut resolved = Resolved { desired: trial.previous.clone(), ..Resolved::default() };
        // What the trial never touched stays as it is, even if it has drifted: we have no bytes for it.
        resolved.desired.files.retain(|path, _| trial.files.contains_key(path));
        let spared = trial.previous.files.keys().filter(|path| !trial.files.contains_key(*path));
        resolved.desired.untouched.extend(spared.cloned());
        for (path, before) in &trial.files {
            let known = resolved.desired.files.remove(path).or_else(|| self.ledger.state.files.get(path).cloned());
            let (digest, mode) = match before {
                FileBefore::Nothing => continue,
                FileBefore::File { digest, mode } if self.store.holds(*digest) => (*digest, *mode),
                FileBefore::File { .. } => {
                    tracing::warn!(%path, "The copy of a file is lost, so the rollback leaves it as it is");
                    resolved.desired.untouched.insert(path.clone());
                    continue;
                }
                FileBefore::Link(target) => {
                    resolved.links.insert(path.clone(), target.clone());
                    (Digest::of(format!("a link to {}", target.display())), 0)
                }
            };
            // A mirror that was in use needs no probe.
            let origin = known.map(|known| known.origin).filter(|origin| !matches!(origin, Origin::Registry(_)));
            resolved
                .desired
                .files
                .insert(path.clone(), FileSpec { digest, mode, origin: origin.unwrap_or(Origin::Inline) });
        }
        (resolved, Repairs { files: trial.files.keys().cloned().collect(), links: BTreeSet::new() })
    }

    async fn restore_units(&self, trial: &Trial, renewed: &BTreeSet<NodePath>, owed: &mut Owed) -> Result<()> {
        let command = |verb| Command { verb, cause: "the config is rolled back".to_owned() };
        for (unit, before) in trial.units.iter().filter(|(unit, _)| **unit != UnitName::agent()) {
            let was_ours = trial.previous.units.contains_key(unit);
            if let Some(enabled) = before.enabled.filter(|_| !was_ours) {
                owed.links.insert(unit.clone(), if enabled { Link::Reenable } else { Link::Disable });
                owed.reload = true;
            }
            // The plan knows only the last config of the trial. An earlier one may have brought the text.
            let text = trial.files.get(format!("{}/{unit}", layout::UNIT_DIR).as_str()).filter(|_| !unit.is_template());
            match (text, trial.previous.units.get(unit)) {
                (Some(FileBefore::Nothing), None) => owed.retired.extend([unit.clone()]),
                (Some(_), Some(spec)) => {
                    owed.links.insert(unit.clone(), if spec.enable { Link::Reenable } else { Link::Disable });
                }
                _ => {}
            }
            owed.reload |= text.is_some();
            let is_retired = owed.retired.contains(unit);
            let has_news = trial.previous.units.get(unit).is_some_and(|spec| !spec.file_paths.is_disjoint(renewed));
            match &before.invocation {
                // The bad config never got as far as this unit.
                Some(_) if !is_retired && !has_news && before.invocation == self.invocation(unit).await? => {
                    owed.commands.remove(unit)
                }
                Some(_) => owed.commands.insert(unit.clone(), command(Verb::Restart)),
                None if was_ours || is_retired || unit.is_template() => None,
                None => owed.commands.insert(unit.clone(), command(Verb::Stop)),
            };
        }
        let earlier = trial.previous_owed.clone();
        owed.commands.extend(earlier.commands);
        owed.links.extend(earlier.links);
        owed.retired.extend(earlier.retired);
        owed.reload |= earlier.reload;
        owed.unit_removals.extend(earlier.unit_removals);
        owed.probes.extend(earlier.probes);
        owed.removals.extend(earlier.removals.into_iter().filter(|path| !trial.previous.files.contains_key(path)));
        owed.dropped_registries = earlier.dropped_registries;
        Ok(())
    }
}

/// A new file may be the very one that does the harm, so it goes before any unit restarts. Nothing else goes.
fn remove_what_was_added(trial: &Trial, owed: &mut Owed) {
    let added = trial.files.iter().filter(|(_, before)| **before == FileBefore::Nothing);
    owed.unit_removals = added.map(|(path, _)| path.clone()).collect();
    owed.removals.clear();
    owed.reload |= owed.unit_removals.iter().any(plan::systemd_reads);
}
