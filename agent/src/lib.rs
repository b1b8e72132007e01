//! Keeps a Kubernetes node as its OperatingSystemConfig says.

pub mod apply;
pub mod bootstrap;
mod certificates;
pub mod cli;
pub mod cluster;
pub mod config;
pub mod containerd;
pub mod context;
pub mod controllers;
pub mod daemon;
pub mod fields;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod http_server;
pub mod metrics;
mod mounts;
pub mod osc;
pub mod policy;
pub mod probe;
pub mod reset;
mod status_line;
pub mod yaml;
