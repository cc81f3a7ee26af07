//! Lets the small writes that wait for one leader share a message and a log entry.
//!
//! Nothing waits for a timer. A write that finds the way free goes at once, and those that arrive meanwhile go together next.
//! Only one entry is under way to a leader: its round through Raft costs as much as dozens of writes, and two would be half as full.
//!
//! Invariant: a batch is one attempt of each of its writes. Each retries, or gives up, by itself.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use lockstep_env::Env;
use lockstep_model::{Applied, Command, NodeId};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::delivery::{Address, Courier, Delivered, ProposeFailure};

const BATCH_BYTES: usize = 512 << 10;

type Route = (NodeId, Address);

pub(super) struct Batcher {
    env: Env,
    courier: Arc<Courier>,
    /// Admission bounds the writes that wait, as it does all requests. A route has a queue while an entry is under way.
    queues: Mutex<BTreeMap<Route, VecDeque<Waiting>>>,
}

struct Waiting {
    entry: Bytes,
    reply: oneshot::Sender<Delivered>,
}

/// The right to send on a route. If writes are waiting when it is dropped, a task takes it over.
struct Turn<'a>(&'a Arc<Batcher>, Route);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Self(batcher, route) = *self;
        if let Some(batch) = batcher.next_batch(route) {
            batcher.env.spawn(batcher.clone().send_batches(route, batch));
        }
    }
}

impl Batcher {
    pub fn new(env: Env, courier: Arc<Courier>) -> Arc<Self> {
        Arc::new(Self { env, courier, queues: Mutex::default() })
    }

    /// As [`Courier::deliver`], for an entry of one small write.
    pub async fn deliver(self: &Arc<Self>, leader: NodeId, address: Address, entry: Bytes) -> Delivered {
        let queued = match self.queues.lock().entry((leader, address)) {
            Entry::Vacant(free) => {
                free.insert(VecDeque::new());
                None
            }
            Entry::Occupied(queue) => {
                let (reply, replied) = oneshot::channel();
                queue.into_mut().push_back(Waiting { entry: entry.clone(), reply });
                Some(replied)
            }
        };
        match queued {
            Some(replied) => replied.await.unwrap_or_else(|_| Err(unanswered())),
            None => {
                let _turn = Turn(self, (leader, address));
                self.deliver_alone(leader, address, &entry).await
            }
        }
    }

    pub async fn deliver_alone(&self, leader: NodeId, address: Address, entry: &[u8]) -> Delivered {
        let message = address.message(Command::join_small([entry]));
        each(self.courier.deliver(leader, message).await).next().unwrap_or_else(|| Err(unanswered()))
    }

    async fn send_batches(self: Arc<Self>, route @ (leader, address): Route, first: Vec<Waiting>) {
        let mut next = Some(first);
        while let Some(mut batch) = next {
            let message = address.message(Command::join_small(batch.iter().map(|waiting| &waiting.entry[..])));
            metrics::counter!("lockstep_batched_writes_total").increment(batch.len() as u64 - 1);
            // The writes have deadlines, so a leader that never answers holds the turn no longer than they wait.
            let abandoned = async {
                for waiting in &mut batch {
                    waiting.reply.closed().await;
                }
            };
            let delivered = tokio::select! {
                biased;
                delivered = self.courier.deliver(leader, message) => delivered,
                () = abandoned => Err(unanswered()),
            };
            for (waiting, reply) in batch.into_iter().zip(each(delivered)) {
                waiting.reply.send(reply).ok();
            }
            next = self.next_batch(route);
        }
    }

    /// `None` ends the caller's turn.
    fn next_batch(&self, route: Route) -> Option<Vec<Waiting>> {
        let mut queues = self.queues.lock();
        let (queue, mut batch, mut bytes) = (queues.get_mut(&route)?, Vec::new(), 0);
        while let Some(waiting) = queue.pop_front_if(|_| bytes < BATCH_BYTES) {
            if !waiting.reply.is_closed() {
                bytes += waiting.entry.len();
                batch.push(waiting);
            }
        }
        if batch.is_empty() {
            queues.remove(&route);
        }
        Some(batch).filter(|batch| !batch.is_empty())
    }
}

/// The reply to each write of an entry, in order. What befell the whole entry befell them all.
fn each(delivered: Delivered) -> impl Iterator<Item = Delivered> {
    let (own, shared) = match delivered {
        Ok(Applied::Each(outcomes)) => (outcomes, None),
        other => (Vec::new(), Some(other)),
    };
    own.into_iter().map(Ok).chain(shared.into_iter().cycle())
}

fn unanswered() -> ProposeFailure {
    ProposeFailure::Unknown("its leader did not answer".into())
}
