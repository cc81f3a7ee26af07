//! Calls between nodes, multiplexed on a few long-lived gRPC streams.
//!
//! A node dials each peer once for each [`Lane`]. Whatever is waiting when a stream can be written goes out
//! as one packet, so the messages of all groups share system calls. Large bodies travel in slices.
//!
//! Invariant: a call fails as `NotDelivered` or `Refused` only if its handler never ran, and never will.

mod connection;
mod link;
mod outbox;
mod server;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use lockstep_model::{Incarnation, NodeId, ReplicaId};
use lockstep_proto::peer::{self as pb, frame, request};
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

use crate::error::storage;
use crate::raft::wire;
use crate::{Call, CallError, ClusterId, Config, Error, GroupId, TlsFiles};
pub use connection::{Connection, Reply};
pub use link::Link;
pub use server::{Caller, Service, serve};

/// The version of the peer protocol that this build speaks.
pub const PROTOCOL_VERSION: u32 = 1;

const PROTOCOL_HEADER: &str = "lockstep-protocol";
const FROM_HEADER: &str = "lockstep-from";
const TO_HEADER: &str = "lockstep-to";
const LANE_HEADER: &str = "lockstep-lane";
/// HTTP/2 flow control. It also bounds what a small call can find ahead of it.
const WINDOW_BYTES: u32 = 4 << 20;

/// Each lane has its own TCP connection, so that none waits behind another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Pings, votes and read indexes: always small.
    Control,
    /// Appends, strictly in order.
    Log,
    /// The node's own calls, and checkpoints. Small ones overtake large ones, and any can be cancelled.
    Calls,
}

impl Lane {
    const ALL: [Self; 3] = [Self::Control, Self::Log, Self::Calls];
}

/// Which of this node's replicas a Raft request is from, and which replica it is for.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub group: GroupId,
    pub from: Incarnation,
    pub to: ReplicaId,
}

impl Route {
    /// For a ping, which concerns no single group.
    pub fn to_node(node: NodeId) -> Self {
        Self { group: GroupId(0), from: Incarnation(0), to: ReplicaId::first(node) }
    }
}

/// This node, as its connections present it.
pub struct Local {
    pub node: NodeId,
    pub cluster: RwLock<Option<ClusterId>>,
    pub closed: CancellationToken,
    /// Told when a peer can no longer be dialled.
    pub peer_lost: Notify,
    tls: Option<(ClientTlsConfig, ServerTlsConfig)>,
    redial: Duration,
    dial_timeout: Duration,
}

pub struct Transport {
    pub local: Arc<Local>,
    links: RwLock<HashMap<NodeId, Arc<Link>>>,
}

impl Transport {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let local = Local {
            node: config.node,
            cluster: RwLock::new(None),
            closed: CancellationToken::new(),
            peer_lost: Notify::new(),
            tls: config.tls.as_ref().map(load_tls).transpose()?,
            redial: config.heartbeat,
            dial_timeout: config.peer_timeout,
        };
        Ok(Self { local: Arc::new(local), links: RwLock::default() })
    }

    pub fn set_address(&self, node: NodeId, address: &str, runtime: &tokio::runtime::Handle) {
        let mut links = self.links.write();
        if node != self.local.node && links.get(&node).is_none_or(|link| link.address != address) {
            let link = Link::open(self.local.clone(), node, address, runtime);
            links.insert(node, link).inspect(|old| old.close());
        }
    }

    pub fn forget(&self, node: NodeId) {
        self.links.write().remove(&node).inspect(|link| link.close());
    }

    pub fn link(&self, node: NodeId) -> Option<Arc<Link>> {
        self.links.read().get(&node).cloned()
    }

    pub fn links(&self) -> Vec<Arc<Link>> {
        self.links.read().values().cloned().collect()
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        node == self.local.node || self.links.read().get(&node).is_some_and(|link| link.is_up())
    }

    /// Known to be unreachable. A peer that has no address yet, or is being dialled, is neither up nor down.
    pub fn is_down(&self, node: NodeId) -> bool {
        self.links.read().get(&node).is_some_and(|link| link.is_down())
    }

    pub async fn wait_up(&self, node: NodeId, patience: Duration) {
        if let Some(link) = self.link(node).filter(|link| !link.is_up()) {
            tokio::time::timeout(patience, link.wait_up()).await.ok();
        }
    }

    pub fn link_to(&self, node: NodeId) -> Result<Arc<Link>, CallError> {
        self.link(node).ok_or_else(|| CallError::NotDelivered(format!("node {node} has no address")))
    }

    /// Puts a request to a peer's replica of a group.
    pub async fn ask<R: prost::Message + Default>(
        &self,
        route: Route,
        lane: Lane,
        kind: request::Kind,
    ) -> Result<R, CallError> {
        self.link_to(route.to.node)?.ask(route, lane, kind).await
    }

    pub async fn call_address(&self, address: &str, call: Call) -> Result<Bytes, CallError> {
        let connection = Connection::dial(&self.local, address, None, Lane::Calls).await?;
        let _hang_up = connection.closed.clone().drop_guard();
        connection.call(node_frame(call)).await
    }
}

pub fn raft_frame(Route { group, from, to }: Route, kind: request::Kind) -> pb::Frame {
    let body = wire::encode(&pb::Request {
        group: group.0,
        from_incarnation: from.0,
        to_incarnation: to.incarnation.0,
        kind: Some(kind),
    });
    pb::Frame { kind: frame::Kind::RaftCall.into(), body, ..Default::default() }
}

pub fn node_frame(Call { method, body, trace }: Call) -> pb::Frame {
    pb::Frame { kind: frame::Kind::NodeCall.into(), method, trace, body, ..Default::default() }
}

fn load_tls(files: &TlsFiles) -> Result<(ClientTlsConfig, ServerTlsConfig), Error> {
    let read = |path| std::fs::read(path).map_err(|error| storage(path, error));
    let identity = Identity::from_pem(read(files.certificate.as_path())?, read(&files.key)?);
    let authority = Certificate::from_pem(read(&files.authority)?);
    let client = ClientTlsConfig::new().identity(identity.clone()).ca_certificate(authority.clone());
    Ok((client, ServerTlsConfig::new().identity(identity).client_ca_root(authority)))
}

/// An error with its causes, since `tonic`'s own message is just "transport error".
fn with_causes(error: &dyn std::error::Error) -> String {
    let mut parts: Vec<_> = std::iter::successors(Some(error), |error| error.source()).map(|e| e.to_string()).collect();
    parts.dedup();
    parts.join(": ")
}
