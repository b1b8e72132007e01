//! The command line.

use std::path::PathBuf;

use clap::{ArgGroup, CommandFactory, Parser, error::ErrorKind};
use host::{Digest, layout};
use image::Reference;

use crate::install::{Job, Source};

/// Fetches gardener-node-agent, installs it and runs its bootstrap.
#[derive(Parser)]
#[command(name = crate::PROGRAM, version, group = ArgGroup::new("source").required(true))]
pub struct Arguments {
    /// Take the agent out of this OCI image
    #[arg(long, value_name = "REF", group = "source")]
    image: Option<Reference>,
    /// Install it only if this cosign public key has signed the image; if repeated, any one of them
    #[arg(long, value_name = "FILE", conflicts_with_all = ["url", "file"])]
    public_key: Vec<PathBuf>,
    /// Download the agent from this URL
    #[arg(long, group = "source", requires = "sha256")]
    url: Option<String>,
    /// The SHA-256 that the download must have
    #[arg(long, value_name = "HEX", conflicts_with_all = ["image", "file"])]
    sha256: Option<Digest>,
    /// Copy the agent from this file
    #[arg(long, value_name = "PATH", group = "source")]
    file: Option<PathBuf>,
    /// The directory of the agent's configuration
    #[arg(long, value_name = "DIR", default_value = layout::BASE_DIR)]
    config_dir: PathBuf,
}

impl Arguments {
    pub fn into_job(self) -> Result<Job, clap::Error> {
        let source = match (self.image, self.file, self.url.zip(self.sha256)) {
            (Some(image), ..) => Source::Image(image, self.public_key),
            (_, Some(file), _) => Source::File(file),
            (.., Some((url, sha256))) if url.starts_with("https://") || url.starts_with("http://") => {
                Source::Url(url, sha256)
            }
            _ => return Err(Self::command().error(ErrorKind::InvalidValue, "--url: start it with https://")),
        };
        Ok(Job { source, config_dir: self.config_dir })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Job, clap::Error> {
        let line = format!("init {line}").replace("HEX", &Digest::of("").to_string());
        Arguments::try_parse_from(line.split_whitespace())?.into_job()
    }

    #[test]
    fn takes_exactly_one_source() {
        let job = parse("--image r.example/agent:v1").unwrap();
        assert!(matches!(job.source, Source::Image(..)) && job.config_dir.as_os_str() == layout::BASE_DIR);
        assert!(matches!(parse("--url https://a/b --sha256 HEX").unwrap().source, Source::Url(..)));
        assert_eq!(parse("--file a --config-dir=/b").unwrap().config_dir.as_os_str(), "/b");
        let signed = parse("--image a --public-key b --public-key c").unwrap();
        assert!(matches!(signed.source, Source::Image(_, keys) if keys.len() == 2));
        for (line, complaint) in [
            ("--public-key a", "--image"),
            ("--file a --public-key b", "cannot be used with"),
            ("--url https://a/b --sha256 HEX --public-key b", "cannot be used with"),
            ("", "--image"),
            ("--image a --file b", "cannot be used with"),
            ("--file a --sha256 HEX", "cannot be used with"),
            ("--url https://a/b", "--sha256"),
            ("--url https://a/b --sha256 12", "64 hexadecimal"),
            ("--url a/b --sha256 HEX", "https://"),
            ("--image r.example/A", "lower-case"),
        ] {
            let error = parse(line).err().unwrap().to_string();
            assert!(error.contains(complaint), "{line}: {error}");
        }
    }
}
