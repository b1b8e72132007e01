//! The files in `fixtures/go-agent`. What differs from one testbed to the next is a placeholder there.

use std::{fs, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{Must, Osc, Testbed};

const CA: &str = "CLUSTER_CA_IN_BASE64";
const CHECKSUM: &str = "CHECKSUM_OF_THE_CONFIG";

/// A directory of configs, and of the files that an agent wrote for them.
pub struct Recording {
    directory: PathBuf,
    ca: String,
}

impl Recording {
    /// The recording in `directory`, fitted to `testbed`.
    pub fn new(testbed: &Testbed, directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), ca: BASE64_STANDARD.encode(testbed.authority().certificate()) }
    }

    /// Keeps a file that belongs to `osc`.
    pub fn save(&self, name: &str, osc: &Osc, text: &str) {
        let path = self.directory.join(name);
        let text = text.replace(&self.ca, CA).replace(&checksum(osc), CHECKSUM);
        let saved = fs::create_dir_all(host::durable::parent(&path)).and_then(|()| fs::write(&path, text));
        saved.must(format_args!("write {}", path.display()));
    }

    /// A file that belongs to `osc`.
    pub fn file(&self, name: &str, osc: &Osc) -> String {
        self.read(name).replace(CHECKSUM, &checksum(osc))
    }

    /// A config.
    pub fn config(&self, name: &str) -> Osc {
        Osc(serde_yaml::from_str(&self.read(name)).must(format_args!("decode {name}")))
    }

    fn read(&self, name: &str) -> String {
        let path = self.directory.join(name);
        fs::read_to_string(&path).must(format_args!("read {}", path.display())).replace(CA, &self.ca)
    }
}

fn checksum(osc: &Osc) -> String {
    host::Digest::of(osc.to_yaml()).to_string()
}
