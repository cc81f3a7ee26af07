//! Three node processes on loopback, which end with the test.

use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use lockstep_client::Client;
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Cluster {
    pub nodes: Vec<Node>,
    _folder: TempDir,
}

pub struct Node {
    pub address: SocketAddr,
    process: Child,
}

impl Drop for Node {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Node {
    pub fn freeze(&self) {
        use rustix::process::{Pid, Signal, kill_process};
        kill_process(Pid::from_child(&self.process), Signal::STOP).unwrap();
    }
}

impl Cluster {
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let addresses = [(); 6].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()).map(|it| it.local_addr().unwrap());
        let (listens, peers) = addresses.split_at(3);
        let peers: Vec<_> = peers.iter().map(ToString::to_string).collect();
        let nodes = ["n1", "n2", "n3"].into_iter().zip(listens).zip(&peers).map(|((name, &address), peer)| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_lockstep"));
            command.args(["serve", "--exit-with-stdin", "--name", name, "--data-dir", name]);
            command.args(["--listen", &address.to_string(), "--peer-listen", peer, "--peers", &peers.join(",")]);
            command.env_clear().current_dir(&folder).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            Node { address, process: command.spawn().unwrap() }
        });
        let cluster = Self { nodes: nodes.collect(), _folder: folder };
        for node in &cluster.nodes {
            let client = Client::new(&node.address.to_string()).unwrap();
            until(async || client.list_tables().await.is_ok()).await;
        }
        cluster
    }

    /// Tries the nodes in their order.
    pub fn client(&self) -> Client {
        Client::new(&self.nodes.iter().map(|node| node.address.to_string()).collect::<Vec<_>>().join(",")).unwrap()
    }
}

pub async fn until(holds: impl AsyncFn() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
