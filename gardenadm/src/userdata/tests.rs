use std::{fs, path::Path, process};

use clap::Parser;
use host::Digest;

use super::*;
use crate::cli::{Cli, Command};

const FORMATS: [&str; 3] = ["cloud-config", "shell", "ignition"];
const PUBLIC_KEY: &str = "-----BEGIN PUBLIC KEY-----\nMFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEpsJJIzqWB/63B34aQO7etVzoSjen\nJzBcmdBGNcQIR9Xlk1dt3dEio2P0X/kg2DwABZst4HLCD/AJnJ6ewY1gJg==\n-----END PUBLIC KEY-----\n";
const CA: &str = "-----BEGIN CERTIFICATE-----\nQ0E=\n-----END CERTIFICATE-----\n";

fn user_data(line: &str) -> Result<String> {
    let line = format!("gardenadm userdata {line}").replace("HEX", &Digest::of("").to_string());
    let Command::Userdata(args) = Cli::try_parse_from(line.split_whitespace())?.command else { panic!("{line}") };
    let access = Access { server: "https://api.test".into(), ca: CA.into(), ..Access::default() };
    render(&args, &programs(&args)?, &access, TOKEN_PLACEHOLDER, "pool", "1.34.3")
}

fn file(dir: &Path, text: &str) -> String {
    let path = dir.join(Digest::of(text).to_string());
    fs::write(&path, text).unwrap();
    path.display().to_string()
}

#[test]
fn placeholders_stay_plain_in_each_format() {
    for format in FORMATS {
        let count = |flag| {
            let text = user_data(&format!("--format {format} {flag}")).unwrap();
            [TOKEN_PLACEHOLDER, NAME_PLACEHOLDER].map(|placeholder| text.matches(placeholder).count())
        };
        assert_eq!((count("--name-placeholder"), count("")), ([1, 1], [1, 0]), "{format}");
    }
}

#[test]
fn only_the_wanted_blocks_of_a_file_are_taken() {
    let dir = tempfile::tempdir().unwrap();
    let (public, private) = (PUBLIC_KEY.to_owned(), CA.replace("CERTIFICATE", "PRIVATE KEY"));
    let messy = file(dir.path(), &format!("\u{feff}{CA}# it's\u{2028}\n{private}{public}").replace('\n', "\r\n"));
    let with = |ca: &str, key: &str| {
        user_data(&format!("--format shell --agent-image r.test/a:1 --extra-ca {ca} --agent-public-key {key}")).unwrap()
    };

    let text = with(&messy, &messy);

    assert_eq!(text, with(&file(dir.path(), CA), &file(dir.path(), &public)));
    let key = "/var/lib/gardener-node-agent/agent-image.pub";
    assert!(text.contains(&format!("put {key} 644 '{public}'")), "{text}");
    assert!(text.contains(&format!("ExecStart=/usr/bin/gardener-node-init --image r.test/a:1 --public-key {key}\n")));
}

#[test]
fn bad_input_is_refused_with_the_cure() {
    let dir = tempfile::tempdir().unwrap();
    let ca = |text: &str| format!("--extra-ca {}", file(dir.path(), text));
    let too_large = FORMATS.map(|format| (format!("--format {format} {}", ca(&CA.repeat(300))), "stay under 16000"));
    let others = [
        (ca("nothing"), "holds no CERTIFICATE"),
        (ca(&CA.replace("Q0E=", "Q'")), "is damaged"),
        (ca(&" ".repeat(1 << 20)), "1 MiB or more"),
        (format!("--agent-image a --agent-public-key {}", file(dir.path(), CA)), "holds no PUBLIC KEY"),
        ("--init-url https://a".into(), "--init-sha256"),
        ("--init-url file:///a --init-sha256 HEX".into(), "starts with https://"),
        ("--agent-url https://\u{e4} --agent-sha256 HEX".into(), "percent-encode"),
        ("--agent-image a --agent-url https://a --agent-sha256 HEX".into(), "cannot be used with"),
        (
            format!(
                "--agent-image a --agent-public-key {}",
                file(dir.path(), &CA.replace("CERTIFICATE", "PUBLIC KEY"))
            ),
            "--agent-public-key",
        ),
        ("--agent-public-key k --agent-sha256 HEX".into(), "cannot be used with"),
        ("--agent-public-key k".into(), "--agent-image"),
        ("--agent-public-key k --agent-url https://a --agent-sha256 HEX".into(), "cannot be used with"),
        ("--token-placeholder --validity 2h".into(), "cannot be used with"),
    ];
    for (line, said) in too_large.into_iter().chain(others) {
        let error = format!("{:#}", user_data(&line).unwrap_err());
        assert!(error.contains(said), "{line}: {error}");
    }
}

#[test]
fn wget_serves_where_there_is_no_curl_and_a_wrong_download_is_dropped() {
    let dir = tempfile::tempdir().unwrap();
    let program = dir.path().join("bin/init");
    // Here a function stands for wget, and it saves the URL itself.
    let script = format!(
        "command() {{ [ \"$2\" = wget ]; }}\nwget() {{ printf %s \"$5\" >\"$4\"; }}\n{}",
        include_str!("download-init.sh")
    );
    let download = |url: &str| {
        let mut sh = process::Command::new("sh");
        sh.args(["-c", &script, "sh", url, &Digest::of("right").to_string()]).arg(&program).arg("/no/ca");
        (sh.output().unwrap().status.success(), fs::read_dir(dir.path().join("bin")).unwrap().count())
    };
    assert_eq!([download("wrong"), download("right"), download("wrong")], [(false, 0), (true, 1), (true, 1)]);
    assert_eq!(fs::read_to_string(&program).unwrap(), "right");
}
