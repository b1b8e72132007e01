//! Waiting for a condition.

use std::time::{Duration, Instant};

/// Long enough for any one step on a loaded machine.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// What a probe may return: a `bool`, an `Option`, or a `Result` whose last error is shown if time runs out.
pub trait Probed {
    type Value;
    fn outcome(self) -> Result<Self::Value, String>;
}

impl Probed for bool {
    type Value = ();
    fn outcome(self) -> Result<(), String> {
        self.then_some(()).outcome()
    }
}

impl<T> Probed for Option<T> {
    type Value = T;
    fn outcome(self) -> Result<T, String> {
        self.ok_or_else(String::new)
    }
}

impl<T, E: std::fmt::Display> Probed for Result<T, E> {
    type Value = T;
    fn outcome(self) -> Result<T, String> {
        self.map_err(|error| format!("; last seen: {error:#}"))
    }
}

/// Calls `probe` until it gives `true`, `Some` or `Ok`. After `deadline` it panics, naming `what` it waited for.
#[track_caller]
pub fn wait_for<P: Probed>(what: &str, deadline: Duration, mut probe: impl FnMut() -> P) -> P::Value {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        match probe().outcome() {
            Ok(value) => return value,
            Err(seen) if start.elapsed() >= deadline => panic!("waited {deadline:?} in vain for {what}{seen}"),
            Err(_) => std::thread::sleep(pause(start.elapsed(), asked.elapsed())),
        }
    }
}

/// Short waits are seen promptly, and long ones leave the processor to what they wait for. A command in an emulated VM
/// is so costly that asking without a longer rest would hold the VM up.
fn pause(waited: Duration, probe_took: Duration) -> Duration {
    let usual = (waited / 20).clamp(Duration::from_millis(10), Duration::from_millis(500));
    if probe_took < Duration::from_millis(250) {
        return usual;
    }
    (probe_took * 4).min(waited / 4).clamp(usual, Duration::from_secs(5))
}
