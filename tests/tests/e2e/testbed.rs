//! The testbed itself: every other test trusts it.

use std::{
    fs,
    io::{BufRead, BufReader, ErrorKind, Write},
    net::{TcpListener, UdpSocket},
    path::Path,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use host::{Digest, layout};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};
use testbed::{
    AGENT_GROUP, Approval, DEADLINE, Image, KUBELET_IMAGE, Machine, NodeKind, NodeSpec, OSC_SECRET, Osc,
    REGISTRY_PASSWORD, REGISTRY_USER, Testbed, agent_user, programs, run, wait_for,
};

use crate::common::call;

const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

fn add_node(testbed: &Testbed, name: &str) {
    let labels =
        json!({"kubernetes.io/hostname": name, "worker.gardener.cloud/gardener-node-agent-secret-name": OSC_SECRET});
    let node = json!({
        "metadata": {"name": name, "labels": labels},
        "status": {"addresses": [{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": "10.77.9.9"}]},
    });
    call(testbed, &testbed.client(), "POST", "/api/v1/nodes", node).unwrap();
}

#[test]
fn a_container_node_is_confined_reboots_and_leaves_nothing() {
    let testbed = Testbed::builder().plain().start();
    let node = testbed.container_node(NodeSpec::new("confined").file("/etc/seeded/file", "early", 0o600));
    assert_eq!(node.sh("systemctl is-system-running --wait || systemctl --failed"), "running");
    assert_eq!(node.sh("hostname; stat -c '%a %U' /etc/seeded/file"), "confined\n600 root");
    assert_eq!(node.sh("awk '{print $1, $2, $3}' /proc/self/uid_map"), "0 100000 65536");
    // The file is only opened, so that nothing would change if the confinement failed.
    let opened = node.run(&["sh", "-c", "exec 3>>/proc/sys/kernel/panic"]);
    assert!(opened.stderr.contains("Permission denied") || opened.stderr.contains("Read-only"), "{opened}");

    // Connecting a UDP socket asks for a route and sends nothing. The address is one for documentation.
    let route = UdpSocket::bind("0.0.0.0:0").unwrap().connect("192.0.2.1:9");
    assert_eq!(route.unwrap_err().kind(), ErrorKind::NetworkUnreachable);
    let links = run(testbed.command(Path::new("ip")).args(["-brief", "link", "show", "up", "nomaster"])).success();
    assert_eq!(links.lines().filter_map(|line| line.split(' ').next()).collect::<Vec<_>>(), ["lo", "bridge"]);

    node.sh("systemd-run --wait --unit=greeter -p StandardOutput=journal+console echo greetings");
    wait_for("the greeting", DEADLINE, || {
        node.console().contains("]: greetings") && node.journal("greeter").contains("\ngreetings")
    });
    node.write("/var/lib/kept", b"on disk", 0o644);
    node.write("/run/lost", b"in memory", 0o644);
    let containerd = node.invocation_id("containerd.service");
    node.reboot();
    assert_eq!((node.read("/var/lib/kept").as_deref(), node.read("/run/lost")), (Some("on disk"), None));
    assert_ne!(node.invocation_id("containerd.service"), containerd);
    assert_ne!(node.main_pid("containerd.service"), 0);

    let scratch = testbed.directory().parent().unwrap().to_owned();
    let init = format!("/proc/{}/root", node.init_pid().unwrap());
    let cgroups =
        ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(|root| Path::new(root).join(scratch.file_name().unwrap()));
    assert!(cgroups.iter().any(|cgroup| cgroup.exists()));
    drop((node, testbed));
    assert!(!scratch.exists() && !Path::new(&init).exists() && !cgroups.iter().any(|cgroup| cgroup.exists()));
}

#[test]
fn the_authorizer_allows_only_what_is_listed() {
    const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
    const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
    let testbed = Testbed::start();
    let mut osc = Osc::default();
    osc.set_secret_file("/a", "for-all", "key").set_secret_file("/b", "for-other", "key").file("/b")["hostName"] =
        json!("other");
    testbed.put_osc(&osc);
    testbed.put_osc_secret("other-pool", "other", "{}", &[]);
    add_node(&testbed, "other");
    for (pod, node) in [("here", "own"), ("there", "other")] {
        let spec = json!({"nodeName": node, "containers": [{"name": "c", "image": "none"}]});
        testbed.apply(
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pod, "namespace": "default"}, "spec": spec}),
        );
    }

    // Method, path, and whether it is allowed before and after the agent's Node exists.
    let table = [
        ("GET", "/version".into(), true, true),
        ("GET", "/metrics".into(), false, false),
        ("GET", "/api/v1/nodes".into(), true, true),
        ("GET", "/api/v1/nodes/own".into(), false, true),
        ("PATCH", "/api/v1/nodes/own/status".into(), false, true),
        ("DELETE", "/api/v1/nodes/own".into(), false, false),
        ("PATCH", "/api/v1/nodes/other".into(), false, false),
        ("POST", CSRS.into(), true, true),
        ("GET", CSRS.into(), false, false),
        ("GET", format!("{CSRS}/missing"), false, false),
        ("POST", "/apis/events.k8s.io/v1/namespaces/default/events".into(), true, true),
        ("GET", "/api/v1/namespaces/default/events".into(), false, false),
        ("POST", LEASES.into(), false, true),
        ("GET", format!("{LEASES}/gardener-node-agent-own"), false, true),
        ("PUT", format!("{LEASES}/{OSC_SECRET}"), false, true),
        ("PATCH", format!("{LEASES}/gardener-node-agent-own"), false, false),
        ("GET", format!("{LEASES}/gardener-node-agent-other"), false, false),
        ("GET", "/api/v1/pods?fieldSelector=spec.nodeName%3Down".into(), false, true),
        ("GET", "/api/v1/pods?fieldSelector=spec.nodeName%3Dother".into(), false, false),
        ("GET", "/api/v1/pods".into(), false, false),
        ("GET", "/api/v1/namespaces/default/pods/here".into(), false, true),
        ("DELETE", "/api/v1/namespaces/default/pods/there".into(), false, false),
        ("GET", format!("{SECRETS}?fieldSelector=metadata.name%3D{OSC_SECRET}"), true, true),
        ("GET", format!("{SECRETS}/gardener-valitail"), true, true),
        ("GET", format!("{SECRETS}/for-all"), true, true),
        ("GET", format!("{SECRETS}/for-other"), true, false),
        ("GET", format!("{SECRETS}/other-pool"), true, false),
        ("GET", format!("{SECRETS}/unrelated"), false, false),
        ("GET", SECRETS.into(), false, false),
        ("GET", "/api/v1/namespaces/kube-system/configmaps".into(), false, false),
    ];
    let user = agent_user("own");
    let agent = testbed.client_for(&testbed.kubeconfig_for(&user, AGENT_GROUP));
    let mut refused = 0;
    for registered in [false, true] {
        if registered {
            add_node(&testbed, "own");
        }
        for (method, path, before, after) in &table {
            let allowed = call(&testbed, &agent, method, path, json!({})) != Err(403);
            assert_eq!(allowed, *if registered { after } else { before }, "{method} {path}, registered: {registered}");
            refused += usize::from(!allowed);
        }
    }
    assert_eq!(testbed.denials().len(), refused);
    wait_for("the audit log to have every request", DEADLINE, || testbed.requests(&user).len() == 2 * table.len());
    assert_eq!(testbed.refusals(&user).len(), refused);
}

