//! Fetches and installs gardener-node-agent on a new machine.
