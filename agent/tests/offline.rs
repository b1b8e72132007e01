//! The commands that work on files and directories, run as a user runs them.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/osc.yaml");

struct Scratch(TempDir);

struct Run {
    code: i32,
    output: String,
}

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, inside: &str) -> PathBuf {
        self.0.path().join("root").join(inside)
    }

    fn run(&self, arguments: &[&str]) -> Run {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gardener-node-agent"));
        let output = command.args(arguments).current_dir(self.0.path()).output().unwrap();
        Run {
            code: output.status.code().unwrap(),
            output: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        }
    }

    fn with(&self, command: &str, spec: &Value, flags: &[&str]) -> Run {
        let document =
            json!({"apiVersion": "extensions.gardener.cloud/v1alpha1", "kind": "OperatingSystemConfig", "spec": spec});
        fs::write(self.0.path().join("osc.json"), document.to_string()).unwrap();
        self.run(&[&[command, "--file", "osc.json", "--root", "root"], flags].concat())
    }

    fn apply(&self, spec: &Value) {
        let run = self.with("apply", spec, &[]);
        assert_eq!(run.code, 0, "{}", run.output);
    }

    /// Each entry's inode and time of change, which any write would move.
    fn stamps(&self) -> BTreeMap<PathBuf, (u64, i64, i64)> {
        fn walk(path: &Path, stamps: &mut BTreeMap<PathBuf, (u64, i64, i64)>) {
            let Ok(metadata) = fs::symlink_metadata(path) else { return };
            stamps.insert(path.to_owned(), (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()));
            if metadata.is_dir() {
                fs::read_dir(path).unwrap().for_each(|entry| walk(&entry.unwrap().path(), stamps));
            }
        }
        let mut stamps = BTreeMap::new();
        walk(&self.path(""), &mut stamps);
        stamps
    }
}

fn file(path: &str, mode: u32, data: &str) -> Value {
    json!({"path": path, "permissions": mode, "content": {"inline": {"data": data}}})
}

fn unit(name: &str, wanted_by: &str) -> Value {
    json!({"name": name, "content": format!("[Service]\nExecStart=/bin/true\n[Install]\nWantedBy={wanted_by}\n")})
}

#[test]
fn the_example_is_planned_applied_and_then_left_alone() {
    let scratch = Scratch::new();
    let plan = ["plan", "--file", EXAMPLE, "--root", "root", "--exit-code"];
    let apply = ["apply", "--file", EXAMPLE, "--root", "root"];
    assert_eq!(scratch.run(&["validate", EXAMPLE]).code, 0);
    assert_eq!(scratch.run(&plan).code, 2);
    assert!(scratch.stamps().is_empty());

    assert_eq!(scratch.run(&apply).code, 0);
    assert!(
        fs::read_to_string(scratch.path("etc/containerd/config.toml")).unwrap().contains("/etc/containerd/certs.d")
    );

    let before = scratch.stamps();
    assert_eq!(scratch.run(&plan).code, 0);
    assert_eq!(scratch.run(&apply).output, "Nothing to change.\n");
    assert_eq!(scratch.stamps(), before);
}

#[test]
fn removals_take_ours_and_spare_foreign_files() {
    let scratch = Scratch::new();
    let mut ours = unit("a.service", "multi-user.target");
    ours["dropIns"] = json!([{"name": "ours.conf", "content": "[Service]\n"}]);
    scratch.apply(&json!({"files": [file("/etc/a", 0o4777, "a")], "units": [ours]}));
    let link = scratch.path("etc/systemd/system/multi-user.target.wants/a.service");
    let foreign = scratch.path("etc/systemd/system/a.service.d/foreign.conf");
    assert_eq!(fs::metadata(scratch.path("etc/a")).unwrap().mode() & 0o7777, 0o4777);
    assert!(link.is_symlink());
    fs::write(&foreign, "theirs").unwrap();

    scratch.apply(&json!({"units": [unit("a.service", "other.target")]}));
    assert!(!link.is_symlink() && scratch.path("etc/systemd/system/other.target.wants/a.service").is_symlink());
    assert!(!scratch.path("etc/a").exists() && !foreign.with_file_name("ours.conf").exists());

    scratch.apply(&json!({}));
    assert!(!scratch.path("etc/systemd/system/a.service").exists());
    assert!(!scratch.path("etc/systemd/system/other.target.wants/a.service").is_symlink());
    assert_eq!(fs::read_to_string(foreign).unwrap(), "theirs");
}

