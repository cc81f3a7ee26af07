//! The cluster under test: its members, and the machines that they run on.

mod children;
mod compose;
pub mod proxy;
mod socket_owner;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};

pub use self::children::Processes;
use self::compose::Compose;
use super::Options;
use super::schedule::Kind;
use crate::client::Client;
use crate::members::{Members, Node};

fn connect(number: usize, address: SocketAddr) -> Result<Node> {
    let options = lockstep_client::Options { retry_for: Duration::ZERO, ..Default::default() };
    Ok(Node { number, client: Client::Grpc(lockstep_client::Client::with_options(&address.to_string(), options)?) })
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
    pub members: Members,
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
        let members = Members::default();
        for (number, address) in (1..).zip(addresses) {
            members.add(connect(number, address)?);
        }
        Ok(Self { members, machines })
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

    /// Starts a new node.
    pub fn join(&self, through: &Node) -> Result<Node> {
        let (number, address) = self.processes()?.join(through.number)?;
        let node = connect(number, address)?;
        self.members.add(node.clone());
        Ok(node)
    }

    /// Ends every node, and describes each panic, and each exit that the harness did not cause.
    pub async fn stop(&self) -> Result<Vec<String>> {
        match &self.machines {
            Machines::Processes(processes) => processes.stop().await,
            Machines::Compose(compose) => compose.stop().await,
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
