//! A real control plane and real nodes on one machine, for tests, the demo and benchmarks.
