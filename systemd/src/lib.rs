//! systemd: its D-Bus client, unit names, unit text, and enablement without a running manager.

mod bus;
pub mod install;
mod job;
mod manager;
mod name;
mod state;
pub mod text;
pub mod units;

pub use job::{Job, JobOutcome};
pub use manager::Systemd;
pub use name::{BadUnitName, UnitName};
pub use state::UnitState;