#[test]
fn a_file_becomes_a_directory_and_back() {
    let scratch = Scratch::new();
    for path in ["/etc/a", "/etc/a/b/c", "/etc/a"] {
        scratch.apply(&json!({"files": [file(path, 0o644, path)]}));
        assert_eq!(fs::read_to_string(scratch.path(&path[1..])).unwrap(), path);
    }
    assert_eq!(fs::read_dir(scratch.path("etc")).unwrap().count(), 1);
}

#[test]
fn a_file_that_moves_to_another_name_of_itself_stays() {
    let scratch = Scratch::new();
    fs::create_dir_all(scratch.path("usr/lib")).unwrap();
    symlink("usr/lib", scratch.path("lib")).unwrap();
    scratch.apply(&json!({"files": [file("/lib/a", 0o644, "a")]}));
    scratch.apply(&json!({"files": [file("/usr/lib/a", 0o644, "a")]}));
    assert_eq!(fs::read_to_string(scratch.path("usr/lib/a")).unwrap(), "a");
}

#[test]
fn no_link_leads_a_write_outside_the_root() {
    let scratch = Scratch::new();
    let outside = scratch.0.path().join("outside");
    fs::create_dir_all(&outside).unwrap();
    fs::create_dir_all(scratch.path("")).unwrap();
    symlink(&outside, scratch.path("etc")).unwrap();
    symlink("../outside", scratch.path("var")).unwrap();

    scratch.apply(&json!({"files": [file("/etc/a", 0o644, "a")], "units": [unit("a.service", "multi-user.target")]}));

    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    assert!(scratch.path(&outside.to_str().unwrap()[1..]).join("a").is_file());
}

#[test]
fn a_refused_config_names_each_fault_and_changes_nothing() {
    let scratch = Scratch::new();
    scratch.apply(&json!({"files": [file("/etc/a", 0o644, "old")]}));
    fs::write(scratch.path("foreign"), "theirs").unwrap();
    fs::create_dir(scratch.path("srv")).unwrap();
    let before = scratch.stamps();
    let bad_base64 = json!({"path": "/b", "content": {"inline": {"encoding": "b64", "data": "%"}}});
    let own_config = file("/var/lib/gardener-node-agent/config-v1.yaml", 0o600, "kind: Other");
    for (faulty, expected) in [
        (
            vec![file("relative", 0o644, ""), bad_base64],
            &["osc.json: spec.files[1].path", "spec.files[2].content.inline.data"][..],
        ),
        (
            vec![file("/foreign/a", 0o644, ""), file("/srv", 0o644, "")],
            &["/foreign is no directory", "/srv cannot be written"],
        ),
        (vec![own_config], &["config-v1.yaml"]),
    ] {
        let run =
            scratch.with("apply", &json!({"files": ([vec![file("/etc/a", 0o644, "new")], faulty].concat())}), &[]);
        assert!(run.code == 1 && expected.iter().all(|text| run.output.contains(text)), "{}", run.output);
        assert_eq!(scratch.stamps(), before);
    }
}

#[test]
fn the_plan_shows_diffs_and_causes_but_no_secret() {
    let scratch = Scratch::new();
    let spec = |value: &str| {
        let files = [
            file("/open", 0o644, value),
            file("/private", 0o600, &format!("hush-{value}")),
            file("/leaky", 0o644, &format!("token: hush-{value}")),
        ];
        json!({"files": files, "units": [{"name": "a.service", "content": "[Service]", "filePaths": ["/open"]}]})
    };
    scratch.apply(&spec("old"));

    let plan = scratch.with("plan", &spec("new"), &[]).output;
    assert!(plan.contains("    -old\n    +new\n") && plan.contains("restart a.service: /open changed"), "{plan}");
    let json = scratch.with("plan", &spec("new"), &["-o", "json"]).output;
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["units"][0]["cause"], "/open changed");
    assert!(!plan.contains("hush") && !json.contains("hush"));
    assert!(scratch.with("plan", &spec("new"), &["--show-secrets"]).output.contains("+hush-new"));
}

