//! The answering end of peers' connections.
//!
//! Invariant: calls on [`Lane::Log`] begin in the order in which they were sent, and no handler outlives
//! its connection.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use lockstep_model::{FeatureLevel, NodeId};
use lockstep_proto::peer::frame::Kind;
use lockstep_proto::peer::{Frame, Packet};
use tokio::task::{AbortHandle, JoinSet, coop};

use super::outbox::{Assembler, Outbox};
use super::{Accepted, Hello, Lane, Packets, Transport};
use crate::{CallError, ClusterId};

#[derive(Clone, Copy)]
pub struct Caller {
    pub node: NodeId,
    pub same_cluster: bool,
}

pub trait Service: Send + Sync + 'static {
    fn answer(&self, caller: Caller, call: Frame) -> BoxFuture<'static, Result<Bytes, CallError>>;
}

/// Takes in the connections that a [`Network`](super::Network) receives for one host.
#[derive(Clone)]
pub struct Acceptor {
    transport: Arc<Transport>,
    service: Arc<dyn Service>,
}

impl Acceptor {
    pub(crate) fn new(transport: Arc<Transport>, service: Arc<dyn Service>) -> Self {
        Self { transport, service }
    }

    /// Answers the calls in `packets` until they end or the host closes. Call it inside the host's own runtime.
    pub fn accept(&self, hello: Hello, packets: Packets) -> Result<Accepted, CallError> {
        let local = self.transport.local.clone();
        if local.closed.is_cancelled() {
            return Err(CallError::NotDelivered("the node is shutting down".into()));
        }
        if let Some(to) = hello.to.filter(|&to| to != local.node) {
            return Err(CallError::NotDelivered(format!("node {} listens there, not node {to}", local.node)));
        }
        local.check_level(Some(hello.from), hello.level)?;
        self.transport.link(hello.from).inspect(|link| link.greeted());

        let outbox = Outbox::new(hello.lane);
        let mut session = Session {
            acceptor: self.clone(),
            hello,
            outbox: outbox.clone(),
            assembler: Assembler::default(),
            inline: FuturesUnordered::new(),
            tasks: JoinSet::new(),
            cancellable: HashMap::new(),
        };
        let closed = local.closed.clone();
        local.env.spawn(async move {
            if let Some(Err(why)) = closed.run_until_cancelled(session.run(packets)).await {
                tracing::warn!(node = %session.hello.from, why, "closing a peer connection");
            }
        });
        Ok(Accepted { level: FeatureLevel::NEWEST, packets: outbox.packets(local).boxed() })
    }
}

/// One connection that was accepted.
struct Session {
    acceptor: Acceptor,
    hello: Hello,
    outbox: Arc<Outbox>,
    assembler: Assembler,
    /// Raft's calls only wait, so they run in the session's own task.
    inline: FuturesUnordered<BoxFuture<'static, u64>>,
    tasks: JoinSet<u64>,
    cancellable: HashMap<u64, AbortHandle>,
}

impl Session {
    async fn run(&mut self, mut packets: Packets) -> Result<(), &'static str> {
        loop {
            tokio::select! {
                biased;
                Some(_) = self.inline.next() => {}
                Some(finished) = self.tasks.join_next() => {
                    finished.ok().and_then(|call| self.cancellable.remove(&call));
                }
                packet = packets.next() => {
                    let Some(Packet { cluster, frames }) = packet else { return Ok(()) };
                    frames.into_iter().try_for_each(|frame| self.receive(cluster.map(ClusterId), frame))?;
                }
            }
        }
    }

    fn caller(&self, theirs: Option<ClusterId>) -> Result<Caller, CallError> {
        let (local, node) = (&self.acceptor.transport.local, self.hello.from);
        local.check_level(Some(node), self.hello.level)?;
        match local.cluster.read().zip(theirs) {
            Some((ours, theirs)) if ours != theirs => {
                Err(CallError::Refused(format!("that node belongs to cluster {ours}, not to cluster {theirs}")))
            }
            both => Ok(Caller { node, same_cluster: both.is_some() }),
        }
    }

    fn receive(&mut self, theirs: Option<ClusterId>, frame: Frame) -> Result<(), &'static str> {
        let call = frame.call;
        if frame.kind() == Kind::Cancel {
            self.assembler.remove(call);
            self.cancellable.remove(&call).inspect(|task| task.abort());
            self.outbox.withdraw(call);
            return Ok(());
        }
        let Some(frame) = self.assembler.add(frame)? else { return Ok(()) };
        let answer = match self.caller(theirs) {
            Ok(caller) => self.acceptor.service.answer(caller, frame),
            Err(refusal) => futures::future::err(refusal).boxed(),
        };
        let outbox = self.outbox.clone();
        let answering = async move {
            let outcome = AssertUnwindSafe(answer).catch_unwind().await;
            reply(&outbox, call, outcome.unwrap_or_else(|_| Err(CallError::Unknown("the handler panicked".into()))));
            call
        };
        if self.hello.lane == Lane::Calls {
            self.cancellable.insert(call, self.tasks.spawn(answering));
        } else {
            // The first poll queues an append in its group. It must happen now, and must not yield early.
            let mut answering = coop::unconstrained(answering).boxed();
            if (&mut answering).now_or_never().is_none() {
                self.inline.push(answering);
            }
        }
        Ok(())
    }
}

impl Drop for Session {
    /// Ends the stream of replies, also when the whole runtime goes.
    fn drop(&mut self) {
        self.outbox.close().for_each(drop);
    }
}

fn reply(outbox: &Outbox, call: u64, outcome: Result<Bytes, CallError>) {
    let (kind, body) = match outcome {
        Ok(body) => (Kind::Reply, body),
        Err(CallError::NotDelivered(why)) => (Kind::NotDelivered, why.into()),
        Err(CallError::Refused(why)) => (Kind::Refused, why.into()),
        Err(CallError::Unknown(why)) => (Kind::Failed, why.into()),
    };
    if outbox.push(Frame { call, kind: kind.into(), body, ..Frame::default() }).is_err() {
        // An empty frame always fits, and the caller must not wait for ever.
        outbox.push(Frame { call, kind: Kind::Failed.into(), ..Frame::default() }).ok();
    }
}
