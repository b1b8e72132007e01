//! containerd's files: probed mirrors, the formats of `config.toml`, and what must not restart it.

use host::layout::CONTAINERD_CONFIG;
use serde_json::json;
use testbed::{DEADLINE, Image, Machine, NodeKind, OSC_SECRET, Osc, POOL, Testbed, applied_checksum, wait_for};
use toml_edit::DocumentMut;

use crate::common::{AGENT, APPLIED, CONTAINERD, KUBELET, restarted, starts, wait_for_log};

const HOSTS: &str = "/etc/containerd/certs.d/registry.test/hosts.toml";
const SANDBOX: &str = "registry.test/pause:3.10";

#[test]
fn mirrors_follow_their_probes_without_restarts_and_each_config_format_gets_its_keys() {
    let testbed = Testbed::start();
    let mut osc = testbed.minimal_osc(NodeKind::Container);
    let node = testbed.container_node("worker-1");

    a_join_does_not_need_its_mirror(&testbed, &node, &mut osc);
    let core = starts(&node, &[CONTAINERD, KUBELET]);
    a_new_mirror_is_probed_too(&testbed, &node, &mut osc);
    repeats_and_unrelated_changes_leave_the_config_alone(&testbed, &node, &mut osc);
    assert_eq!(restarted(&node, &core), [""; 0]);

    each_format_gets_its_keys(&node, &osc);
    an_unknown_format_is_refused(&testbed, &node, &mut osc);
    assert_eq!(restarted(&node, &core), [""; 0]);
}

fn set_mirror(osc: &mut Osc, port: u16, probe: bool) -> &mut Osc {
    let hosts = json!([{"url": format!("http://127.0.0.1:{port}")}]);
    osc.0["spec"]["criConfig"]["containerd"]["registries"] =
        json!([{"upstream": "registry.test", "hosts": hosts, "readinessProbe": probe}]);
    osc
}

/// A cache that has nothing yet, and logs what it is asked for.
fn start_mirror(node: &dyn Machine, port: u16) {
    node.sh(&format!("systemd-run --unit=mirror-{port} busybox httpd -f -vv -p 127.0.0.1:{port} -h /srv"));
}

#[track_caller]
fn waits_for_mirror(testbed: &Testbed, node: &dyn Machine, checksum: &str, port: u16) {
    wait_for("the Node to name the mirror", DEADLINE, || {
        testbed.wait_for_condition(node.name(), APPLIED, "Waiting").contains(&format!("127.0.0.1:{port}"))
    });
    assert_ne!(applied_checksum(&testbed.node(node.name()).unwrap()), Some(checksum));
    assert!(!node.read(HOSTS).unwrap_or_default().contains(&port.to_string()));
}

fn a_join_does_not_need_its_mirror(testbed: &Testbed, node: &dyn Machine, osc: &mut Osc) {
    let checksum = testbed.put_osc(set_mirror(osc, 5001, true));
    testbed.start_agent(node);
    testbed.wait_for_ready(node.name(), DEADLINE);
    waits_for_mirror(testbed, node, &checksum, 5001);
    assert!(testbed.registry().log().contains("GET /v2/gardener/stand-in-kubelet/blobs/") && !node.exists(HOSTS));

    start_mirror(node, 5001);
    testbed.wait_for_checksum(node.name(), &checksum, DEADLINE);
    assert!(node.read(HOSTS).unwrap().contains("http://127.0.0.1:5001"));
}

fn a_new_mirror_is_probed_too(testbed: &Testbed, node: &dyn Machine, osc: &mut Osc) {
    for tag in ["1", "2"] {
        testbed.registry().push(&format!("registry.test/tool:{tag}"), Image::default().file("/tool", tag));
    }
    node.sh("systemctl stop mirror-5001");
    let checksum =
        testbed.put_osc(set_mirror(osc, 5002, true).set_image_file("/tool", "registry.test/tool:1", "/tool"));
    waits_for_mirror(testbed, node, &checksum, 5002);
    assert_eq!(node.read("/tool").unwrap(), "1");

    start_mirror(node, 5002);
    testbed.wait_for_checksum(node.name(), &checksum, DEADLINE);
    let hosts = node.read(HOSTS).unwrap();
    assert!(hosts.contains("http://127.0.0.1:5002") && !hosts.contains("5001"), "{hosts}");
    testbed.roll_out(node, osc.set_image_file("/tool", "registry.test/tool:2", "/tool"));
    wait_for_log(node, "mirror-5002", "/v2/tool/manifests/2");
    assert_eq!(node.read("/tool").unwrap(), "2");
}

