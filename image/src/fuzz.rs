//! What has to hold for any input. `make fuzz` searches for one that breaks it.

#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use std::fs;

use host::Digest;
use tar::{EntryType, Header};

use crate::{
    Reference, Wanted,
    auth::bearer_parameters,
    extract::{Lookups, Step},
    layer,
    output::Outputs,
};

/// What is printed of a reference reads back as it, and cannot leave its place in a URL.
pub fn reference(bytes: &[u8]) {
    let Ok(read) = String::from_utf8_lossy(bytes).parse::<Reference>() else { return };
    let text = read.to_string();
    assert_eq!(text.parse::<Reference>().unwrap(), read);
    assert!(text.chars().all(|c| c.is_ascii_graphic() && !"?#%\\".contains(c)) && !text.contains("/../"), "{text}");
}

/// Parameters that are written again in quotes read the same.
pub fn challenge(bytes: &[u8]) {
    let Some(mut read) = bearer_parameters(&String::from_utf8_lossy(bytes)) else { return };
    read.retain(|key, value| key.chars().all(|c| c.is_ascii_lowercase()) && !value.contains('"'));
    let written: String = read.iter().map(|(key, value)| format!("{key}=\"{value}\", ")).collect();
    assert_eq!(bearer_parameters(&format!("Bearer {written},")), Some(read));
}

/// The walk ends, and a file that it finds has the digest that it gives. The bytes are tried as one layer, and as a
/// list of entries in layers, as chance makes few archives whose checksums are right.
pub fn layers(bytes: &[u8]) {
    walk(&[bytes.to_vec()]);
    walk(&String::from_utf8_lossy(bytes).split("\n\n").take(6).map(archive).collect::<Vec<_>>());
}

/// Each line is a letter for the kind, a name, and for a link `>` and its target.
fn archive(lines: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, rest) in lines.lines().take(12).filter_map(|line| line.split_at_checked(1)) {
        let kinds =
            [("d", EntryType::Directory), ("s", EntryType::Symlink), ("h", EntryType::Link), ("p", EntryType::Fifo)];
        let kind = kinds.into_iter().find(|(letter, _)| *letter == kind).map_or(EntryType::Regular, |(_, kind)| kind);
        let (mut header, (name, target)) = (Header::new_gnu(), rest.split_once('>').unwrap_or((rest, "")));
        let contents = if kind.is_file() { target } else { "" };
        let raw = header.as_old_mut();
        for (field, text) in [(&mut raw.name, name), (&mut raw.linkname, target)] {
            field.iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte);
        }
        header.set_entry_type(kind);
        header.set_size(contents.len() as u64);
        header.set_cksum();
        archive.append(&header, contents.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

/// `layers` starts with the top one.
fn walk(layers: &[Vec<u8>]) -> Option<Vec<u8>> {
    let destination = format!("/dev/shm/fuzzed-{}-{:?}", std::process::id(), std::thread::current().id()).into();
    let (wanted, mut outputs) = ([Wanted { path_in_image: "/a/b".into(), destination }], Outputs::default());
    let mut lookups = Lookups::new(&wanted, &mut outputs).unwrap();
    let digests = loop {
        match lookups.next(layers.len()).ok()? {
            Step::Done(digests) => break digests,
            Step::Ask(at, queries) => lookups.learn(at, layer::scan_bytes(&layers[at], &queries).ok()?),
        }
    };
    let found = fs::read(&wanted[0].destination).unwrap();
    assert_eq!(digests, [Digest::of(&found)]);
    Some(found)
}

#[test]
fn the_checks_hold_for_ordinary_input_and_all_findings() {
    reference(b"[::1]:5000/a/b_c:v1");
    // It outgrows the limit when it gets its `library/`.
    reference(&[b'a'; 255]);
    challenge(b"Bearer realm=\"https://a/b\",service=c");
    layers(b"fa/b>text");
    assert_eq!(walk(&[archive("sa/b>../c"), archive("fc>text")]).unwrap(), b"text");
}
