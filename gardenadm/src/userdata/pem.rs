//! Certificates and keys without what else their files hold: comments, line ends of other systems, private keys.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};

pub const CERTIFICATE: &str = "CERTIFICATE";
pub const PUBLIC_KEY: &str = "PUBLIC KEY";

const LARGEST_FILE: u64 = 1 << 20;
const LINE_LENGTH: usize = 64;

/// The [`blocks`] of the file that `flag` names.
pub fn read(flag: &str, path: &Path, label: &str) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        let length = File::open(path)?.take(LARGEST_FILE).read_to_end(&mut bytes)?;
        ensure!((length as u64) < LARGEST_FILE, "it has 1 MiB or more: name a small PEM file");
        blocks(&bytes, label)
    };
    read().with_context(|| format!("{flag} {}", path.display()))
}

/// The blocks with `label`, of which there has to be one.
pub fn blocks(bytes: &[u8], label: &str) -> Result<String> {
    let (begin, end) = (format!("-----BEGIN {label}-----"), format!("-----END {label}-----"));
    let mut pem = String::new();
    for block in String::from_utf8_lossy(bytes).split(&begin).skip(1) {
        let body = block.split_once(&end).map(|(body, _)| body.split_whitespace().collect::<String>());
        let body = body.filter(|body| BASE64_STANDARD.decode(body).is_ok_and(|der| !der.is_empty()));
        let body = body.with_context(|| format!("a {label} in it is damaged: copy it again"))?;
        let lines: Vec<_> = body.as_bytes().chunks(LINE_LENGTH).map(String::from_utf8_lossy).collect();
        pem += &format!("{begin}\n{}\n{end}\n", lines.join("\n"));
    }
    ensure!(!pem.is_empty(), "it holds no {label}: give PEM text with the line {begin}");
    Ok(pem)
}
