//! A VM that is given nothing but the output of `gardenadm userdata`.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use host::layout;

use crate::{Machine, NodeKind, NodeSpec, Testbed, VmNode, is_ready, programs, wait_for};

const NODE: &str = "worker-1";
/// Enough for any one step in an emulated VM on a loaded machine.
const DEADLINE: Duration = Duration::from_secs(600);
/// Debian's full list of modules is slow under emulation. The image with the package keeps it.
const FEW_MODULES: &str = "cloud_init_modules: [write-files, set_hostname]\ncloud_config_modules: [runcmd]\ncloud_final_modules: [scripts-user]\n";

/// What a machine image has of ours.
pub enum MachineImage<'a> {
    /// Nothing.
    Stock,
    /// This .deb, installed.
    WithPackage(&'a Path),
}

/// Checks that cloud-init makes a VM Ready, and that a reboot which runs the user data again is no second join.
pub fn joins_once(image: MachineImage) {
    let start = Instant::now();
    let testbed = Testbed::start();
    let checksum = testbed.put_osc(&testbed.minimal_osc(NodeKind::Vm));
    let (node, user_data) = boot(&testbed, image);
    println!("booted after {:?}", start.elapsed());

    wait_for_cloud_init(&node);
    testbed.wait_for_checksum(NODE, &checksum, DEADLINE);
    wait_until_ready_in_this_boot(&testbed, &node);
    wait_for("the token to go", DEADLINE, || !node.exists(layout::BOOTSTRAP_TOKEN));
    let requests = client_certificate_requests(&testbed);
    assert_eq!(requests.len(), 2, "one for the agent and one for the kubelet: {requests:?}");
    println!("Ready after {:?}", start.elapsed());

    node.reboot_as_instance("another-instance", &user_data);

    wait_for_cloud_init(&node);
    assert!(node.read("/var/log/cloud-init-output.log").unwrap_or_default().contains("has joined already"));
    wait_until_ready_in_this_boot(&testbed, &node);
    assert_eq!(client_certificate_requests(&testbed), requests);
    assert_eq!(node.unit_property("gardener-node-agent.service", "ActiveState"), "active");
    assert_eq!(node.invocation_id("gardener-node-init.service"), "");
    // cloud-init keeps the user data itself, in /var/lib/cloud and /run/cloud-init.
    assert_eq!(traces_of_token(&node, &user_data), "");
    println!("Ready again after {:?}", start.elapsed());
}

/// The lines of the journal and the files in the places that we write, which have the token of `user_data`.
#[track_caller]
pub fn traces_of_token(node: &dyn Machine, user_data: &str) -> String {
    let after = user_data.split_once("bootstrap-token 640 '").expect("the user data has a token").1;
    let token = after.split('\'').next().unwrap_or_default();
    let places = "/etc/systemd /etc/gardener* /run/gardener* /var/lib/gardener* /var/lib/kubelet /var/log/*.log";
    node.sh(&format!("journalctl --all | grep -F {token} || true; grep -rlsF {token} {places} || true"))
}

/// The names of the requests for client certificates. The kubelet's serving one comes in its own time.
pub fn client_certificate_requests(testbed: &Testbed) -> Vec<String> {
    let not_serving = "--field-selector=spec.signerName!=kubernetes.io/kubelet-serving";
    testbed.kubectl(&["get", "csr", "--output=name", not_serving]).success().lines().map(str::to_owned).collect()
}

fn boot(testbed: &Testbed, image: MachineImage) -> (VmNode, String) {
    match image {
        MachineImage::Stock => {
            let (url, sha256) = testbed.registry().serve(&programs::ours("gardener-node-init"));
            let flags = ["userdata", "--init-url", &url, "--init-sha256", &sha256.to_string()];
            let user_data = testbed.gardenadm(&flags).success();
            let spec = NodeSpec::new(NODE).file("/etc/cloud/cloud.cfg.d/95-modules.cfg", FEW_MODULES, 0o644);
            (testbed.vm_node(spec.cloud_init(&user_data)), user_data)
        }
        MachineImage::WithPackage(package) => {
            // The first boot, with no cloud-init, bakes the image.
            let node = testbed.vm_node(NODE);
            node.copy_in(package, "/tmp/package.deb");
            node.sh("dpkg --install /tmp/package.deb; rm /tmp/package.deb");
            assert!(!node.exists(layout::AGENT_BINARY));
            let user_data = testbed.gardenadm(&["userdata"]).success();
            node.reboot_as_instance(NODE, &user_data);
            (node, user_data)
        }
    }
}

fn wait_for_cloud_init(node: &VmNode) {
    let result = wait_for("cloud-init to finish", DEADLINE, || node.read("/run/cloud-init/result.json"));
    let log = || node.read("/var/log/cloud-init-output.log").unwrap_or_default();
    assert!(result.contains("DataSourceNoCloud") && result.contains(r#""errors": []"#), "{result}\n{}", log());
}

/// A Node stays Ready for a while after its machine has gone down.
fn wait_until_ready_in_this_boot(testbed: &Testbed, node: &VmNode) {
    let boot_id = node.boot_id().expect("the machine is up");
    wait_for("a Ready Node in this boot", DEADLINE, || {
        let ready = testbed.node(NODE).filter(is_ready);
        ready.and_then(|node| node.status?.node_info).is_some_and(|info| info.boot_id == boot_id)
    });
}
