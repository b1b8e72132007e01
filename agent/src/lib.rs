//! Keeps a Kubernetes node as its OperatingSystemConfig says.

pub mod config;
pub mod containerd;
pub mod fields;
pub mod osc;
pub mod yaml;
