//! Says whether the config's units are as it wants them.
//!
//! In: the ledger, the units' states. Out: the Node's condition `SystemdUnitsReady`, with one request per period.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures_util::future::try_join_all;
use host::duration;
use systemd::{UnitName, UnitState};
use tokio::time::sleep;

use crate::{
    apply::store::{Stamp, Store},
    cluster::{ApiError, names::condition::UNITS_READY, set_condition},
    context::Context,
};

const MESSAGE_CHARACTERS: usize = 2000;
/// How soon we look again if an apply has got in the way.
const AFTER_APPLY: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq)]
enum Finding {
    Fine,
    Progressing(String),
    Bad(String),
}

/// What one look at a unit leaves for the next.
#[derive(Clone, Copy)]
struct Sighting {
    restarts: u32,
    has_job: bool,
    /// Whether it had failed, and was waiting for systemd to start it again.
    has_crashed: bool,
    is_looping: bool,
}

impl Sighting {
    /// Restarts alone prove nothing: some of Gardener's units exit with success and are started again, for ever.
    fn of(state: &UnitState, earlier: Option<Self>) -> Self {
        let is_between_runs = state.sub_state.starts_with("auto-restart");
        let has_crashed = is_between_runs && state.result != "success";
        let is_looping = earlier.is_some_and(|earlier| match state.restarts.checked_sub(earlier.restarts) {
            None => false,
            Some(more) if has_crashed => more > 0 || earlier.is_looping,
            Some(more) => !is_between_runs && more > 1 && (earlier.has_crashed || earlier.is_looping),
        });
        Self { restarts: state.restarts, has_job: state.has_job, has_crashed, is_looping }
    }
}

#[derive(Default)]
struct Checker {
    /// The ledger from which `expected` was read.
    stamp: Option<Stamp>,
    /// Each unit, and whether it is expected to run.
    expected: BTreeMap<UnitName, bool>,
    sightings: BTreeMap<UnitName, Sighting>,
}

/// Runs for ever.
pub async fn run(mut context: Context) -> Result<()> {
    let (mut checker, mut busy) = (Checker::default(), context.engine.busy.subscribe());
    loop {
        context.node.wait_for(|view| view.present().is_some()).await?;
        // Half way through an apply, units are rightly down.
        busy.wait_for(|busy| !busy).await?;
        let period = context.config.borrow().unit_check_period;
        match checker.check(&context).await {
            Ok(true) if checker.expected.is_empty() => busy.changed().await?,
            Ok(true) => sleep(period).await,
            Ok(false) => sleep(AFTER_APPLY).await,
            Err(error) => {
                tracing::warn!("Cannot update {UNITS_READY}: {error:#}");
                sleep(period + ApiError::retry_after_in(&error)).await;
            }
        }
    }
}

impl Checker {
    /// Tells whether no apply got in the way.
    async fn check(&mut self, context: &Context) -> Result<bool> {
        let store = Store::of(&context.root)?;
        let stamp = store.stamp();
        if stamp != self.stamp {
            let units = store.ledger()?.filter(|ledger| !ledger.offline).unwrap_or_default().state.units;
            let runnable = units.into_iter().filter(|(name, _)| !name.is_template());
            (self.stamp, self.expected) = (stamp, runnable.map(|(name, spec)| (name, spec.expected_on)).collect());
            self.sightings.retain(|name, _| self.expected.contains_key(name));
        }
        let states = try_join_all(self.expected.keys().map(|unit| context.systemd.state(unit))).await?;
        if store.is_locked() || store.stamp() != stamp {
            return Ok(false);
        }
        let node = context.node.borrow().present();
        let Some(node) = node.filter(|_| !states.is_empty()) else { return Ok(true) };
        let stuck_after = context.config.borrow().stuck_threshold;
        let (mut bad, mut progressing) = (Vec::new(), Vec::new());
        for ((unit, is_expected), state) in self.expected.iter().zip(states) {
            let earlier = self.sightings.get(unit).copied();
            self.sightings.insert(unit.clone(), Sighting::of(&state, earlier));
            match judge(&state, *is_expected, earlier, stuck_after) {
                Finding::Fine => {}
                Finding::Progressing(what) => progressing.push(format!("{unit}: {what}")),
                Finding::Bad(what) => bad.push(format!("{unit}: {what}")),
            }
        }
        let (reason, message) = match (bad.is_empty(), progressing.is_empty()) {
            (false, _) => ("UnhealthyUnits", bad.join("; ")),
            (true, false) => ("ProgressingUnits", progressing.join("; ")),
            (true, true) => ("AllUnitsHealthy", "All units of the config are as it wants them".to_owned()),
        };
        let message: String = message.chars().take(MESSAGE_CHARACTERS).collect();
        set_condition(&context.api, &node, UNITS_READY, bad.is_empty(), reason, &message).await?;
        Ok(true)
    }
}

