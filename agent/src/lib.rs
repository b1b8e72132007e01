//! Keeps a Kubernetes node as its OperatingSystemConfig says.

pub mod apply;
pub mod bootstrap;
pub mod cli;
pub mod cluster;
pub mod config;
pub mod containerd;
pub mod context;
pub mod controllers;
pub mod daemon;
pub mod fields;
mod mounts;
pub mod osc;
pub mod policy;
pub mod probe;
pub mod reset;
pub mod yaml;