#[test]
fn the_approver_decides_as_gardener_does_and_outlives_the_api_server() {
    let testbed = Testbed::start();
    add_node(&testbed, "joined");
    let ask = |kubeconfig: &str, signer: &str, name: &str, group: &str, alternatives: &[&str]| {
        let mut params =
            CertificateParams::new(alternatives.iter().map(|name| name.to_string()).collect::<Vec<_>>()).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, name);
        params.distinguished_name.push(DnType::OrganizationName, group);
        let pem = params.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();
        let usages = ["digital signature", if alternatives.is_empty() { "client auth" } else { "server auth" }];
        let spec = json!({"request": BASE64_STANDARD.encode(pem), "signerName": format!("kubernetes.io/{signer}"), "usages": usages});
        let body = json!({"metadata": {"generateName": "test-"}, "spec": spec});
        let made = call(&testbed, &testbed.client_for(kubeconfig), "POST", CSRS, body).unwrap();
        format!("{CSRS}/{}", made["metadata"]["name"].as_str().unwrap())
    };
    let status = |path: &str| call(&testbed, &testbed.client(), "GET", path, json!({})).unwrap()["status"].take();
    let verdict = |path: &str| {
        wait_for("a verdict", DEADLINE, || status(path)["conditions"][0]["type"].as_str().map(String::from))
    };
    let for_agent =
        |kubeconfig: &str, machine| ask(kubeconfig, "kube-apiserver-client", &agent_user(machine), AGENT_GROUP, &[]);
    let token = testbed.kubeconfig_with_token(&testbed.bootstrap_token());
    let agent = testbed.kubeconfig_for(&agent_user("joined"), AGENT_GROUP);
    let kubelet = testbed.kubeconfig_for("system:node:joined", "system:nodes");
    let serving = |names: &[&str]| ask(&kubelet, "kubelet-serving", "system:node:joined", "system:nodes", names);
    let gardenadm = |group| ask(&token, "kube-apiserver-client", "gardener.cloud:gardenadm:shoot:new", group, &[]);

    let foreign = ask(&token, "kube-apiserver-client", "somebody", "else", &[]);
    let first = for_agent(&token, "new");
    wait_for("a signed certificate", DEADLINE, || status(&first)["certificate"].is_string());
    for (case, request, expected) in [
        ("a token for an existing Node", for_agent(&token, "joined"), "Denied"),
        ("a renewal", for_agent(&agent, "joined"), "Approved"),
        ("an agent for another", for_agent(&agent, "new"), "Denied"),
        ("a kubelet for an agent", for_agent(&kubelet, "joined"), "Denied"),
        ("the Node's addresses", serving(&["joined", "10.77.9.9"]), "Approved"),
        ("another address", serving(&["joined", "10.77.9.8"]), "Denied"),
        ("gardenadm", gardenadm("gardener.cloud:system:shoots"), "Approved"),
        ("gardenadm in another group", gardenadm("other"), "Denied"),
    ] {
        assert_eq!(verdict(&request), expected, "{case}");
    }
    assert_eq!(status(&foreign), json!({}));

    testbed.set_approval(Approval::Paused);
    let waiting = for_agent(&token, "new");
    testbed.stop_api_server();
    assert!(testbed.block_on(testbed.client().apiserver_version()).is_err());
    testbed.start_api_server();
    assert_eq!(status(&waiting), json!({}));
    testbed.set_approval(Approval::DenyAll);
    assert_eq!(verdict(&waiting), "Denied");
}

