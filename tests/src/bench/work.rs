//! Heavy work on a node that has joined: large pulls and a large config.

use super::{
    Settings, floors,
    life::SLEEPER,
    payload::{self, HUGE_IMAGE, TWO_IMAGES},
    results::Results,
    subject::{Side, Subject},
    turns,
};
use crate::{Machine, NodeKind, Testbed};

const FILES: usize = 2000;
const UNITS: usize = 100;

pub fn run(testbed: &Testbed, sides: &[Side], settings: &Settings, results: &Results) {
    let osc = testbed.minimal_osc(NodeKind::Container);
    let (two, huge) = (payload::push(testbed, TWO_IMAGES), payload::push(testbed, HUGE_IMAGE));
    for (run, side) in turns(sides, settings) {
        let mut subject = Subject::prepare(testbed, side, &format!("work-{}-{run}", side.name), &osc);
        subject.join();

        huge.add_to(&mut subject.osc);
        subject.forget_peak();
        subject.apply();
        results.add("pull_memory", side, subject.memory("VmHWM"));
        huge.check(&subject.node);

        two.add_to(&mut subject.osc);
        results.add("pull", side, subject.time_apply());
        two.check(&subject.node);

        payload::add_files(&mut subject.osc, "/etc/many", FILES);
        for unit in 0..UNITS {
            subject.osc.set_unit(
                &format!("many-{unit}.service"),
                SLEEPER,
                &[&format!("/etc/many/{unit}/{}", unit * 20)],
            );
        }
        results.add("large_apply", side, subject.time_apply());
        let count = "find /etc/many -type f | wc -l; systemctl list-units --no-legend --state=running 'many-*' | wc -l";
        assert_eq!(subject.node.sh(count), format!("{FILES}\n{UNITS}"));
        if side.is_ours() {
            results.add_detail("pull_floor", "s", floors::unpack(testbed, &two.manifests));
        }
    }
    results.add_ratio("pull_over_floor", "pull", "pull_floor", None);
}
