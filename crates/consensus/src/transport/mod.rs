//! Calls between nodes, multiplexed on a few long-lived connections of a [`Network`].
//!
//! A node dials each peer once for each [`Lane`]. Whatever is waiting when a connection can be written goes out
//! as one packet, so the messages of all groups share system calls. Large bodies travel in slices.
//!
//! Invariant: a call fails as `NotDelivered` or `Refused` only if its handler never ran, and never will.

mod acceptor;
mod connection;
mod grpc;
mod link;
mod network;
mod outbox;
mod resolver;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use lockstep_env::Env;
use lockstep_model::{FeatureLevel, Incarnation, NodeId, ReplicaId};
use lockstep_proto::peer::{self as pb, frame, request};
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::raft::wire;
use crate::{Call, CallError, ClusterId, Config, GroupId};
pub use acceptor::{Acceptor, Caller, Service};
pub use connection::{Admit, Connection, Reply};
pub use grpc::{GrpcNetwork, PROTOCOL_VERSION};
pub use link::Link;
pub use network::{Accepted, Hello, Network, Packets};

/// Each lane has its own connection, so that none waits behind another.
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
pub struct LocalNode {
    pub node: NodeId,
    pub cluster: RwLock<Option<ClusterId>>,
    pub closed: CancellationToken,
    /// Told when a peer can no longer be dialled.
    pub peer_lost: Notify,
    pub env: Env,
    network: Arc<dyn Network>,
    /// The lowest feature level that a peer's build may have.
    required_level: AtomicU32,
    redial: Duration,
    dial_timeout: Duration,
}

impl LocalNode {
    /// Refuses a peer whose build is too old for the cluster. `peer` names it in the message.
    fn check_level(&self, peer: Option<NodeId>, level: FeatureLevel) -> Result<(), CallError> {
        let required = FeatureLevel(self.required_level.load(Ordering::Relaxed));
        if level >= required {
            return Ok(());
        }
        let peer = peer.map_or_else(|| "the peer".into(), |node| format!("node {node}"));
        Err(CallError::Refused(format!(
            "{peer} runs an older build, of feature level {level}, but the cluster is at feature level {required}"
        )))
    }
}

pub struct Transport {
    pub local: Arc<LocalNode>,
    links: RwLock<BTreeMap<NodeId, Arc<Link>>>,
}

impl Transport {
    pub fn new(config: &Config, env: Env, network: Arc<dyn Network>) -> Self {
        let local = LocalNode {
            node: config.node,
            cluster: RwLock::new(None),
            closed: CancellationToken::new(),
            peer_lost: Notify::new(),
            env,
            network,
            required_level: AtomicU32::new(FeatureLevel::FIRST.0),
            redial: config.heartbeat,
            dial_timeout: config.peer_timeout,
        };
        Self { local: Arc::new(local), links: RwLock::default() }
    }

    /// Every call is checked against the level, so this holds for the connections that are open, too.
    pub fn require_level(&self, level: FeatureLevel) {
        if self.local.required_level.fetch_max(level.0, Ordering::Relaxed) < level.0 {
            self.links().iter().for_each(|link| link.drop_if_too_old(&self.local));
        }
    }

    pub fn set_address(&self, node: NodeId, address: &str) {
        let mut links = self.links.write();
        if node != self.local.node && links.get(&node).is_none_or(|link| link.address != address) {
            let link = Link::open(self.local.clone(), node, address);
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

    pub fn has_address(&self, node: NodeId) -> bool {
        node == self.local.node || self.links.read().contains_key(&node)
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
            self.local.env.timeout(patience, link.wait_up()).await.ok();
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

    pub async fn is_vacant(&self, address: &str) -> bool {
        let LocalNode { env, network, dial_timeout, .. } = &*self.local;
        env.timeout(*dial_timeout, network.is_vacant(address)).await.unwrap_or(false)
    }

    pub async fn call_address(&self, address: &str, call: Call) -> Result<Bytes, CallError> {
        let connection = Connection::dial(&self.local, address, None, Lane::Calls).await?;
        let _hang_up = connection.closed.clone().drop_guard();
        // No link pings this connection, so it needs pings of its own to notice a frozen peer.
        let LocalNode { env, dial_timeout: patience, .. } = &*self.local;
        let ping = raft_frame(Route::to_node(NodeId::default()), request::Kind::Ping(pb::Ping::default()));
        let silence = async {
            loop {
                env.sleep(*patience / 3).await;
                if env.timeout(*patience, connection.call(ping.clone())).await.is_err() {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            reply = connection.call(node_frame(call)) => reply,
            () = silence => Err(CallError::Unknown(format!("{address} has stopped answering"))),
        }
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
