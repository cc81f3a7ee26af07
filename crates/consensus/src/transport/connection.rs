//! The calling end of one stream.
//!
//! Invariant: every call gets exactly one outcome, at the latest when the connection closes.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use lockstep_model::NodeId;
use lockstep_proto::peer::frame::Kind;
use lockstep_proto::peer::peer_client::PeerClient;
use lockstep_proto::peer::{Frame, Packet};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use tonic::transport::Endpoint;

use super::outbox::{Assembler, Outbox};
use super::{FROM_HEADER, LANE_HEADER, Lane, Local, PROTOCOL_HEADER, PROTOCOL_VERSION, TO_HEADER};
use super::{WINDOW_BYTES, with_causes};
use crate::CallError;

pub struct Connection {
    address: String,
    lane: Lane,
    outbox: Arc<Outbox>,
    calls: Mutex<Calls>,
    /// Cancel it to hang up. It is also cancelled when the peer does.
    pub closed: CancellationToken,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    waiting: HashMap<u64, oneshot::Sender<Result<Bytes, CallError>>>,
    assembler: Assembler,
}

impl Connection {
    pub async fn dial(
        local: &Arc<Local>,
        address: &str,
        to: Option<NodeId>,
        lane: Lane,
    ) -> Result<Arc<Self>, CallError> {
        let (outbox, closed) = (Outbox::new(lane), local.closed.child_token());
        let connection = Arc::new(Self { address: address.into(), lane, outbox, calls: Mutex::default(), closed });
        let opened = tokio::time::timeout(local.dial_timeout, connection.open(local, to)).await;
        let replies = opened.map_err(|_| connection.not_delivered("it does not answer"))??;
        tokio::spawn(connection.clone().receive(replies));
        Ok(connection)
    }

    async fn open(&self, local: &Arc<Local>, to: Option<NodeId>) -> Result<Streaming<Packet>, CallError> {
        let failed = |error: tonic::transport::Error| self.not_delivered(&with_causes(&error));
        let scheme = if local.tls.is_some() { "https" } else { "http" };
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{}", self.address))
            .map_err(failed)?
            .tcp_nodelay(true)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES);
        if to.is_none() {
            // No link pings this connection, so HTTP/2 has to notice a frozen peer.
            endpoint =
                endpoint.http2_keep_alive_interval(local.dial_timeout / 3).keep_alive_timeout(local.dial_timeout);
        }
        if let Some((tls, _)) = &local.tls {
            let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
            endpoint = endpoint.tls_config(tls.clone().domain_name(host)).map_err(failed)?;
        }
        let channel = endpoint.connect().await.map_err(failed)?;

        let mut request = tonic::Request::new(self.outbox.clone().packets(local.clone()));
        let headers = request.metadata_mut();
        headers.insert(PROTOCOL_HEADER, PROTOCOL_VERSION.into());
        headers.insert(FROM_HEADER, local.node.0.into());
        headers.insert(LANE_HEADER, (self.lane as u32).into());
        if let Some(to) = to {
            headers.insert(TO_HEADER, to.0.into());
        }
        match PeerClient::new(channel).exchange(request).await {
            Ok(response) => Ok(response.into_inner()),
            Err(status) if status.code() == tonic::Code::FailedPrecondition => {
                Err(CallError::Refused(format!("{}: {}", self.address, status.message())))
            }
            Err(status) => Err(self.not_delivered(status.message())),
        }
    }

    fn not_delivered(&self, why: &str) -> CallError {
        CallError::NotDelivered(format!("cannot reach {}: {why}", self.address))
    }

    /// Queues the call at once, without waiting to be polled.
    pub fn call(self: &Arc<Self>, mut frame: Frame) -> Reply {
        let (sender, outcome) = oneshot::channel();
        let mut calls = self.calls.lock();
        calls.last_id += 1;
        let id = calls.last_id;
        frame.call = id;
        let queued = if self.closed.is_cancelled() { Err("the connection is closed") } else { self.outbox.push(frame) };
        match queued {
            Ok(()) => drop(calls.waiting.insert(id, sender)),
            Err(why) => drop(sender.send(Err(self.not_delivered(why)))),
        }
        Reply { connection: self.clone(), id, outcome, is_done: false }
    }

    async fn receive(self: Arc<Self>, mut replies: Streaming<Packet>) {
        let receiving = async {
            while let Ok(Some(packet)) = replies.message().await {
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
    /// Ends the request stream of a dial that was given up.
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
