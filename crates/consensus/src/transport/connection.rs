//! The calling end of one connection.
//!
//! Invariant: every call gets exactly one outcome, at the latest when the connection closes.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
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
    /// Cancel it to hang up. It is also cancelled when the peer does.
    pub closed: CancellationToken,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    waiting: BTreeMap<u64, oneshot::Sender<Result<Bytes, CallError>>>,
    assembler: Assembler,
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
        let mut connection = Self { local: local.clone(), address, to, level, lane, outbox, calls, closed };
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

    /// Queues the call at once, without waiting to be polled.
    pub fn call(self: &Arc<Self>, mut frame: Frame) -> Reply {
        let (sender, outcome) = oneshot::channel();
        let mut calls = self.calls.lock();
        calls.last_id += 1;
        let id = calls.last_id;
        frame.call = id;
        match self.queue(frame) {
            Ok(()) => drop(calls.waiting.insert(id, sender)),
            Err(error) => drop(sender.send(Err(error))),
        }
        Reply { connection: self.clone(), id, outcome, is_done: false }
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
                caller.send(Err(self.not_delivered("the connection was lost"))).ok();
            }
        }
        // The others see their senders dropped.
        calls.waiting.clear();
    }

    fn settle(&self, frame: Frame) -> Result<(), &'static str> {
        let mut calls = self.calls.lock();
        if !calls.waiting.contains_key(&frame.call) {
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
        caller.send(outcome).ok();
        Ok(())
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
        if self.is_done {
            return;
        }
        let Connection { calls, lane, outbox, .. } = &*self.connection;
        let mut calls = calls.lock();
        calls.assembler.remove(self.id);
        if calls.waiting.remove(&self.id).is_some() && *lane == Lane::Calls {
            outbox.withdraw(self.id);
            outbox.push(Frame { call: self.id, kind: Kind::Cancel.into(), ..Frame::default() }).ok();
        }
    }
}
