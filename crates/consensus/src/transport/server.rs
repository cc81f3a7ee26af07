//! The answering end of peers' streams.
//!
//! Invariant: calls on [`Lane::Log`] begin in the order in which they were sent, and no handler outlives
//! its stream.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::{BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use lockstep_model::NodeId;
use lockstep_proto::peer::frame::Kind;
use lockstep_proto::peer::peer_server::{Peer, PeerServer};
use lockstep_proto::peer::{Frame, Packet};
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinHandle, JoinSet, coop};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use super::outbox::{Assembler, Outbox};
use super::{FROM_HEADER, LANE_HEADER, Lane, PROTOCOL_HEADER, PROTOCOL_VERSION, TO_HEADER};
use super::{Transport, WINDOW_BYTES, with_causes};
use crate::{CallError, ClusterId, Error};

/// Frees the streams of peers that vanished without closing them.
const KEEP_ALIVE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub struct Caller {
    pub node: NodeId,
    pub same_cluster: bool,
}

pub trait Service: Send + Sync + 'static {
    fn answer(&self, caller: Caller, call: Frame) -> BoxFuture<'static, Result<Bytes, CallError>>;
}

/// Serves until the transport closes. The listener is closed when the task ends.
pub fn serve(
    transport: Arc<Transport>,
    listener: TcpListener,
    service: Arc<dyn Service>,
) -> Result<JoinHandle<()>, Error> {
    let local = transport.local.clone();
    let mut server = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(1 << 20)
        .http2_keepalive_interval(Some(KEEP_ALIVE));
    if let Some((_, tls)) = &local.tls {
        let invalid = |error| Error::Invalid(format!("the peer TLS files are not usable: {}", with_causes(&error)));
        server = server.tls_config(tls.clone()).map_err(invalid)?;
    }
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    let serving = server.serve_with_incoming(PeerServer::new(Door { transport, service }), incoming);
    Ok(tokio::spawn(async move {
        if let Some(Err(error)) = local.closed.run_until_cancelled(serving).await {
            tracing::error!(error = with_causes(&error), "the peer listener failed");
        }
    }))
}

#[derive(Clone)]
struct Door {
    transport: Arc<Transport>,
    service: Arc<dyn Service>,
}

#[tonic::async_trait]
impl Peer for Door {
    type ExchangeStream = BoxStream<'static, Result<Packet, Status>>;

    async fn exchange(&self, request: Request<Streaming<Packet>>) -> Result<Response<Self::ExchangeStream>, Status> {
        let local = self.transport.local.clone();
        let number = |name| request.metadata().get(name)?.to_str().ok()?.parse::<u64>().ok();
        let version = number(PROTOCOL_HEADER).unwrap_or(0);
        if version != u64::from(PROTOCOL_VERSION) {
            let message = format!("this node speaks peer protocol {PROTOCOL_VERSION}, not {version}");
            return Err(Status::failed_precondition(message));
        }
        if let Some(to) = number(TO_HEADER).filter(|&to| to != local.node.0) {
            return Err(Status::not_found(format!("node {} listens there, not node {to}", local.node)));
        }
        let lane = number(LANE_HEADER).and_then(|lane| Lane::ALL.get(lane as usize));
        let (Some(from), Some(&lane)) = (number(FROM_HEADER).map(NodeId), lane) else {
            return Err(Status::invalid_argument("the caller names no node or no lane"));
        };
        self.transport.link(from).inspect(|link| link.greeted());

        let outbox = Outbox::new(lane);
        let mut session = Session {
            door: self.clone(),
            from,
            lane,
            outbox: outbox.clone(),
            assembler: Assembler::default(),
            inline: FuturesUnordered::new(),
            tasks: JoinSet::new(),
            cancellable: HashMap::new(),
        };
        let closed = local.closed.clone();
        tokio::spawn(async move {
            if let Some(Err(why)) = closed.run_until_cancelled(session.run(request.into_inner())).await {
                tracing::warn!(node = %from, why, "closing a peer connection");
            }
            session.outbox.close().for_each(drop);
        });
        Ok(Response::new(outbox.packets(local).map(Ok).boxed()))
    }
}

struct Session {
    door: Door,
    from: NodeId,
    lane: Lane,
    outbox: Arc<Outbox>,
    assembler: Assembler,
    /// Raft's calls only wait, so they run in the session's own task.
    inline: FuturesUnordered<BoxFuture<'static, u64>>,
    tasks: JoinSet<u64>,
    cancellable: HashMap<u64, AbortHandle>,
}

impl Session {
    async fn run(&mut self, mut packets: Streaming<Packet>) -> Result<(), &'static str> {
        loop {
            tokio::select! {
                biased;
                Some(_) = self.inline.next() => {}
                Some(finished) = self.tasks.join_next() => {
                    finished.ok().and_then(|call| self.cancellable.remove(&call));
                }
                packet = packets.message() => {
                    let Ok(Some(Packet { cluster, frames })) = packet else { return Ok(()) };
                    frames.into_iter().try_for_each(|frame| self.accept(cluster.map(ClusterId), frame))?;
                }
            }
        }
    }

    fn accept(&mut self, theirs: Option<ClusterId>, frame: Frame) -> Result<(), &'static str> {
        let call = frame.call;
        if frame.kind() == Kind::Cancel {
            self.assembler.remove(call);
            self.cancellable.remove(&call).inspect(|task| task.abort());
            self.outbox.withdraw(call);
            return Ok(());
        }
        let Some(frame) = self.assembler.add(frame)? else { return Ok(()) };
        let ours = *self.door.transport.local.cluster.read();
        let answer = match ours.zip(theirs) {
            Some((ours, theirs)) if ours != theirs => {
                let refusal =
                    CallError::Refused(format!("that node belongs to cluster {ours}, not to cluster {theirs}"));
                futures::future::err(refusal).boxed()
            }
            both => self.door.service.answer(Caller { node: self.from, same_cluster: both.is_some() }, frame),
        };
        let outbox = self.outbox.clone();
        let answering = async move {
            let outcome = AssertUnwindSafe(answer).catch_unwind().await;
            reply(&outbox, call, outcome.unwrap_or_else(|_| Err(CallError::Unknown("the handler panicked".into()))));
            call
        };
        if self.lane == Lane::Calls {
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