#[test]
fn the_stand_in_kubelet_registers_its_node() {
    let testbed = Testbed::start();
    let mut osc = testbed.minimal_osc_with_agent(NodeKind::Container, Path::new("/bin/true"));
    let node = testbed.container_node("worker-1");
    let token = testbed.write_user_data(&node);
    node.write(layout::KUBELET_BOOTSTRAP_KUBECONFIG, testbed.kubeconfig_with_token(&token).as_bytes(), 0o600);
    node.write("/var/lib/kubelet/config/kubelet", osc.file_text("/var/lib/kubelet/config/kubelet").as_bytes(), 0o600);
    node.write(
        "/etc/systemd/system/kubelet.service",
        osc.unit("kubelet.service")["content"].as_str().unwrap().as_bytes(),
        0o644,
    );
    // As Gardener's init script takes a program out of an image.
    node.sh(&format!(
        "ctr images pull {KUBELET_IMAGE}; ctr images mount {KUBELET_IMAGE} /mnt
         install -D /mnt/kubelet /opt/bin/kubelet; systemctl start kubelet"
    ));

    let registered = testbed.wait_for_ready("worker-1", DEADLINE);
    let labels = registered.metadata.labels.unwrap();
    assert_eq!(labels["kubernetes.io/hostname"], "worker-1");
    assert_eq!(labels["worker.gardener.cloud/gardener-node-agent-secret-name"], OSC_SECRET);
    assert_eq!(registered.status.unwrap().addresses.unwrap()[0].address, node.address().to_string());
    assert!(node.exists(layout::KUBELET_KUBECONFIG) && node.exists(layout::KUBELET_CLIENT_CERTIFICATE));
    assert_eq!(node.sh("curl -sf http://127.0.0.1:10248/healthz"), "ok");
    wait_for("its Lease", DEADLINE, || {
        testbed.kubectl(&["get", "lease", "-n", "kube-node-lease", "worker-1"]).succeeded()
    });
    let refused = node.run(&["/opt/bin/kubelet", "--kubeconfig=/none", "--no-such-flag"]);
    assert!(!refused.succeeded() && refused.stderr.contains("--no-such-flag"), "{refused}");
}

