//! A real registry, with TLS from a CA of its own.

use std::{fs, net::Ipv4Addr, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use host::Digest;
use reqwest::{Method, RequestBuilder, Response};
use serde_json::json;

use crate::{Authority, DEADLINE, Daemon, Image, Must, image::MANIFEST_TYPE, process, programs, site::Site, wait_for};

/// The name by which nodes know the registry.
pub const REGISTRY_NAME: &str = "registry.test";
/// The user of a registry with a login.
pub const REGISTRY_USER: &str = "testbed";
/// The password of a registry with a login.
pub const REGISTRY_PASSWORD: &str = "registry-password";
const STORAGE: &str = "storage/docker/registry/v2";
const PASSWORD_BCRYPT: &str = "$2b$04$abcdefghijklmnopqrstuuvMfIFKvu0UMo4ROgipiW53f9qa5YK3q";

/// The testbed's registry, on port 443.
pub struct Registry {
    address: Ipv4Addr,
    authority: Authority,
    directory: PathBuf,
    client: reqwest::Client,
    daemon: Daemon,
    site: Arc<Site>,
}

impl Registry {
    pub(crate) fn start(site: &Arc<Site>, address: Ipv4Addr, login: bool) -> Self {
        let authority = Authority::new("testbed-registry");
        let serving = authority.server(&[REGISTRY_NAME, &address.to_string(), &crate::ipv6_of(address).to_string()]);
        let directory = site.directory(address, 0o700);
        let mut config = json!({
            "version": "0.1",
            "log": {"level": "warn"},
            "storage": {"filesystem": {"rootdirectory": directory.join("storage")}},
            "http": {"addr": format!("{address}:443"), "tls": {"certificate": "serving.pem", "key": "serving.pem"}},
        });
        if login {
            config["auth"] = json!({"htpasswd": {"realm": "testbed", "path": "htpasswd"}});
        }
        for (name, contents) in [
            ("config.json", config.to_string()),
            ("ca.crt", authority.certificate()),
            ("serving.pem", serving.certificate + &serving.key),
            ("htpasswd", format!("{REGISTRY_USER}:{PASSWORD_BCRYPT}\n")),
        ] {
            fs::write(directory.join(name), contents).must("configure the registry");
        }
        let mut command = process::command(programs::system("docker-registry", "docker-registry"));
        command.args(["serve", "config.json"]).current_dir(&directory);
        let mut daemon = site.spawner.spawn(command, &directory.join("registry.log"));
        wait_for("the registry to listen", DEADLINE, || {
            daemon.assert_running();
            std::net::TcpStream::connect((address, 443))
        });
        let trusted = reqwest::Certificate::from_pem(authority.certificate().as_bytes()).must("read a certificate");
        let client = reqwest::Client::builder().no_proxy().timeout(DEADLINE).tls_certs_only([trusted]).build();
        Self { address, authority, directory, client: client.must("make a client"), daemon, site: site.clone() }
    }

    /// Its address, for programs of this machine, which cannot resolve [`REGISTRY_NAME`].
    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// Its CA.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// A directory whose `ca.crt` is its CA's certificate.
    pub fn certificate_directory(&self) -> &std::path::Path {
        &self.directory
    }

    /// Its access log.
    pub fn log(&self) -> String {
        self.daemon.log()
    }

    /// Pushes `image` as `reference`, such as `registry.test/some/name:tag`, and gives the manifest's digest.
    #[track_caller]
    pub fn push(&self, reference: &str, image: Image) -> Digest {
        let push = || {
            let path = reference.strip_prefix(REGISTRY_NAME).context("it names another registry")?;
            let (repository, tag) = path.rsplit_once(':').context("it has no tag")?;
            let base = format!("https://{}/v2{repository}", self.address);
            let manifest = image.store(|digest, blob| self.upload(&base, digest, blob))?;
            let digest = Digest::of(&manifest);
            self.send(
                self.client.put(format!("{base}/manifests/{tag}")).header("content-type", MANIFEST_TYPE).body(manifest),
            )?;
            anyhow::Ok(digest)
        };
        push().must(format_args!("push {reference}"))
    }

    /// Serves a file for download, and gives its URL for nodes and its SHA-256.
    #[track_caller]
    pub fn serve(&self, file: &std::path::Path) -> (String, Digest) {
        let contents = fs::read(file).must(format_args!("read {}", file.display()));
        let digest = Digest::of(&contents);
        let name = format!("sha256:{digest}");
        self.upload(&format!("https://{}/v2/downloads", self.address), &name, contents).must("upload a file");
        (format!("https://{REGISTRY_NAME}/v2/downloads/blobs/{name}"), digest)
    }

    fn upload(&self, base: &str, digest: &str, blob: Vec<u8>) -> Result<()> {
        if self.send(self.client.head(format!("{base}/blobs/{digest}"))).is_err() {
            let upload = self.send(self.client.request(Method::POST, format!("{base}/blobs/uploads/")))?;
            let location = upload.headers().get("location").context("no place to upload to")?.to_str()?;
            self.send(self.client.put(location).query(&[("digest", digest)]).body(blob))?;
        }
        Ok(())
    }

    /// Lets the tag `to` of `repository` name what its tag `from` names.
    #[track_caller]
    pub fn copy_tag(&self, repository: &str, from: &str, to: &str) {
        let url = |tag: &str| format!("https://{}/v2/{repository}/manifests/{tag}", self.address);
        let copy = || {
            let accepted = format!("{MANIFEST_TYPE}, application/vnd.oci.image.index.v1+json");
            let found = self.send(self.client.get(url(from)).header("accept", accepted))?;
            let kind = found.headers().get("content-type").context("it has no type")?.clone();
            let manifest = self.site.runtime.block_on(found.bytes())?;
            self.send(self.client.put(url(to)).header("content-type", kind).body(manifest))
        };
        copy().must(format_args!("copy {repository}:{from}"));
    }

    /// Where a blob or a manifest lies on its disk.
    pub(crate) fn blob_path(&self, digest: Digest) -> PathBuf {
        self.directory.join(format!("{STORAGE}/blobs/sha256/{digest:.2}/{digest}/data"))
    }

    /// The manifest that was pushed as `reference`.
    pub(crate) fn manifest_of(&self, reference: &str) -> Digest {
        let path = reference.trim_start_matches(REGISTRY_NAME).replace(':', "/_manifests/tags/");
        let link = fs::read_to_string(self.directory.join(format!("{STORAGE}/repositories{path}/current/link")));
        link.must(format_args!("find {reference}")).parse().must("read a digest")
    }

    fn send(&self, request: RequestBuilder) -> Result<Response> {
        let request = request.basic_auth(REGISTRY_USER, Some(REGISTRY_PASSWORD));
        Ok(self.site.runtime.block_on(async { request.send().await })?.error_for_status()?)
    }
}
