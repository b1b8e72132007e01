//! One test for each of the Go agent's duties: see `docs/duties.md`.

mod apply;
mod certificate;
mod controllers;
mod drift;
pub mod in_place;
mod join;
mod machine_life;
mod observability;
mod pacing;
mod reset;
