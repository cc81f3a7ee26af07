//! The cluster under test: its members, and the machines that they run on.

mod compose;
mod processes;
pub mod proxy;
mod socket_owner;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lockstep_client::{Client, NodeState};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::Options;
use crate::schedule::Kind;
use compose::Compose;
pub use processes::Processes;

const FOUNDERS: [usize; 3] = [1, 2, 3];

/// One node, and a client that speaks to it alone and never retries.
#[derive(Clone)]
pub struct Node {
    pub number: usize,
    pub client: Client,
}

impl Node {
    fn new(number: usize, address: SocketAddr) -> Result<Self> {
        let options = lockstep_client::Options { retry_for: Duration::ZERO, ..Default::default() };
        Ok(Self { number, client: Client::with_options(&address.to_string(), options)? })
    }

    pub fn name(&self) -> String {
        format!("n{}", self.number)
    }
}

#[derive(Clone, Copy)]
pub enum Action {
    /// Does nothing to a node that is running.
    Start,
    Kill,
    Terminate,
    Pause,
    Resume,
    Isolate,
    Reconnect,
}

enum Machines {
    Processes(Processes),
    Compose(Compose),
}

pub struct Cluster {
    members: Mutex<Vec<Node>>,
    machines: Machines,
}

impl Cluster {
    pub async fn start(options: &Options, seed: u64, dir: &Path) -> Result<Self> {
        let (machines, addresses) = match &options.compose {
            Some(file) => {
                let (compose, addresses) = Compose::start(file, &options.binary, dir).await?;
                (Machines::Compose(compose), addresses)
            }
            None => {
                let fake_clocks = options.faults.contains(&Kind::ClockJump);
                let (processes, addresses) = Processes::start(&options.binary, seed, dir, fake_clocks)?;
                (Machines::Processes(processes), addresses)
            }
        };
        let members = FOUNDERS.into_iter().zip(addresses).map(|(number, address)| Node::new(number, address));
        Ok(Self { members: Mutex::new(members.collect::<Result<_>>()?), machines })
    }

    pub fn members(&self) -> Vec<Node> {
        self.members.lock().clone()
    }

    /// The member at `place`, counting round and round.
    pub fn member(&self, place: usize) -> Node {
        let members = self.members.lock();
        members[place % members.len()].clone()
    }

    pub async fn act(&self, action: Action, nodes: &[usize]) -> Result<()> {
        match &self.machines {
            Machines::Processes(processes) => processes.act(action, nodes).await,
            Machines::Compose(compose) => compose.act(action, nodes).await,
        }
    }

    pub fn processes(&self) -> Result<&Processes> {
        match &self.machines {
            Machines::Processes(processes) => Ok(processes),
            Machines::Compose(_) => bail!("this fault needs local processes"),
        }
    }

    /// Starts a new node. Clients use it at once, before it is admitted.
    pub fn join(&self, through: &Node) -> Result<Node> {
        let (number, address) = self.processes()?.join(through.number)?;
        let node = Node::new(number, address)?;
        self.members.lock().push(node.clone());
        Ok(node)
    }

    /// Stops using a node that has been removed.
    pub fn forget(&self, node: &Node) {
        self.members.lock().retain(|member| member.number != node.number);
    }

    /// Waits until every member reports that exactly the members are there, up and done moving replicas.
    pub async fn settle(&self) -> Result<()> {
        let members = self.members();
        for node in &members {
            let settled = || async {
                let status = node.client.cluster_status().await?;
                let states: Vec<_> = status.nodes.iter().map(|node| (node.name.as_str(), node.state)).collect();
                let all_up = states.len() == members.len() && states.iter().all(|(_, state)| *state == NodeState::Up);
                anyhow::ensure!(all_up && status.moves == 0, "it sees {states:?} and {} moves", status.moves);
                Ok(())
            };
            eventually(&format!("{} settles", node.name()), settled).await?;
        }
        Ok(())
    }

    /// Ends every node, and describes each panic, and each exit that the harness did not cause.
    pub async fn stop(&self) -> Result<Vec<String>> {
        match &self.machines {
            Machines::Processes(processes) => processes.stop().await,
            Machines::Compose(compose) => compose.stop().await,
        }
    }
}

/// Repeats `attempt` until it succeeds, for a time that only a stuck cluster needs.
pub async fn eventually<T, F: Future<Output = Result<T>>>(what: &str, mut attempt: impl FnMut() -> F) -> Result<T> {
    const PATIENCE: Duration = Duration::from_secs(60);
    const ATTEMPT_PATIENCE: Duration = Duration::from_secs(15);
    let deadline = Instant::now() + PATIENCE;
    loop {
        match timeout(ATTEMPT_PATIENCE, attempt()).await.context("no answer").flatten() {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(100)).await,
            result => return result.with_context(|| format!("waited {PATIENCE:?} until {what}")),
        }
    }
}

/// A port below the ephemeral range, so that no outgoing connection takes it while its node is down.
fn free_address() -> Result<SocketAddr> {
    const PORTS: u32 = 10_000;
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = |_| {
        let port = 10_000 + (std::process::id() % 50 * 200 + TAKEN.fetch_add(1, Ordering::Relaxed)) % PORTS;
        SocketAddr::from((Ipv4Addr::LOCALHOST, port as u16))
    };
    (0..PORTS).map(next).find(|address| TcpListener::bind(address).is_ok()).context("no port is free")
}

fn panics_in(log: &Path) -> Result<Vec<String>> {
    let text = String::from_utf8_lossy(&std::fs::read(log)?).into_owned();
    let name = log.file_name().unwrap_or_default().display();
    Ok(text.lines().filter(|line| line.contains("panicked")).map(|line| format!("{name}: {line}")).collect())
}
