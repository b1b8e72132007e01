//! Tells the user each phase with its time, and each new reason to wait: ours, init's and the agent's.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::{Duration, Instant},
};

use host::{Root, logging::one_line, progress::Report};
use jiff::Timestamp;

use crate::output;

pub const PROGRAMS: [&str; 2] = [init::PROGRAM, "gardener-node-agent"];
/// Our own waits are worth a line only once they have lasted this long.
const WORTH_TELLING: Duration = Duration::from_secs(1);

pub struct Narrator {
    root: Root,
    following: Cell<bool>,
    story: RefCell<Story>,
}

struct Story {
    began: Timestamp,
    last_phase: Timestamp,
    /// Phases that were told, or were reached before this join.
    phases: BTreeSet<(String, Timestamp)>,
    /// What the programs wait for now.
    reasons: Vec<String>,
    own_reason: Option<OwnReason>,
}

struct OwnReason {
    text: String,
    since: Instant,
    told: bool,
}

impl Narrator {
    pub fn new(root: Root) -> Self {
        Self { story: RefCell::new(Story::new(Timestamp::now(), &reports(&root))), following: Cell::new(false), root }
    }

    /// Tells a phase of our own, which ends our wait.
    pub fn reached(&self, phase: &str) {
        self.story.borrow_mut().own_reason = None;
        self.catch_up();
        output::note(&self.story.borrow_mut().phase_line(phase, Timestamp::now()));
    }

    /// Says what we wait for ourselves.
    pub fn waiting(&self, text: String) {
        if self.story.borrow().own_reason.as_ref().is_none_or(|own| own.text != text) {
            self.story.borrow_mut().own_reason = Some(OwnReason { text, since: Instant::now(), told: false });
        }
        self.catch_up();
    }

    /// Until this is called, what the programs say may stem from an earlier join.
    pub fn follow_programs(&self) {
        self.following.set(true);
    }

    /// Tells what is new, and whether a phase was among it.
    pub fn catch_up(&self) -> bool {
        let mut story = self.story.borrow_mut();
        let known = story.phases.len();
        let reports = if self.following.get() { reports(&self.root) } else { Default::default() };
        story.news(&reports).iter().for_each(|line| output::note(line));
        story.phases.len() > known
    }

    /// Why the join has not finished. The programs know best, so they come first.
    pub fn last_reason(&self) -> String {
        let story = self.story.borrow();
        let own = story.own_reason.as_ref().map(|own| &own.text).filter(|own| !story.reasons.contains(own));
        let reasons: Vec<_> = story.reasons.iter().chain(own).map(String::as_str).collect();
        if reasons.is_empty() { "see `journalctl -u gardener-node-init`".to_owned() } else { reasons.join("; ") }
    }
}

impl Story {
    fn new(began: Timestamp, earlier: &[Report]) -> Self {
        let phases = phases_in(earlier).collect();
        Self { began, last_phase: began, phases, reasons: Vec::new(), own_reason: None }
    }

    fn news(&mut self, reports: &[Report]) -> Vec<String> {
        let mut fresh: Vec<_> = phases_in(reports).filter(|phase| self.phases.insert(phase.clone())).collect();
        fresh.sort_by_key(|(_, at)| *at);
        let mut lines: Vec<_> = fresh.iter().map(|(name, at)| self.phase_line(name, *at)).collect();

        let reasons: Vec<_> = reports.iter().flat_map(|report| report.waiting.values().cloned()).collect();
        let mut untold: Vec<_> = reasons.iter().filter(|reason| !self.reasons.contains(reason)).collect();
        if let Some(own) = &mut self.own_reason {
            untold.retain(|reason| !own.told || **reason != own.text);
            own.told |= reasons.contains(&own.text);
            if !fresh.is_empty() || !reasons.is_empty() {
                // What the programs do may end our wait before we look again.
                own.since = Instant::now();
            } else if !own.told && own.since.elapsed() >= WORTH_TELLING {
                own.told = true;
                untold.push(&own.text);
            }
        }
        lines.extend(untold.iter().map(|reason| format!("{:20}waiting: {}", "", one_line(reason))));
        self.reasons = reasons;
        lines
    }

    fn phase_line(&mut self, name: &str, at: Timestamp) -> String {
        let since = |earlier| at.duration_since(earlier).as_secs_f64().max(0.0);
        let took = format!("(+{:.2}s)", since(self.last_phase));
        self.last_phase = self.last_phase.max(at);
        format!("{:7.2}s {took:10} {}", since(self.began), one_line(name))
    }
}

fn reports(root: &Root) -> [Report; 2] {
    PROGRAMS.map(|program| Report::read(root, program))
}

fn phases_in(reports: &[Report]) -> impl Iterator<Item = (String, Timestamp)> {
    reports.iter().flat_map(|report| &report.phases).map(|phase| (phase.name.clone(), phase.at))
}

#[cfg(test)]
mod tests {
    use host::progress::Phase;

    use super::*;

    fn report(phases: &[(&str, i64)], reason: Option<&str>) -> Report {
        let phase =
            |&(name, at): &(&str, i64)| Phase { name: name.into(), at: Timestamp::from_millisecond(at).unwrap() };
        let waiting = reason.map(|reason| ("topic".to_owned(), reason.to_owned())).into_iter().collect();
        Report { version: 1, phases: phases.iter().map(phase).collect(), waiting }
    }

    #[test]
    fn tells_each_new_thing_once_and_in_order() {
        let earlier = [report(&[("old", -5000)], None)];
        let mut story = Story::new(Timestamp::UNIX_EPOCH, &earlier);
        assert!(story.news(&earlier).is_empty());

        let later = [report(&[("old", -5000), ("second", 1750)], None), report(&[("first", 500)], Some("pending"))];
        let expected =
            ["   0.50s (+0.50s)   first", "   1.75s (+1.25s)   second", "                    waiting: pending"];
        assert_eq!(story.news(&later), expected);
        assert!(story.news(&later).is_empty());
    }

    #[test]
    fn our_own_reason_neither_repeats_the_agents_nor_follows_the_phase_that_ends_it() {
        let waiting = |text: &str| {
            let own = OwnReason { text: text.into(), since: Instant::now() - WORTH_TELLING, told: false };
            Story { own_reason: Some(own), ..Story::new(Timestamp::UNIX_EPOCH, &[]) }
        };
        let news = waiting("not applied yet").news(&[report(&[("config applied", 500)], None)]);
        assert_eq!(news, ["   0.50s (+0.50s)   config applied"]);

        let mut story = waiting("no Node");
        assert_eq!(story.news(&[]).len(), 1);
        assert!(story.news(&[report(&[], Some("no Node"))]).is_empty());
    }
}
