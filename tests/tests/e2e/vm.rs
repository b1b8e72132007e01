//! The main job on a VM with the real kubelet, by the steps of `make demo`.

use std::net::TcpListener;

use host::layout;
use testbed::{
    Machine, applied_checksum,
    demo::{CHANGED_FILE, CHANGED_UNIT, Demo, NEW_CONTENTS, NODE, POD},
    is_ready,
    programs::{self, KUBERNETES_VERSION},
    run,
};

#[test]
fn a_bare_vm_joins_runs_a_pod_and_takes_a_change() {
    let demo = Demo::run();
    let Demo { testbed, node, .. } = &demo;

    let registered = testbed.node(NODE).unwrap();
    assert!(is_ready(&registered));
    assert_eq!(applied_checksum(&registered), Some(demo.checksum.as_str()));
    assert!(registered.status.unwrap().node_info.unwrap().kubelet_version.contains(KUBERNETES_VERSION));
    assert!(!node.exists(layout::BOOTSTRAP_TOKEN));

    assert_eq!(node.read(CHANGED_FILE).unwrap(), NEW_CONTENTS);
    assert!(node.journal(CHANGED_UNIT).contains("image flavour: changed"));
    assert_eq!(demo.restarted, [CHANGED_UNIT]);

    let state = "--output=jsonpath={.status.phase} {.status.containerStatuses[0].restartCount}";
    assert_eq!(testbed.kubectl(&["get", "pod", POD, state]).success(), "Running 0");
    assert_eq!(testbed.kubectl(&["logs", POD]).success(), "Hello from a Pod");

    // What `make demo KEEP=1` offers.
    let access = demo.open(TcpListener::bind("127.0.0.1:0").unwrap());
    let mut kubectl = testbed.command(&programs::kubernetes("kubectl"));
    kubectl.env("KUBECONFIG", &access.kubeconfig).args(&access.shell);
    let shell = run(kubectl.args(["-c", "hostname; systemctl is-active gardener-node-agent"]));
    assert_eq!(shell.success(), format!("{NODE}\nactive"));
}
