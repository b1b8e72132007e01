//! What the heavy measures apply: large files in images, and many small ones.

use std::fs;

use host::Digest;
use serde_json::json;

use crate::{Image, Machine, Must, Osc, Testbed, programs};

const MEGABYTE: usize = 1_000_000;
/// Each image with its files' names and megabytes.
pub const TWO_IMAGES: Images = &[("pair", &[("a", 50), ("b", 50)]), ("single", &[("c", 100)])];
pub const HUGE_IMAGE: Images = &[("huge", &[("d", 200)])];

pub type Images = &'static [(&'static str, &'static [(&'static str, usize)])];

pub struct Pushed {
    /// Each image with its manifest.
    pub manifests: Vec<Digest>,
    /// Image, name and digest.
    files: Vec<(String, &'static str, Digest)>,
}

/// The bytes are those of a real program, so that they compress as such.
pub fn push(testbed: &Testbed, images: Images) -> Pushed {
    let program = fs::read(programs::kubernetes("kube-apiserver")).must("read a program");
    let mut pushed = Pushed { manifests: Vec::new(), files: Vec::new() };
    for (name, files) in images {
        let (reference, mut image) = (format!("registry.test/bench/{name}:1"), Image::default());
        for (file, megabytes) in *files {
            let mut bytes = [file.as_bytes(), &program.repeat((megabytes * MEGABYTE).div_ceil(program.len()))].concat();
            bytes.truncate(megabytes * MEGABYTE);
            pushed.files.push((reference.clone(), file, Digest::of(&bytes)));
            image = image.file(file, bytes);
        }
        pushed.manifests.push(testbed.registry().push(&reference, image));
    }
    pushed
}

impl Pushed {
    pub fn add_to(&self, osc: &mut Osc) {
        for (image, file, _) in &self.files {
            osc.set_image_file(&format!("/opt/bench/{file}"), image, &format!("/{file}"));
        }
    }

    pub fn check(&self, node: &dyn Machine) {
        for (_, file, digest) in &self.files {
            let found = node.sh(&format!("openssl dgst -sha256 -r /opt/bench/{file}"));
            assert!(found.starts_with(&digest.to_string()), "{file} is not as it was pushed");
        }
    }
}

/// Adds small files, twenty to a directory below `top`.
pub fn add_files(osc: &mut Osc, top: &str, count: usize) {
    let file = |number: usize| {
        let content = json!({"inline": {"encoding": "", "data": format!("setting = {number}")}});
        json!({"path": format!("{top}/{}/{number}", number / 20), "permissions": 0o644, "content": content})
    };
    osc.0["spec"]["files"].as_array_mut().expect("a config has files").extend((0..count).map(file));
}
