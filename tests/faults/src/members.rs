//! The nodes that clients use, and what must be true of them once the faults have ended.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_client::Verdict::{Identical, Incomplete};
use lockstep_client::{Code, NodeState};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::client::Client;

#[derive(Clone)]
pub struct Node {
    pub number: usize,
    pub client: Client,
}

impl Node {
    pub fn name(&self) -> String {
        format!("n{}", self.number)
    }
}

#[derive(Default)]
pub struct Members(Mutex<Vec<Node>>);

impl Members {
    pub fn all(&self) -> Vec<Node> {
        self.0.lock().clone()
    }

    /// The member at `place`, counting round and round.
    pub fn at(&self, place: usize) -> Node {
        let members = self.0.lock();
        members[place % members.len()].clone()
    }

    /// Clients use the node at once, even before it is admitted.
    pub fn add(&self, node: Node) {
        self.0.lock().push(node);
    }

    /// Stops using a node that has been removed.
    pub fn forget(&self, node: &Node) {
        self.0.lock().retain(|member| member.number != node.number);
    }

    /// Waits until every member finds the cluster settled.
    pub async fn settle(&self) -> Result<()> {
        for node in self.all() {
            eventually(&format!("{} settles", node.name()), || self.check_settled(&node)).await?;
        }
        Ok(())
    }

    /// Fails unless `node` reports that exactly the members are there, up and done moving replicas.
    pub async fn check_settled(&self, node: &Node) -> Result<()> {
        let status = node.client.cluster_status().await?;
        let states: Vec<_> = status.nodes.iter().map(|node| (node.name.as_str(), node.state)).collect();
        let all_up = states.len() == self.0.lock().len() && states.iter().all(|(_, state)| *state == NodeState::Up);
        ensure!(all_up && status.moves == 0, "it sees {states:?} and {} moves", status.moves);
        Ok(())
    }

    /// Fails unless the replicas of every table are identical.
    pub async fn verify(&self) -> Result<()> {
        let client = self.at(0).client;
        for table in eventually("the tables are listed", || async { Ok(client.list_tables().await?) }).await? {
            let table = &table.name;
            let complete = || async {
                let report = match client.verify(table).await {
                    // A drop whose client gave up may have taken effect only now.
                    Err(error) if error.code == Code::NotFound => return Ok(None),
                    report => report?,
                };
                ensure!(report.status != Incomplete, "{report:?}");
                Ok(Some(report))
            };
            let report = eventually(&format!("every replica of {table} answers verify"), complete).await?;
            let diverged = report.filter(|report| report.status != Identical);
            ensure!(diverged.is_none(), "the replicas of {table} have diverged: {diverged:?}");
        }
        Ok(())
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
