//! The calling end of one connection.
//!
//! Invariant: every call gets exactly one outcome, at the latest when the connection closes.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::StreamExt;
use lockstep_model::{FeatureLevel, NodeId};
use lockstep_proto::peer::Frame;
use lockstep_proto::peer::frame::Kind;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::outbox::{Assembler, Outbox};
use super::{Hello, Lane, LocalNode, Packets};
use crate::CallError;

pub struct Connection {
    local: Arc<LocalNode>,
    address: String,
    to: Option<NodeId>,
    /// Of the peer's build.
    pub level: FeatureLevel,
    lane: Lane,
    outbox: Arc<Outbox>,
    calls: Mutex<Calls>,
    unanswered_bytes: AtomicUsize,
    /// Cancel it to hang up. It is also cancelled when the peer does.
    pub closed: CancellationToken,
}

/// Is told the size of a reply that comes in slices, before it takes any memory, and says whether there is room for it.
/// It runs on Raft's threads, so it must not block.
pub type Admit = Box<dyn FnOnce(usize) -> bool + Send>;

#[derive(Default)]
struct Calls {
    last_id: u64,
    waiting: BTreeMap<u64, Waiter>,
    assembler: Assembler,
}

struct Waiter {
    outcome: oneshot::Sender<Result<Bytes, CallError>>,
    admit: Option<Admit>,
}

impl Connection {
    pub async fn dial(
        local: &Arc<LocalNode>,
        address: &str,
        to: Option<NodeId>,
        lane: Lane,
    ) -> Result<Arc<Self>, CallError> {
        let (outbox, closed) = (Outbox::new(lane), local.closed.child_token());
        let packets = outbox.clone().packets(local.clone()).boxed();
        // It exists before the answer, so that a dial that is given up drops it and so ends the stream of calls.
        let (address, calls, level) = (address.to_owned(), Mutex::default(), FeatureLevel::FIRST);
        let unanswered_bytes = AtomicUsize::new(0);
        let mut connection =
            Self { local: local.clone(), address, to, level, lane, outbox, calls, unanswered_bytes, closed };
        let hello = Hello { from: local.node, to, lane, level: FeatureLevel::NEWEST };
        let dialling = local.network.dial(&connection.address, hello, packets);
        let accepted = match local.env.timeout(local.dial_timeout, dialling).await {
            Ok(Ok(accepted)) => accepted,
            Ok(Err(CallError::Refused(why))) => {
                return Err(CallError::Refused(format!("{}: {why}", connection.address)));
            }
            Ok(Err(error)) => return Err(connection.not_delivered(&error.to_string())),
            Err(_) => return Err(connection.not_delivered("it does not answer")),
        };
        local.check_level(to, accepted.level)?;
        connection.level = accepted.level;
        let connection = Arc::new(connection);
        local.env.spawn(connection.clone().receive(accepted.packets));
        Ok(connection)
    }

    fn not_delivered(&self, why: &str) -> CallError {
        CallError::NotDelivered(format!("cannot reach {}: {why}", self.address))
    }

    fn queue(&self, frame: Frame) -> Result<(), CallError> {
        self.local.check_level(self.to, self.level)?;
        let queued = if self.closed.is_cancelled() { Err("the connection is closed") } else { self.outbox.push(frame) };
        queued.map_err(|why| self.not_delivered(why))
    }

    /// The size of the calls whose [`Reply`] is still held.
    pub fn unanswered_bytes(&self) -> usize {
        self.unanswered_bytes.load(Ordering::Relaxed)
    }

    /// Queues the call at once, without waiting to be polled.
    pub fn call(self: &Arc<Self>, frame: Frame) -> Reply {
        self.call_admitting(frame, None)
    }

    pub fn call_admitting(self: &Arc<Self>, mut frame: Frame, admit: Option<Admit>) -> Reply {
        let ((sender, outcome), bytes) = (oneshot::channel(), frame.body.len());
        self.unanswered_bytes.fetch_add(bytes, Ordering::Relaxed);
        let mut calls = self.calls.lock();
        calls.last_id += 1;
        let id = calls.last_id;
        frame.call = id;
        match self.queue(frame) {
            Ok(()) => drop(calls.waiting.insert(id, Waiter { outcome: sender, admit })),
            Err(error) => drop(sender.send(Err(error))),
        }
        Reply { connection: self.clone(), id, bytes, outcome, is_done: false }
    }

    async fn receive(self: Arc<Self>, mut replies: Packets) {
        let receiving = async {
            while let Some(packet) = replies.next().await {
                if let Err(why) = packet.frames.into_iter().try_for_each(|frame| self.settle(frame)) {
                    return tracing::warn!(peer = self.address, why, "closing a peer connection");
                }
            }
        };
        self.closed.run_until_cancelled(receiving).await;
        self.closed.cancel();

        let mut calls = self.calls.lock();
        for unsent in self.outbox.close() {
            if let Some(caller) = calls.waiting.remove(&unsent.call) {
                caller.outcome.send(Err(self.not_delivered("the connection was lost"))).ok();
            }
        }
        // The others see their senders dropped.
        calls.waiting.clear();
    }

    fn settle(&self, frame: Frame) -> Result<(), &'static str> {
        let mut calls = self.calls.lock();
        let Some(caller) = calls.waiting.get_mut(&frame.call) else { return Ok(()) };
        if let Some(admit) = caller.admit.take_if(|_| frame.remaining > 0)
            && !admit(frame.body.len().saturating_add(frame.remaining as usize))
        {
            let refusal = CallError::Unknown(format!("there is no room for the reply of {}", self.address));
            self.abandon(&mut calls, frame.call).map(|caller| caller.outcome.send(Err(refusal)));
            return Ok(());
        }
        let Some(frame) = calls.assembler.add(frame)? else { return Ok(()) };
        let Some(caller) = calls.waiting.remove(&frame.call) else { return Ok(()) };
        drop(calls);
        let text = || format!("{}: {}", self.address, String::from_utf8_lossy(&frame.body));
        let outcome = match frame.kind() {
            Kind::Reply => Ok(frame.body),
            Kind::NotDelivered => Err(CallError::NotDelivered(text())),
            Kind::Refused => Err(CallError::Refused(text())),
            _ => Err(CallError::Unknown(text())),
        };
        caller.outcome.send(outcome).ok();
        Ok(())
    }

    /// Stops waiting for a call, and on [`Lane::Calls`] has the peer stop too.
    fn abandon(&self, calls: &mut Calls, id: u64) -> Option<Waiter> {
        calls.assembler.remove(id);
        let caller = calls.waiting.remove(&id)?;
        if self.lane == Lane::Calls {
            self.outbox.withdraw(id);
            self.outbox.push(Frame { call: id, kind: Kind::Cancel.into(), ..Frame::default() }).ok();
        }
        Some(caller)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.outbox.close().for_each(drop);
    }
}

/// A call in flight. On [`Lane::Calls`], dropping it cancels the handler.
pub struct Reply {
    connection: Arc<Connection>,
    id: u64,
    bytes: usize,
    outcome: oneshot::Receiver<Result<Bytes, CallError>>,
    is_done: bool,
}

impl Future for Reply {
    type Output = Result<Bytes, CallError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = ready!(Pin::new(&mut self.outcome).poll(context));
        self.is_done = true;
        let lost = |_| Err(CallError::Unknown(format!("the connection to {} was lost", self.connection.address)));
        Poll::Ready(outcome.unwrap_or_else(lost))
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.connection.unanswered_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        if !self.is_done {
            self.connection.abandon(&mut self.connection.calls.lock(), self.id);
        }
    }
}
