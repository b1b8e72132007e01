//! Nothing that a node says in a whole run at debug level holds a token, a key or a secret file's content.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use host::layout::{self, AGENT_BINARY, POLICY, REGISTRY_LOGINS};
use serde_json::{Value, json};
use testbed::{
    AGENT_CONFIG, DEADLINE, Machine, NodeKind, OSC_SECRET, POOL, REGISTRY_NAME, REGISTRY_PASSWORD, REGISTRY_USER,
    Testbed, programs, wait_for,
};

use super::scrape;
use crate::common::{AGENT, APPLIED, wait_for_log, with_broken_kubelet};

const NODE: &str = "worker-1";
const SECRET_FILE: &str = "/etc/app/password";
const PASSWORDS: [&str; 2] = ["first-Xq7vLm2RtZp9", "second-Bn4kWc8YhJd3"];
const TOKEN_SECRET: &str = "gardener-valitail";
const TOKEN_FILE: &str = "/var/lib/valitail/auth-token";
const SYNCED: &str = "synced-Hy2cRw6DnUb8";
const INLINE: &str = "inline-Fg5sPu1NeKa6";
const EDITED: &str = "edited-Tz3mHr9QvCx2";

/// All that was said so far, by source.
#[derive(Default)]
struct Said(BTreeMap<&'static str, String>);

impl Said {
    fn add(&mut self, source: &'static str, text: impl std::fmt::Display) {
        *self.0.entry(source).or_default() += &format!("{text}\n");
    }

    fn listen(&mut self, testbed: &Testbed, node: &dyn Machine) {
        for command in ["status", "history", "doctor"] {
            for format in ["text", "json"] {
                let output = node.run(&[AGENT_BINARY, command, "-o", format]);
                assert!(output.status != 1 && !output.stdout.is_empty(), "{output}");
                self.add(command, output.stdout + &output.stderr);
            }
        }
        self.add("metrics", wait_for("a scrape", DEADLINE, || Some(scrape(node)).filter(|page| !page.is_empty())));
        self.add("status line", node.unit_property(AGENT, "StatusText"));
        self.add("progress", node.sh(&format!("cat {}/*.json", layout::RUN_DIR)));
        self.add("journal", node.sh("journalctl --sync; journalctl --all --output=export | tr -d '\\0'"));
        self.add("console", node.console());
        self.add("Events", testbed.kubectl(&["get", "events", "--all-namespaces", "-o", "json"]).success());
        self.add("Node", json!(testbed.node(NODE).unwrap()));
    }

    /// The sources that hold `secret` in any of its forms.
    fn sources_of(&self, secret: &str) -> BTreeSet<&'static str> {
        let forms = forms(secret);
        let holding = self.0.iter().filter(|(_, text)| forms.iter().any(|form| text.contains(form)));
        holding.map(|(source, _)| *source).collect()
    }
}

/// The text itself, as Rust prints its bytes, and in base64 at each of the three offsets within a longer text.
fn forms(secret: &str) -> Vec<String> {
    let encoded = (0..3).map(|offset| {
        let text = BASE64_STANDARD.encode(format!("{}{secret}", " ".repeat(offset)));
        text[4..text.len() - 4].to_owned()
    });
    encoded.chain([secret.to_owned(), format!("{:?}", secret.as_bytes()).replace(['[', ']'], "")]).collect()
}

/// The full lines of the private keys in a PEM text.
fn key_lines(pem: &str) -> Vec<String> {
    let keys = pem.split("-----BEGIN ").filter(|block| block.lines().next().is_some_and(|it| it.contains("PRIVATE")));
    let lines: Vec<_> = keys.flat_map(str::lines).filter(|line| line.len() == 64).map(str::to_owned).collect();
    assert!(!lines.is_empty(), "there is no key to look for");
    lines
}

