//! The two steps, each repeated until it succeeds: install the agent, and start it.

use std::{
    ffi::OsString,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use host::{Digest, Root, durable, layout, logging, process, progress::Progress, retry::Retry};
use image::{Puller, Reference, Settings, Wanted};
use tokio::{process::Command, time::Instant};

const PATH_IN_IMAGE: &str = "/gardener-node-agent";
const MODE: u32 = 0o755;
const FIRST_DELAY: Duration = Duration::from_millis(200);
const LONGEST_DELAY: Duration = Duration::from_secs(10);
const VERSION_DEADLINE: Duration = Duration::from_secs(30);
/// `bootstrap` may have to format the kubelet's volume.
const BOOTSTRAP_DEADLINE: Duration = Duration::from_secs(15 * 60);

/// Where the agent comes from.
pub enum Source {
    Image(Reference),
    Url(String, Digest),
    File(PathBuf),
}

pub struct Job {
    pub source: Source,
    pub config_dir: PathBuf,
}

impl Job {
    /// Does both steps. Once `patience` has run out, the next failure is final.
    pub async fn run(&self, root: &Root, patience: Duration) -> Result<()> {
        let progress = Progress::new(root, crate::PROGRAM);
        let deadline = Instant::now() + patience;
        reach(&progress, "agent installed", deadline, async || self.install(root).await).await?;
        reach(&progress, "agent started", deadline, async || self.bootstrap(root).await).await
    }

    async fn install(&self, root: &Root) -> Result<()> {
        // Since the join, configs may have brought a newer agent than the one that we were told of.
        if root.exists(layout::AGENT_KUBECONFIG) && root.exists(layout::AGENT_BINARY) {
            tracing::info!("This machine has joined already and keeps its agent");
            return Ok(());
        }
        let target = root.entry(layout::AGENT_BINARY)?;
        durable::create_dirs(durable::parent(&target))?;
        let staged = durable::sibling(&target);
        let installed = async {
            self.source.fetch(root, &staged).await?;
            let version = version(&staged).await.context(
                "the fetched agent does not run: check that it is built for this machine and /opt/bin is not noexec",
            )?;
            durable::install(&staged, &target, MODE)?;
            tracing::info!(version = version.trim(), "Installed the agent");
            Ok(())
        };
        installed.await.inspect_err(|_| drop(fs::remove_file(&staged)))
    }

    async fn bootstrap(&self, root: &Root) -> Result<()> {
        let mut config_dir = OsString::from("--config-dir=");
        config_dir.push(&self.config_dir);
        let mut command = Command::new(root.follow(layout::AGENT_BINARY)?);
        command.arg("bootstrap").arg(config_dir);
        let said = process::run(&mut command, BOOTSTRAP_DEADLINE).await.context("cannot start the agent")?;
        // Its standard output is meant for the console: a warning that the API server is out of reach.
        for line in said.lines() {
            tracing::info!("{line}");
            logging::console(line);
        }
        Ok(())
    }
}

impl Source {
    async fn fetch(&self, root: &Root, destination: &Path) -> Result<()> {
        match self {
            Self::Image(image) => {
                let wanted = Wanted { path_in_image: PATH_IN_IMAGE.to_owned(), destination: destination.to_owned() };
                Puller::new(root, Settings::default()).pull(image, &[wanted]).await?;
            }
            Self::Url(url, sha256) => image::download(root, url, *sha256, destination).await?,
            Self::File(path) => {
                File::open(root.follow(path)?)
                    .and_then(|mut file| io::copy(&mut file, &mut durable::create(destination)?))
                    .with_context(|| format!("cannot copy the agent from {} (--file)", path.display()))?;
            }
        }
        Ok(())
    }
}

async fn version(program: &Path) -> Result<String> {
    fs::set_permissions(program, Permissions::from_mode(MODE))?;
    process::run(Command::new(program).arg("--version"), VERSION_DEADLINE).await
}

async fn reach(progress: &Progress, phase: &str, deadline: Instant, step: impl AsyncFn() -> Result<()>) -> Result<()> {
    let mut retry = Retry::new(FIRST_DELAY, LONGEST_DELAY);
    while let Err(error) = step().await {
        progress.waiting(phase, &error);
        let next = Instant::now() + retry.delay();
        if next > deadline {
            return Err(error);
        }
        tokio::time::sleep_until(next).await;
    }
    progress.settled(phase);
    progress.reached(phase);
    Ok(())
}
