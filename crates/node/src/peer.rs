//! The calls that nodes make to each other, and their dispatch.
//!
//! Invariant: a node outside this cluster can only knock.

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use lockstep_consensus::{Call, CallError, Handler, Incoming};
use lockstep_model::{Error, NodeId, Result, ShardId, TableId, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::{Instrument, Span};

use crate::backup::StoredFile;
use crate::{Node, coordinator, training};

/// These numbers are part of the peer protocol.
pub(crate) mod method {
    pub const KNOCK: u32 = 0;
    pub const CONTROL: u32 = 1;
    pub const PROPOSE: u32 = 2;
    pub const COORDINATOR: u32 = 3;
    pub const TRAINING: u32 = 4;
}

/// A call off the data path. Its reply is a `Result` of what its handler below gives.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Commit(Bytes),
    /// Reports on the replicas of one table once they are current, or on all replicas as they are.
    Survey(Option<TableId>),
    CanLead {
        table: TableId,
        shard: ShardId,
    },
    DiskFull(bool),
    Flush {
        table: TableId,
        compact: bool,
    },
    Upload {
        table: TableId,
        shard: ShardId,
    },
    Download {
        table: TableId,
        shard: ShardId,
        files: Vec<StoredFile>,
    },
}

pub(crate) struct Dispatcher(pub Node);

impl Handler for Dispatcher {
    fn handle(&self, Incoming { from, same_cluster, call }: Incoming) -> BoxFuture<'static, Bytes> {
        let node = self.0.clone();
        let span = match (&call.trace, node.config().trace_hooks) {
            (Some(parent), Some(hooks)) => {
                let span = tracing::info_span!("peer_call", node = node.name());
                (hooks.adopt)(&span, parent);
                span
            }
            _ => Span::none(),
        };
        let body = call.body;
        match call.method {
            method::KNOCK => async move {
                let Ok(knock) = codec::decode(&body) else { return Bytes::new() };
                node.answer_knock(knock, same_cluster).await.into()
            }
            .boxed(),
            method::CONTROL if same_cluster => {
                async move { node.answer(from, &body).await.into() }.instrument(span).boxed()
            }
            method::PROPOSE if same_cluster => async move { node.serve_proposal(body).await }.instrument(span).boxed(),
            method::COORDINATOR if same_cluster => coordinator::serve_peer(node, body).instrument(span).boxed(),
            method::TRAINING if same_cluster => training::serve_peer(node, body).instrument(span).boxed(),
            // No reply is empty, so the caller takes this for a failure.
            _ => async { Bytes::new() }.boxed(),
        }
    }
}

impl Node {
    /// Has no deadline, but fails once the peer is down. The peer may be this node.
    pub(crate) async fn call(&self, peer: NodeId, method: u32, body: Bytes) -> Result<Bytes, CallError> {
        let trace = self.config().trace_hooks.and_then(|hooks| (hooks.current)());
        self.host().call(peer, Call { method, body, trace }).await
    }

    pub(crate) async fn call_coordinator(&self, peer: NodeId, body: Bytes) -> Result<Bytes, CallError> {
        self.call(peer, method::COORDINATOR, body).await
    }

    pub(crate) async fn call_training(&self, peer: NodeId, body: Bytes) -> Result<Bytes, CallError> {
        self.call(peer, method::TRAINING, body).await
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, peer: NodeId, request: Request) -> Result<T> {
        let reply = match self.call(peer, method::CONTROL, codec::encode(&request).into()).await {
            Ok(reply) => codec::decode(&reply).and_then(|reply: Result<T>| reply),
            Err(error) => Err(Error::unavailable(error.to_string())),
        };
        reply.map_err(|error| error.at(format_args!("node {}", self.catalog().node_name(peer))))
    }

    async fn answer(&self, from: NodeId, request: &[u8]) -> Vec<u8> {
        fn reply<T: Serialize>(result: Result<T>) -> Vec<u8> {
            codec::encode(&result)
        }
        match codec::decode(request) {
            Ok(Request::Commit(proposal)) => reply(self.commit_here(proposal).await),
            Ok(Request::Survey(table)) => reply(Ok(self.survey_here(table).await)),
            Ok(Request::CanLead { table, shard }) => reply(Ok(self.can_lead(table, shard))),
            Ok(Request::DiskFull(full)) => {
                self.inner.disks.note(from, full);
                reply(Ok(()))
            }
            Ok(Request::Flush { table, compact }) => reply(self.flush_here(table, compact).await),
            Ok(Request::Upload { table, shard }) => reply(self.upload_here(table, shard).await),
            Ok(Request::Download { table, shard, files }) => reply(self.download_here(table, shard, &files).await),
            Err(error) => reply::<()>(Err(error)),
        }
    }
}
