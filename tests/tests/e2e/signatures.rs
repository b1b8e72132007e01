//! Signed images, with signatures that the real cosign makes.

use std::{fs, path::Path};

use host::{Digest, layout};
use serde_json::json;
use testbed::{AGENT_IMAGE, DEADLINE, Image, Machine, NodeKind, Osc, Output, Testbed, programs, run, wait_for};

use crate::common::{APPLIED, wait_for_log};

const KEY_FILE: &str = "/etc/keys/release.pub";
const TOOL: &str = "/opt/bin/tool";
const CANARY: &str = "/etc/canary";
const OUTSIDE: &str = "registry.test/signed-not/tool:1";
/// Images under the prefix that must install nothing, each with its reason.
const REFUSED: [(&str, &str); 5] = [
    ("registry.test/signed/tool:unsigned", "has no signature"),
    ("registry.test/signed/tool:foreign-tag", "no trusted key"),
    ("registry.test/signed/tool:foreign-bundle", "no trusted key"),
    ("registry.test/signed/tool:copied-tag", "for something else"),
    ("registry.test/signed/tool:copied-bundle", "for something else"),
];
const BY_TAG: &str = "registry.test/signed/tool:tag";
const BY_BUNDLE: &str = "registry.test/signed/tool:bundle";

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Tag,
    Bundle,
}

/// cosign, with no service but the testbed's registry.
struct Cosign<'a> {
    testbed: &'a Testbed,
    program: &'a Path,
}

impl Cosign<'_> {
    fn run(&self, arguments: &[&str]) {
        let mut command = self.testbed.command(self.program);
        let authority = self.testbed.registry().certificate_directory().join("ca.crt");
        command.current_dir(self.testbed.directory()).env("COSIGN_PASSWORD", "").env("SSL_CERT_FILE", authority);
        run(command.args(arguments)).success();
    }

    /// Makes a key pair, and gives its public half.
    fn key(&self, name: &str) -> String {
        self.run(&["generate-key-pair", "--output-key-prefix", name]);
        fs::read_to_string(self.testbed.directory().join(format!("{name}.pub"))).unwrap()
    }

    fn sign(&self, image: &str, key: &str, layout: Layout) {
        let image = image.replace("registry.test", &self.testbed.registry().address().to_string());
        let (key, format) = (format!("--key={key}.key"), format!("--new-bundle-format={}", layout == Layout::Bundle));
        self.run(&["sign", "--yes", "--use-signing-config=false", "--tlog-upload=false", &key, &format, &image]);
    }
}

/// Pushes the images, each of which has its own name in `/tool`.
fn publish(cosign: &Cosign) {
    let registry = cosign.testbed.registry();
    let push = |image: &str| registry.push(image, Image::default().file("/tool", image));
    push(OUTSIDE);
    let [_, _, _, copied_tag, copied_bundle] = REFUSED.map(|(image, _)| push(image));
    for (image, foreign, copy, layout, suffix) in [
        (BY_TAG, REFUSED[1].0, copied_tag, Layout::Tag, ".sig"),
        (BY_BUNDLE, REFUSED[2].0, copied_bundle, Layout::Bundle, ""),
    ] {
        let signed = push(image);
        cosign.sign(image, "release", layout);
        cosign.sign(foreign, "other", layout);
        registry.copy_tag("signed/tool", &format!("sha256-{signed}{suffix}"), &format!("sha256-{copy}{suffix}"));
    }
}

fn policy(key: serde_json::Value) -> String {
    let mut rule = key;
    rule["repository"] = "registry.test/signed".into();
    json!({"signatures": [rule]}).to_string()
}

#[test]
fn only_images_that_a_trusted_key_signed_are_installed() {
    // Before the testbed takes the network away.
    let program = programs::tool("cosign");
    let testbed = Testbed::start();
    let cosign = Cosign { testbed: &testbed, program: &program };
    let (release, other) = (cosign.key("release"), cosign.key("other"));
    publish(&cosign);
    let mut osc = testbed.minimal_osc(NodeKind::Container);
    let checksum = testbed.put_osc(&osc);
    let node = testbed.container_node("worker-1");

    init_waits_for_a_signature(&cosign, &node, &release);
    testbed.wait_for_checksum(node.name(), &checksum, DEADLINE);
    the_agent_follows_the_policy_of_the_config(&testbed, &node, &mut osc, &release, &other);
    a_directory_follows_its_own_policy(&testbed, &node, &release);
}

