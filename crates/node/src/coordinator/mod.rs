//! Turns one user request into work for shards, and their answers into one reply.
//!
//! A request is planned against this node's copy of the catalog, which may be behind. Shards refuse a
//! plan made for another schema version, and `attempt` then refreshes the catalog and starts over. A
//! write is `split` into one log entry per shard. A read opens a `session`, which fixes one position
//! per shard at its first step, so that every later step sees the same rows on whichever replica.

mod aggregate;
mod attempt;
mod fetch;
mod inference;
mod leases;
mod lookup;
mod plan;
mod query;
mod rerank;
mod scan;
mod serve;
mod session;
mod split;
pub(crate) mod token;
mod verify;
mod write;

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::Semaphore;

pub(crate) use inference::inference_due;
pub use scan::Scan;
pub(crate) use serve::serve_peer;

use crate::Node;

const BACKGROUND_PERIOD: Duration = Duration::from_millis(500);
/// More than one, so that a few long scans do not keep short queries waiting.
const SEARCHES_PER_CORE: usize = 4;

pub(crate) struct State {
    searches: Arc<Semaphore>,
    last_search_was_quick: AtomicBool,
    leases: leases::Leases,
}

impl Default for State {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let searches = Arc::new(Semaphore::new(SEARCHES_PER_CORE * cores));
        Self { searches, last_search_was_quick: false.into(), leases: leases::Leases::default() }
    }
}

pub(crate) async fn run_background(node: Node) {
    let mut inference = inference::Inference::default();
    loop {
        tokio::time::sleep(BACKGROUND_PERIOD).await;
        node.coordinator().leases.expire();
        inference.step(&node).await;
    }
}

/// Runs `work`, first handing this thread's other tasks to another thread if it is `heavy`.
fn compute<T>(heavy: bool, work: impl FnOnce() -> T) -> T {
    if heavy && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread {
        tokio::task::block_in_place(work)
    } else {
        work()
    }
}
