//! Our agent against Gardener's Go agent: `make compare`, and what the tests replay of it. See `docs/go-agent.md`.

mod allowed;
mod facts;
pub mod recording;
pub mod series;
pub mod swap;

const SLEEPER: &str = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n";

/// An entry of `criConfig.containerd.registries` whose mirror is the testbed's registry.
fn mirror(upstream: &str, probe: bool) -> serde_json::Value {
    serde_json::json!({"upstream": upstream, "hosts": [{"url": "https://registry.test"}], "readinessProbe": probe})
}

impl crate::Osc {
    fn containerd(&mut self) -> &mut serde_json::Value {
        &mut self.0["spec"]["criConfig"]["containerd"]
    }
}