fn init_waits_for_a_signature(cosign: &Cosign, node: &dyn Machine, key: &str) {
    cosign.testbed.write_user_data(node);
    node.copy_in(&programs::ours("gardener-node-init"), "/opt/bin/gardener-node-init");
    node.write("/etc/init.pub", key.as_bytes(), 0o644);
    let refuses = |unit: &str, image: &str, words: &str| {
        let init = format!("/opt/bin/gardener-node-init --image {image} --public-key /etc/init.pub");
        node.sh(&format!("systemd-run --remain-after-exit --unit={unit} {init}"));
        assert!(wait_for_log(node, unit, words).contains("signature not verified"));
        assert!(!node.exists(layout::AGENT_BINARY));
    };
    for (index, (image, words)) in REFUSED.into_iter().enumerate() {
        let unit = format!("refused-{index}.service");
        refuses(&unit, image, words);
        node.sh(&format!("systemctl stop {unit}"));
    }
    refuses("fetch.service", AGENT_IMAGE, "has no signature");

    cosign.sign(AGENT_IMAGE, "release", Layout::Bundle);
    wait_for("init to succeed", DEADLINE, || node.unit_property("fetch.service", "SubState") == "exited");
    let pushed = Digest::of_file(&programs::ours("gardener-node-agent")).unwrap();
    assert_eq!(node.sh(&format!("sha256sum <{}", layout::AGENT_BINARY)), format!("{pushed}  -"));
}

fn the_agent_follows_the_policy_of_the_config(
    testbed: &Testbed,
    node: &dyn Machine,
    osc: &mut Osc,
    release: &str,
    other: &str,
) {
    let state = || {
        let checksum = testbed::applied_checksum(&testbed.node(node.name()).unwrap()).map(str::to_owned);
        (checksum, [TOOL, CANARY, KEY_FILE, layout::POLICY].map(|path| node.read(path)))
    };
    let refuses = |osc: &mut Osc, image: &str, words: &str| {
        let before = state();
        testbed.put_osc(osc.set_image_file(TOOL, image, "/tool").set_file(CANARY, image));
        wait_for(words, DEADLINE, || {
            let message = testbed.wait_for_condition(node.name(), APPLIED, "ApplyFailed");
            (message.contains(image) && message.contains(words)).then_some(()).ok_or(message)
        });
        assert_eq!(state(), before);
    };
    let installs = |osc: &mut Osc, image: &str| {
        testbed.roll_out(node, osc.set_image_file(TOOL, image, "/tool"));
        assert_eq!(node.read(TOOL).unwrap(), image);
    };

    // A policy that cannot be read switches nothing off, and a config can replace it.
    testbed.roll_out(node, osc.remove_file(layout::POLICY));
    node.write(layout::POLICY, b"signatures: 1", 0o644);
    refuses(osc, OUTSIDE, layout::POLICY);
    // This pull succeeds unchecked in a config that fails. It must not count under the next config's policy.
    osc.set_file(layout::POLICY, "version: 1").set_image_file("/opt/bin/absent", "registry.test/absent:1", "/tool");
    testbed.put_osc(osc.set_image_file(TOOL, REFUSED[0].0, "/tool"));
    wait_for("the pulls", DEADLINE, || {
        testbed.wait_for_condition(node.name(), APPLIED, "ApplyFailed").contains("absent")
    });

    osc.remove_file("/opt/bin/absent").set_file(layout::POLICY, policy(json!({"publicKeyFile": KEY_FILE})));
    osc.set_file(KEY_FILE, release);
    REFUSED.into_iter().for_each(|(image, words)| refuses(osc, image, words));
    [BY_TAG, BY_BUNDLE, OUTSIDE].into_iter().for_each(|image| installs(osc, image));

    // One config rotates the key and brings an image that only the new key signed.
    installs(osc.set_file(KEY_FILE, other), REFUSED[2].0);
    refuses(osc, BY_TAG, "no trusted key");
}

fn a_directory_follows_its_own_policy(testbed: &Testbed, node: &dyn Machine, key: &str) {
    let root = "/var/tmp/root";
    let write = |path: &str, text: &str| node.write(&format!("{root}{path}"), text.as_bytes(), 0o644);
    let command = |verb: &str, image: &str| -> Output {
        let file = json!({"path": TOOL, "content": {"imageRef": {"image": image, "filePathInImage": "/tool"}}});
        node.write("/var/tmp/osc.json", json!({"spec": {"files": [file]}}).to_string().as_bytes(), 0o600);
        node.run(&[layout::AGENT_BINARY, verb, "--file", "/var/tmp/osc.json", "--root", root])
    };
    let refuses = |verb: &str, image: &str, words: &str| {
        let output = command(verb, image);
        assert!(!output.succeeded() && output.stderr.contains(words), "{output}");
        assert!(!node.exists(&format!("{root}{TOOL}")));
    };
    write("/var/lib/ca-certificates-local/registry.crt", &testbed.registry().authority().certificate());

    write(layout::POLICY, &policy(json!({"publicKeyFile": KEY_FILE})));
    ["plan", "apply"].into_iter().for_each(|verb| refuses(verb, BY_TAG, KEY_FILE));
    write(layout::POLICY, &policy(json!({"publicKey": key})));
    let plan = command("plan", BY_TAG);
    assert!(plan.succeeded() && plan.stderr.contains("needs a signature"), "{plan}");
    refuses("apply", REFUSED[0].0, REFUSED[0].1);
    command("apply", BY_TAG).success();
    assert_eq!(node.read(&format!("{root}{TOOL}")).unwrap(), BY_TAG);
}