fn judge(state: &UnitState, is_expected: bool, earlier: Option<Sighting>, stuck_after: Duration) -> Finding {
    let (now, time) = (Sighting::of(state, earlier), duration::format(state.in_state_for));
    let runs_on_demand =
        state.sub_state == "dead" && (state.service_type == "oneshot" || !state.triggered_by.is_empty());
    match state.active_state.as_str() {
        "failed" | "inactive" if !is_expected => Finding::Fine,
        "failed" => Finding::Bad("failed".into()),
        "inactive" if state.load_state == "not-found" => Finding::Bad("not loaded".into()),
        "inactive" if runs_on_demand => Finding::Fine,
        // As after a boot, when it waits for the units before it.
        "inactive" if state.has_job && !earlier.is_some_and(|it| it.has_job) => Finding::Progressing("queued".into()),
        "inactive" => Finding::Bad("inactive but should be enabled".into()),
        "active" if !is_expected => Finding::Bad("active but should be disabled".into()),
        _ if now.is_looping => Finding::Bad(format!("crash loop ({} restarts)", state.restarts)),
        _ if now.has_crashed => Finding::Progressing(format!("restarting after {}", state.result)),
        _ if state.sub_state.starts_with("auto-restart") => Finding::Fine,
        moving @ ("activating" | "deactivating") if state.in_state_for >= stuck_after => {
            Finding::Bad(format!("stuck in {moving} for {time}"))
        }
        moving @ ("activating" | "deactivating") => Finding::Progressing(format!("{moving} for {time}")),
        _ => Finding::Fine,
    }
}

#[cfg(test)]
mod tests {
    use super::{Finding::*, *};

    const STUCK: Duration = Duration::from_mins(5);

    fn state(active: &str, sub: &str) -> UnitState {
        let [load_state, active_state, sub_state, result] = ["loaded", active, sub, "success"].map(str::to_owned);
        UnitState { load_state, active_state, sub_state, result, ..UnitState::default() }
    }

    #[test]
    fn each_state_is_judged_as_gardener_does() {
        let dead = || state("inactive", "dead");
        let starting =
            |seconds| UnitState { in_state_for: Duration::from_secs(seconds), ..state("activating", "start") };
        let (bad, slow) = (|text: &str| Bad(text.into()), |text: &str| Progressing(text.into()));
        for (state, on, off) in [
            (UnitState { load_state: "not-found".into(), ..dead() }, bad("not loaded"), Fine),
            (state("active", "running"), Fine, bad("active but should be disabled")),
            (state("failed", "failed"), bad("failed"), Fine),
            (dead(), bad("inactive but should be enabled"), Fine),
            (UnitState { service_type: "oneshot".into(), ..dead() }, Fine, Fine),
            (UnitState { triggered_by: vec!["a.timer".into()], ..dead() }, Fine, Fine),
            (UnitState { has_job: true, ..dead() }, slow("queued"), Fine),
            (state("activating", "auto-restart"), Fine, Fine),
            (starting(299), slow("activating for 4m59s"), slow("activating for 4m59s")),
            (starting(300), bad("stuck in activating for 5m0s"), bad("stuck in activating for 5m0s")),
            (state("reloading", "reload"), Fine, Fine),
        ] {
            assert_eq!([true, false].map(|expected| judge(&state, expected, None, STUCK)), [on, off], "{state:?}");
        }
    }

    /// Each look is `r`unning, `c`rashed or `e`xited with success, and the number of restarts.
    fn loops(looks: &str) -> String {
        let mut earlier = None;
        let verdicts = looks.split(' ').map(|look| {
            let mut state = match &look[..1] {
                "r" => state("active", "running"),
                "e" => state("activating", "auto-restart"),
                _ => UnitState { result: "exit-code".into(), ..state("activating", "auto-restart") },
            };
            state.restarts = look[1..].parse().unwrap();
            let finding = judge(&state, true, earlier, STUCK);
            earlier = Some(Sighting::of(&state, earlier));
            if matches!(finding, Bad(_)) { 'X' } else { '.' }
        });
        verdicts.collect()
    }

    #[test]
    fn a_crash_loop_takes_repeated_failures() {
        assert_eq!(loops("c0 c9 r18 c27 c27 r28 r28"), ".XXXX..");
        assert_eq!(loops("r0 c0 r1 r1"), "....");
        assert_eq!(loops("e0 r4 e8 r12 r16"), ".....");
        assert_eq!(loops("c3 c9 r0"), ".X.");
    }
}
