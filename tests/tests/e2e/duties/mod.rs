//! One test for each of the Go agent's duties: see `docs/duties.md`.

mod certificate;
mod controllers;
pub mod in_place;
mod machine_life;
mod reset;