#[test]
fn skopeo_reads_our_images_with_the_login_and_nodes_trust_the_registry() {
    let testbed = Testbed::builder().plain().registry_login().start();
    let registry = testbed.registry();
    let image = Image::default().file("/a/text", "hello").program("/true", Path::new("/bin/true"));
    let digest = registry.push("registry.test/some/image:1", image);
    let copy = testbed.directory().join("copy");
    let skopeo = |login: &str| {
        run(testbed
            .command(&programs::system("skopeo", "skopeo"))
            .args(["--insecure-policy", "copy", "--dest-decompress", login, "--src-cert-dir"])
            .arg(registry.certificate_directory())
            .args([
                format!("docker://{}/some/image@sha256:{digest}", registry.address()),
                format!("dir:{}", copy.display()),
            ]))
    };
    let anonymous = skopeo("--src-no-creds");
    assert!(anonymous.stderr.contains("authentication required"), "{anonymous}");
    skopeo(&format!("--src-creds={REGISTRY_USER}:{REGISTRY_PASSWORD}")).success();

    let blob =
        |descriptor: &Value| fs::read(copy.join(&descriptor["digest"].as_str().unwrap()["sha256:".len()..])).unwrap();
    let manifest: Value = serde_json::from_slice(&fs::read(copy.join("manifest.json")).unwrap()).unwrap();
    let config: Value = serde_json::from_slice(&blob(&manifest["config"])).unwrap();
    for (index, contents) in [b"hello".to_vec(), fs::read("/bin/true").unwrap()].iter().enumerate() {
        let archive = blob(&manifest["layers"][index]);
        assert_eq!(config["rootfs"]["diff_ids"][index], format!("sha256:{}", Digest::of(&archive)));
        assert!(archive[512..].starts_with(contents));
    }

    let probe = ["curl", "--silent", "https://registry.test/v2/"];
    assert!(testbed.container_node("trusting").run(&probe).success().contains("UNAUTHORIZED"));
    const UNTRUSTED_CERTIFICATE: i32 = 60;
    assert_eq!(
        testbed.container_node(NodeSpec::new("wary").without_registry_ca()).run(&probe).status,
        UNTRUSTED_CERTIFICATE
    );
}

#[test]
fn a_download_is_kept_only_with_its_published_checksum() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let base = format!("http://{}", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten().take(4) {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let body = match head[0].split(' ').nth(1).unwrap() {
                "/good" => "program".to_owned(),
                "/altered" => "something else".to_owned(),
                _ => format!("{}\n", Digest::of("program")),
            };
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        }
    });
    let directory = tempfile::tempdir().unwrap();
    let error = programs::download(&format!("{base}/altered"), &directory.path().join("altered")).unwrap_err();
    assert!(error.to_string().contains("is published"), "{error:#}");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    programs::download(&format!("{base}/good"), &directory.path().join("good")).unwrap();
    assert_eq!(fs::read_to_string(directory.path().join("good")).unwrap(), "program");
    server.join().unwrap();
}