fn repeats_and_unrelated_changes_leave_the_config_alone(testbed: &Testbed, node: &dyn Machine, osc: &mut Osc) {
    let stamp = || node.sh(&format!("stat -c '%i %z' {CONTAINERD_CONFIG}"));
    let before = stamp();
    node.sh(&format!("systemctl restart {AGENT}"));
    let again = testbed.put_osc_secret(OSC_SECRET, POOL, osc.to_yaml() + "# again\n", &[]);
    testbed.wait_for_checksum(node.name(), &again, DEADLINE);
    testbed.roll_out(node, osc.set_file("/etc/unrelated", "1"));
    testbed.roll_out(node, set_mirror(osc, 5003, false));
    assert!(node.read(HOSTS).unwrap().contains("http://127.0.0.1:5003"));
    assert_eq!(stamp(), before);
}

fn each_format_gets_its_keys(node: &dyn Machine, osc: &Osc) {
    const CRI: &str = "io.containerd.grpc.v1.cri";
    const IMAGES: &str = "io.containerd.cri.v1.images";
    const RUNTIME: &str = "io.containerd.cri.v1.runtime";
    node.write("/run/osc.yaml", osc.clone().retain(|_| false, |_| false).to_yaml().as_bytes(), 0o600);

    for (version, plugin) in [(1, "cri"), (2, CRI), (3, RUNTIME), (4, RUNTIME)] {
        let (root, path) = (format!("/run/v{version}"), format!("/run/v{version}{CONTAINERD_CONFIG}"));
        let base =
            format!("# theirs\nversion = {version}\noom_score = -7\n[plugins.'{plugin}']\nenable_selinux = true\n");
        node.write(&path, base.as_bytes(), 0o644);
        node.sh(&format!("/opt/bin/gardener-node-agent apply --file /run/osc.yaml --root {root}"));
        let written = node.read(&path).unwrap();
        assert!(written.starts_with(&format!("# theirs\nversion = {version}\n")), "{written}");

        // The node's containerd says what it makes of the formats that it knows.
        let (text, images, runtime, sandbox) = match version {
            1 | 2 => (node.sh(&format!("containerd --config {path} config dump")), CRI, CRI, "sandbox_image"),
            _ => (written.clone(), IMAGES, RUNTIME, "pinned_images/sandbox"),
        };
        let document: DocumentMut = text.parse().unwrap();
        for (key, wanted) in [
            (format!("plugins/{images}/{sandbox}"), json!(SANDBOX)),
            (format!("plugins/{images}/registry/config_path"), json!("/etc/containerd/certs.d")),
            (format!("plugins/{runtime}/cni/bin_dir"), json!("/opt/cni/bin")),
            (format!("plugins/{runtime}/containerd/runtimes/runc/options/SystemdCgroup"), json!(true)),
            (format!("plugins/{runtime}/enable_selinux"), json!(true)),
            ("oom_score".to_owned(), json!(-7)),
        ] {
            let found = key.split('/').try_fold(document.as_item(), |item, key| item.get(key));
            let found = found.map(|item| item.to_string().trim().to_owned());
            assert_eq!(found, Some(wanted.to_string()), "{key} in:\n{written}");
        }
        assert!(version < 3 || !written.contains(CRI), "{written}");
    }
}

fn an_unknown_format_is_refused(testbed: &Testbed, node: &dyn Machine, osc: &mut Osc) {
    let (known, future) = (node.read(CONTAINERD_CONFIG).unwrap(), "version = 5\n");
    node.write(CONTAINERD_CONFIG, future.as_bytes(), 0o644);
    let checksum = testbed.put_osc(osc.set_file("/etc/unrelated", "2"));
    let message = testbed.wait_for_condition(node.name(), APPLIED, "ApplyFailed");
    assert!(message.contains(CONTAINERD_CONFIG) && message.contains("format 5 is not supported"), "{message}");
    assert_eq!([CONTAINERD_CONFIG, "/etc/unrelated"].map(|path| node.read(path).unwrap()), [future, "1"]);

    node.write(CONTAINERD_CONFIG, known.as_bytes(), 0o644);
    testbed.wait_for_checksum(node.name(), &checksum, DEADLINE);
}
