//! Measures consensus alone: three hosts in one process, on loopback, with machines that do nothing.
//!
//! `cargo run --release -p lockstep-consensus --example commit_rate`

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::try_join_all;
use lockstep_consensus::{
    Checkpoint, ClusterId, Config, Entry, Group, GroupId, GrpcNetwork, Host, MachineError, Mark, Network, Start,
    StateMachine,
};
use lockstep_env::Env;
use lockstep_model::{Incarnation, NodeId};
use parking_lot::Mutex;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
const RUN: Duration = Duration::from_secs(2);

/// It has no state, so all that it has applied is durable.
#[derive(Default)]
struct Sink(Mutex<Option<Mark>>);

impl StateMachine for Sink {
    fn durable(&self) -> Option<Mark> {
        self.0.lock().clone()
    }

    fn apply(&self, entries: &[Entry], mark: &Mark) -> std::result::Result<Vec<Bytes>, MachineError> {
        *self.0.lock() = Some(mark.clone());
        Ok(vec![Bytes::new(); entries.len()])
    }

    fn request_flush(&self) {}

    fn checkpoint(&self) -> std::result::Result<Checkpoint, MachineError> {
        Ok(Checkpoint { mark: self.durable().ok_or("nothing is applied")?, files: Vec::new(), guard: Box::new(()) })
    }

    fn install(&self, _: &Path, mark: &Mark) -> std::result::Result<(), MachineError> {
        self.apply(&[], mark).map(drop)
    }
}

/// Gives the group's replicas, the leader first, once it takes writes.
async fn found(hosts: &[Host], id: u64) -> Result<Vec<Group>> {
    let start = Start::Found { voters: NODES.into(), leader: NODES[0] };
    let start = |host| Host::start_group(host, GroupId(id), Incarnation(0), start.clone(), Arc::new(Sink::default()));
    let replicas = try_join_all(hosts.iter().map(start)).await?;
    replicas[0].read_barrier().await?;
    Ok(replicas)
}

async fn measure<F>(name: &str, in_flight: usize, operation: impl Fn(usize) -> F + Clone + Send + 'static) -> Result<()>
where
    F: Future<Output = bool> + Send,
{
    let started = Instant::now();
    let run = |client| {
        let operation = operation.clone();
        tokio::spawn(async move {
            let mut done = 0_u32;
            while started.elapsed() < RUN {
                done += u32::from(operation(client).await);
            }
            done
        })
    };
    let done: u32 = try_join_all((0..in_flight).map(run)).await?.into_iter().sum();
    println!("{name}, {in_flight} in flight: {:.0}/s", f64::from(done) / started.elapsed().as_secs_f64());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let (dir, mut hosts, mut addresses) = (tempfile::tempdir()?, Vec::new(), Vec::new());
    for node in NODES {
        let network = Arc::new(GrpcNetwork::bind("127.0.0.1:0".parse()?, None).await?);
        addresses.push(network.address());
        hosts.push(Host::open(Config::new(node, dir.path().join(node.to_string())), Env::real(), network).await?);
    }
    for host in &hosts {
        host.set_cluster(ClusterId(1));
        NODES.into_iter().zip(&addresses).for_each(|(node, address)| host.set_address(node, address));
    }
    let (started, mut groups) = (Instant::now(), Vec::new());
    for id in 0..100 {
        groups.push(found(&hosts, id).await?);
    }
    println!("a new group takes writes after {:.1?}", started.elapsed() / 100);

    for (bytes, spread, in_flight) in [(200, 1, 1), (200, 1, 128), (200, 8, 128), (1 << 20, 8, 8)] {
        let (payload, groups) = (Bytes::from(vec![1; bytes]), Arc::new(groups.clone()));
        let write = move |client: usize| {
            let (leader, payload) = (groups[client % spread][0].clone(), payload.clone());
            async move { leader.propose(payload).await.is_ok() }
        };
        measure(&format!("{bytes}-byte writes to {spread} of the groups"), in_flight, write).await?;
    }
    for (name, replica) in [("reads on the leader", 0), ("reads on a follower", 1)] {
        for in_flight in [1, 128] {
            let replica = groups[0][replica].clone();
            let read = move |_| {
                let replica = replica.clone();
                async move { replica.read_barrier().await.is_ok() }
            };
            measure(name, in_flight, read).await?;
        }
    }

    let runtime = tokio::runtime::Handle::current().metrics();
    let busy = || (0..runtime.num_workers()).map(|worker| runtime.worker_total_busy_duration(worker)).sum::<Duration>();
    let before = busy();
    tokio::time::sleep(RUN).await;
    println!("100 idle groups: {:.2}% of a core on each host", 100.0 * (busy() - before).div_duration_f64(RUN) / 3.0);
    let terms = groups.iter().map(|replicas| replicas[0].status().term);
    println!("elections after the first: {}", terms.map(|term| term - 1).sum::<u64>());
    Ok(())
}