#[test]
fn no_secret_shows_in_a_whole_run_at_debug_level() {
    let testbed = Testbed::builder().registry_login().start();
    let mut config: Value = serde_yaml::from_str(&testbed.agent_config()).unwrap();
    config["logLevel"] = json!("debug");
    config["controllers"]["token"]["syncConfigs"] = json!([{"secretName": TOKEN_SECRET, "path": TOKEN_FILE}]);
    let config = config.to_string();
    testbed.put_secret(TOKEN_SECRET, "token", SYNCED);
    let mut osc = testbed.minimal_osc(NodeKind::Container);
    osc.set_file(AGENT_CONFIG, &config).set_secret_file(SECRET_FILE, "password", "key");
    osc.set_file("/etc/app/inline", INLINE);
    osc.set_file(POLICY, "rollback: {healthyFor: 2s, deadline: 15s}\ndrift: {action: repair}\n");
    testbed.put_secret("password", "key", PASSWORDS[0]);
    testbed.put_osc(&osc);
    let node = testbed.container_node(NODE);
    let login = json!({"auths": {REGISTRY_NAME: {"username": REGISTRY_USER, "password": REGISTRY_PASSWORD}}});
    node.write(REGISTRY_LOGINS, login.to_string().as_bytes(), 0o600);
    // The newest config counts, so the agent logs at debug level from its first line.
    node.write(AGENT_CONFIG, config.as_bytes(), 0o600);
    node.sh(&format!("touch --date=tomorrow {AGENT_CONFIG}"));
    node.copy_in(&programs::ours("gardenadm"), "/usr/local/bin/gardenadm");
    let line = testbed.gardenadm(&["token", "create", "--print-join-command"]).success();
    let token = line.split_whitespace().skip_while(|word| *word != "--bootstrap-token").nth(1).unwrap();
    let mut said = Said::default();

    let joined = node.run(&["sh", "-c", &format!("{line} --log-level debug")]);
    assert!(joined.succeeded(), "{joined}");
    said.add("gardenadm", joined.stdout + &joined.stderr);
    assert!(wait_for_log(&node, AGENT, "certificatesigningrequests").contains("Asked the API server"));
    wait_for("the synced token", DEADLINE, || node.read(TOKEN_FILE).as_deref() == Some(SYNCED));
    said.listen(&testbed, &node);

    node.write(SECRET_FILE, EDITED.as_bytes(), 0o600);
    wait_for("the repair", DEADLINE, || testbed.events(NODE).iter().any(|it| it.starts_with("DriftRepaired")));
    assert_eq!(node.read(SECRET_FILE).unwrap(), PASSWORDS[0]);

    let mut invalid = osc.clone();
    invalid.file("/etc/app/inline")["content"]["inline"] = json!({"encoding": "b64", "data": INLINE});
    for document in [invalid.to_yaml(), format!("spec: {{files: [\"{INLINE}")] {
        let checksum = testbed.put_osc_secret(OSC_SECRET, POOL, document, &[]);
        wait_for("a refusal", DEADLINE, || {
            testbed.wait_for_condition(NODE, APPLIED, "InvalidConfig").contains(&checksum)
        });
        said.listen(&testbed, &node);
    }

    testbed.put_secret("password", "key", PASSWORDS[1]);
    testbed.put_osc(&with_broken_kubelet(&osc));
    testbed.wait_for_condition(NODE, APPLIED, "RolledBack");
    assert_eq!(node.read(SECRET_FILE).unwrap(), PASSWORDS[1]);
    said.listen(&testbed, &node);

    let kubeconfig: Value = serde_json::from_str(&node.read(layout::AGENT_KUBECONFIG).unwrap()).unwrap();
    let key = BASE64_STANDARD.decode(kubeconfig["users"][0]["user"]["client-key-data"].as_str().unwrap()).unwrap();
    let keys = [String::from_utf8(key).unwrap(), node.read(layout::KUBELET_CLIENT_CERTIFICATE).unwrap()];
    let token_secret = token.trim_matches('\'').split_once('.').unwrap().1;
    let texts =
        [token_secret, REGISTRY_PASSWORD, PASSWORDS[0], PASSWORDS[1], SYNCED, INLINE, EDITED].map(str::to_owned);
    for secret in texts.into_iter().chain(keys.iter().flat_map(|pem| key_lines(pem))) {
        assert_eq!(said.sources_of(&secret), [].into(), "{secret} has leaked");
    }

    // The search has to find a planted text in each source. A checksum and an image's tag reach them all.
    let [raw, encoded] = ["planted-Vb6j", "planted-Ws8dLy4GoMi7"];
    let image = format!("{REGISTRY_NAME}/tool:{raw}");
    testbed.put_osc_secret(OSC_SECRET, POOL, osc.to_yaml(), &[("checksum/data-script", raw)]);
    testbed.wait_for_checksum(NODE, raw, DEADLINE);
    testbed.put_osc(osc.set_image_file("/opt/bin/tool", &image, "/tool"));
    node.sh(&format!("printf 'user:{encoded}' | base64 | systemd-cat"));
    let everywhere: BTreeSet<_> = said.0.keys().copied().filter(|source| *source != "gardenadm").collect();
    wait_for("the planted secrets to be found", DEADLINE, || {
        said.listen(&testbed, &node);
        let found = (said.sources_of(raw), said.sources_of(encoded));
        (found == (everywhere.clone(), ["journal"].into())).then_some(()).ok_or(format!("{found:?}"))
    });
}
