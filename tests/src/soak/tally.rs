//! The counts of a part. They are printed when it ends, however it ends.

use std::{collections::BTreeMap, time::Instant};

use super::witness::Phase;

pub struct Tally {
    what: &'static str,
    goal: u32,
    phases: BTreeMap<Phase, u32>,
    start: Instant,
}

impl Tally {
    /// For a part that goes on until `goal` strikes have landed inside an apply.
    pub fn new(what: &'static str, goal: u32) -> Self {
        Self { what, goal, phases: BTreeMap::new(), start: Instant::now() }
    }

    pub fn wants_more(&self) -> bool {
        let wants_more = self.inside() < self.goal;
        assert!(!wants_more || self.total() < 3 * self.goal + 10, "too few {} land inside an apply", self.what);
        wants_more
    }

    pub fn count(&mut self, phase: Phase) {
        *self.phases.entry(phase).or_default() += 1;
        if self.total().is_multiple_of(self.goal.div_ceil(25)) {
            println!("  {}", self.line());
        }
    }

    pub fn total(&self) -> u32 {
        self.phases.values().sum()
    }

    fn inside(&self) -> u32 {
        self.phases.range(..Phase::Idle).map(|(_, count)| count).sum()
    }

    fn line(&self) -> String {
        let (total, inside, seconds) = (self.total(), self.inside(), self.start.elapsed().as_secs());
        format!("{}: {total} in {seconds} s, {inside} of them inside an apply {:?}", self.what, self.phases)
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        let verdict = if std::thread::panicking() { "FAILED" } else { "no torn file, and no person needed" };
        println!("{}: {verdict}", self.line());
    }
}
