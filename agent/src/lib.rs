//! Keeps a Kubernetes node as its OperatingSystemConfig says.
