//! Joining a node with either agent, ours or Gardener's, by the same steps.

use crate::{ContainerNode, DEADLINE, Machine, NodeSpec, Osc, Testbed};

/// Where to push the Go agent, with [`Testbed::push_agent`].
pub const PEER_IMAGE: &str = "registry.test/gardener/go-node-agent:v1.150.0-dev";
/// The steps of Gardener's init script. It takes the agent's image as its argument.
pub const INIT_SCRIPT: &str = include_str!("../scripts/init-with-ctr.sh");

impl Osc {
    /// Takes the agent from `image`.
    pub fn set_agent(&mut self, image: &str) -> &mut Self {
        self.set_image_file(host::layout::AGENT_BINARY, image, "/gardener-node-agent")
    }
}

impl Testbed {
    /// Writes the user data and runs `script`, such as [`INIT_SCRIPT`]. The agent of `image` then joins by itself.
    #[track_caller]
    pub fn start_agent_by_script(&self, machine: &dyn Machine, script: &str, image: &str) {
        const PATH: &str = "/var/lib/gardener-node-agent/init.sh";
        self.write_user_data(machine);
        machine.write(PATH, script.as_bytes(), 0o755);
        // The Go agent's `bootstrap` fails unless it has this unit to disable.
        let unit =
            format!("[Service]\nType=oneshot\nExecStart={PATH} {image}\n[Install]\nWantedBy=multi-user.target\n");
        machine.write("/etc/systemd/system/gardener-node-init.service", unit.as_bytes(), 0o644);
        machine.sh("systemctl enable --now gardener-node-init.service");
    }

    /// As [`Self::joined_node`], but by [`INIT_SCRIPT`] and with the agent of `image`, which `osc` should name too.
    #[track_caller]
    pub fn joined_node_by_script(&self, spec: impl Into<NodeSpec>, osc: &Osc, image: &str) -> ContainerNode {
        let checksum = self.put_osc(osc);
        let node = self.container_node(spec);
        self.start_agent_by_script(&node, INIT_SCRIPT, image);
        let name = node.name().to_lowercase();
        self.wait_for_checksum(&name, &checksum, DEADLINE);
        self.wait_for_ready(&name, DEADLINE);
        node
    }
}
