//! Three `lockstep serve` processes on loopback, in a temporary folder.
//!
//! Invariant: no node outlives this process. Dropping [`Nodes`] kills them and removes the folder; if this
//! process is killed outright, each sees its standard input close, and exits.

use std::fs::File;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub const NAMES: [&str; 3] = ["n1", "n2", "n3"];
const START_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Nodes {
    // Declared before the folder, so that the processes end before their files go.
    nodes: Vec<Node>,
    folder: TempDir,
}

struct Node {
    name: &'static str,
    listen: SocketAddr,
    peer: SocketAddr,
    process: Option<Process>,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Nodes {
    pub async fn start() -> Result<Self> {
        let folder =
            tempfile::Builder::new().prefix("lockstep-demo-").tempdir().context("cannot make a temporary folder")?;
        // All six are held at once, so that they differ.
        let ports = (0..2 * NAMES.len()).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
        let addresses = ports.into_iter().map(|port| port.local_addr()).collect::<Result<Vec<_>, _>>()?;
        let nodes = NAMES.into_iter().zip(addresses.chunks(2));
        let nodes = nodes.map(|(name, pair)| Node { name, listen: pair[0], peer: pair[1], process: None }).collect();
        let mut nodes = Self { nodes, folder };
        nodes.start_missing().await?;
        Ok(nodes)
    }

    /// Starts each node that is not running, and waits until all are ready.
    pub async fn start_missing(&mut self) -> Result<()> {
        let peers = self.nodes.iter().map(|node| node.peer.to_string()).collect::<Vec<_>>().join(",");
        for node in self.nodes.iter_mut().filter(|node| node.process.is_none()) {
            node.spawn(self.folder.path(), &peers)?;
        }
        let started = Instant::now();
        for index in 0..self.nodes.len() {
            while !is_ready(self.nodes[index].listen).await {
                self.nodes.iter_mut().try_for_each(|node| node.check_alive(self.folder.path()))?;
                ensure!(started.elapsed() < START_TIMEOUT, "{} did not become ready", self.nodes[index].name);
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        Ok(())
    }

    pub fn kill(&mut self, name: &str) {
        self.nodes.iter_mut().filter(|node| node.name == name).for_each(|node| node.process = None);
    }

    pub fn running(&self) -> Vec<&'static str> {
        self.nodes.iter().filter(|node| node.process.is_some()).map(|node| node.name).collect()
    }

    pub fn urls(&self) -> Vec<String> {
        self.nodes.iter().map(|node| format!("http://{}", node.listen)).collect()
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}

impl Node {
    fn spawn(&mut self, folder: &Path, peers: &str) -> Result<()> {
        let log = File::options().create(true).append(true).open(folder.join(self.name).with_extension("log"))?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--exit-with-stdin", "--name", self.name, "--peers", peers]);
        command.args(["--listen", &self.listen.to_string(), "--peer-listen", &self.peer.to_string()]);
        command.arg("--data-dir").arg(folder.join(self.name));
        // The user's settings are for their own cluster.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("LOCKSTEP_")) {
            command.env_remove(name);
        }
        // In a group of their own, the nodes get no Ctrl-C: this process ends them, and then cleans up.
        command.process_group(0).stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log);
        self.process = Some(Process(command.spawn().context("cannot start a node")?));
        Ok(())
    }

    fn check_alive(&mut self, folder: &Path) -> Result<()> {
        if let Some(status) = self.process.as_mut().map(|process| process.0.try_wait()).transpose()?.flatten() {
            let log = std::fs::read_to_string(folder.join(self.name).with_extension("log")).unwrap_or_default();
            bail!("{} ended ({status}): {}", self.name, log.lines().last().unwrap_or_default());
        }
        Ok(())
    }
}

async fn is_ready(address: SocketAddr) -> bool {
    let ask = async {
        let mut stream = tokio::net::TcpStream::connect(address).await?;
        stream
            .write_all(format!("GET /readyz HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").as_bytes())
            .await?;
        let mut status = [0; 12];
        stream.read_exact(&mut status).await.map(|_| status.ends_with(b"200"))
    };
    matches!(tokio::time::timeout(Duration::from_secs(5), ask).await, Ok(Ok(true)))
}