impl Scratch {
    fn report(&self, command: &str) -> (i32, Value) {
        let run = self.run(&[command, "--root", "root", "-o", "json"]);
        (run.code, serde_json::from_str(&run.output).unwrap_or(Value::String(run.output)))
    }
}

#[test]
fn status_reads_under_the_lock_changes_nothing_and_shows_no_contents() {
    let scratch = Scratch::new();
    assert_eq!(scratch.report("status").0, 1);
    fs::create_dir(scratch.path("")).unwrap();
    let (code, empty) = scratch.report("status");
    assert_eq!((code, &empty["problems"]), (2, &json!(["no config has been applied yet"])));

    scratch.apply(&json!({"files": [file("/etc/hostname", 0o644, "Worker-1\n"), file("/etc/key", 0o600, "hunter2")]}));
    let lock = fs::File::open(scratch.path("var/lib/gardener-node-agent/state")).unwrap();
    lock.lock().unwrap();
    let stamps = scratch.stamps();
    let (code, status) = scratch.report("status");
    assert_eq!((code, &status["nodeLabel"]), (0, &json!("kubernetes.io/hostname=worker-1")), "{status}");
    assert_eq!(status["applied"]["checksum"], scratch.report("history").1["generations"][0]["checksum"]);
    assert_eq!(scratch.stamps(), stamps);

    fs::write(scratch.path("etc/key"), "hunter3").unwrap();
    let run = scratch.run(&["status", "--root", "root"]);
    assert!(run.code == 2 && run.output.contains("/etc/key") && !run.output.contains("hunter"), "{}", run.output);
}

#[test]
fn status_names_each_damaged_part() {
    let scratch = Scratch::new();
    let mut expired = rcgen::CertificateParams::default();
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let expired = expired.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem();
    scratch.apply(&json!({"files": [file("/var/lib/kubelet/pki/kubelet-client-current.pem", 0o600, &expired)]}));
    for (path, text) in [
        ("var/lib/gardener-node-agent/state/ledger.json", "{"),
        ("var/lib/gardener-node-agent/credentials/kubeconfig", "token: [hunter2"),
        ("etc/gardener-node-agent/policy.yaml", "version: 2"),
        ("run/gardener-node-agent/gardener-node-init.json", r#"{"waiting": {"image": "no such image"}}"#),
    ] {
        fs::create_dir_all(scratch.path(path).parent().unwrap()).unwrap();
        fs::write(scratch.path(path), text).unwrap();
    }
    let Run { code, output } = scratch.run(&["status", "--root", "root"]);
    for words in ["ledger is damaged", "kubeconfig is unusable", "policy.yaml", "no such image", "expired at 2001"] {
        assert!(code == 2 && output.contains(words) && !output.contains("hunter"), "{words}: {output}");
    }
    assert_eq!(scratch.report("history").0, 1);
}

#[test]
fn history_keeps_the_last_twenty_generations() {
    let scratch = Scratch::new();
    (0..22).for_each(|round| scratch.apply(&json!({"files": [file("/round", 0o644, &round.to_string())]})));
    let (_, history) = scratch.report("history");
    let numbers: Vec<_> =
        history["generations"].as_array().unwrap().iter().map(|it| it["generation"].clone()).collect();
    assert_eq!(numbers, Vec::from_iter(3..=22));
    assert_eq!(scratch.run(&["history", "--root", "root"]).output.matches("applied").count(), 20);
}

#[test]
fn apply_needs_exactly_one_target() {
    let scratch = Scratch::new();
    for (flags, words) in [(&[][..], "required"), (&["--live", "--root", "root"], "cannot be used with")] {
        let run = scratch.run(&[&["apply", "--file", "no-such-file"], flags].concat());
        assert!(run.code == 1 && run.output.contains(words), "{}", run.output);
    }
}

#[test]
fn a_report_that_cannot_be_written_is_a_failure() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gardener-node-agent"));
    let output = command.args(["validate", EXAMPLE]).stdout(fs::File::create("/dev/full").unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("cannot write to standard output"));
}
