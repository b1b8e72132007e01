//! `validate`, `plan` and `apply --root`, run as a user runs them.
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
