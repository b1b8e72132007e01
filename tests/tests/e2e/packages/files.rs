//! The files of a release, as their formats' own tools see them.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use host::Digest;
use serde_json::Value;
use testbed::{
    packages::{self, VERSION},
    programs, run,
};

const PRODUCTS: [&str; 2] = ["gardener-node-agent", "gardenadm"];

#[test]
fn lintian_finds_no_error() {
    let packages = packages::built();
    let mut lintian = Command::new(programs::system("lintian", "lintian"));
    run(lintian.args(["--allow-root", "--fail-on=error"]).args(PRODUCTS.map(|name| packages.deb(name)))).success();
}

#[test]
fn the_same_programs_give_the_same_bytes() {
    let (first, again) = (packages::next(), tempfile::tempdir().unwrap());
    packages::make(again.path(), 2).unwrap();
    let sums = |directory: &Path| fs::read_to_string(directory.join("SHA256SUMS")).unwrap();
    assert_eq!(sums(again.path()), sums(&first.directory));
}

#[test]
fn the_tarballs_sums_and_bills_agree() {
    let (packages, unpacked) = (packages::built(), tempfile::tempdir().unwrap());
    let checked = run(Command::new("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(&packages.directory));
    let files = fs::read_dir(&packages.directory).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(checked.success().lines().count(), files.filter(|it| it.as_encoded_bytes().starts_with(b"g")).count());

    for (name, page) in PRODUCTS.into_iter().zip(["man8/gardener-node-init.8", "man1/gardenadm-pool-apply.1"]) {
        let mut tar = Command::new("tar");
        run(tar.args(["--strip-components=1", "-xf"]).arg(packages.tarball(name)).current_dir(&unpacked)).success();
        let path = |path: String| unpacked.path().join(path);
        assert!(run(Command::new("zcat").arg(path(format!("share/man/{page}.gz")))).success().contains(".SH OPTIONS"));
        run(Command::new("bash").arg(path(format!("share/bash-completion/completions/{name}")))).success();
        let licences = fs::read_to_string(path(format!("share/licenses/{name}/THIRD-PARTY-LICENSES"))).unwrap();

        let bill = fs::read(packages.directory.join(format!("{name}-{VERSION}-linux-amd64.cdx.json"))).unwrap();
        let bill: Value = serde_json::from_slice(&bill).unwrap();
        let components = bill["components"].as_array().unwrap();
        let component = |name: &str| components.iter().find(|it| it["name"] == name);
        let digest = Digest::of_file(&path(format!("bin/{name}"))).unwrap();
        assert_eq!(component(name).unwrap()["hashes"][0]["content"], digest.to_string());
        for linked in ["glibc", "ring", "rustls", "zstd-sys"] {
            let version = component(linked).unwrap()["version"].as_str().unwrap();
            assert!(licences.contains(&format!("\n{linked} {version}: ")), "{linked} has no licence");
        }
        assert_eq!(["proptest", "serde_derive", "clap_mangen"].map(component), [None; 3]);
        let ids: BTreeSet<_> = components.iter().map(|it| it["bom-ref"].as_str()).collect();
        let used = bill["dependencies"].as_array().unwrap().iter().flat_map(|it| it["dependsOn"].as_array().unwrap());
        assert_eq!(used.map(Value::as_str).collect::<BTreeSet<_>>(), ids);
    }
}
