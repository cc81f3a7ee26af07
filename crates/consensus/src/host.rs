//! One node's share of consensus: its log store, its peers and its groups.
//!
//! Invariant: a group is started, stopped or destroyed by one caller at a time, and the work goes on to its
//! end even if that caller leaves.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures::future::{BoxFuture, join_all};
use lockstep_env::Env;
use lockstep_model::{FeatureLevel, Incarnation, NodeId, ReplicaId};
use openraft::LogIdOptionExt;
use parking_lot::{Mutex, RwLock};
use tokio::task::JoinHandle;

use crate::group::{HostContext, RaftReplica};
use crate::log::LogStore;
use crate::raft::wire;
use crate::transport::{Acceptor, Admit, Lane, Network, Route, Transport, node_frame};
use crate::{CallError, ClusterId, Config, Error, Group, GroupId, Mark, Start, StateMachine, checkpoint, ticker};

/// A call from this node to a peer's [`Handler`].
#[derive(Clone, Debug, Default)]
pub struct Call {
    /// The caller and the handler agree on its meaning.
    pub method: u32,
    pub body: Bytes,
    /// A W3C `traceparent`, passed through.
    pub trace: Option<String>,
}

/// A call as its handler sees it.
#[derive(Clone, Debug)]
pub struct Incoming {
    pub from: NodeId,
    /// Both nodes have a cluster id, and it is the same. If not, answer only greetings and requests to join.
    pub same_cluster: bool,
    pub call: Call,
}

/// Answers peers' calls, each in a task of its own. The future is dropped if the caller gives up.
pub trait Handler: Send + Sync + 'static {
    fn handle(&self, incoming: Incoming) -> BoxFuture<'static, Bytes>;
}

pub(crate) struct HostCore {
    pub context: Arc<HostContext>,
    pub store: LogStore,
    replicas: RwLock<BTreeMap<GroupId, Arc<RaftReplica>>>,
    /// A lock for each group whose start or stop is under way.
    turns: Mutex<BTreeMap<GroupId, Arc<tokio::sync::Mutex<()>>>>,
    handler: RwLock<Option<Arc<dyn Handler>>>,
    listening: Mutex<Option<JoinHandle<Option<()>>>>,
}

impl HostCore {
    pub fn replica(&self, id: GroupId) -> Option<Arc<RaftReplica>> {
        self.replicas.read().get(&id).cloned()
    }

    pub fn replicas(&self) -> Vec<Arc<RaftReplica>> {
        self.replicas.read().values().cloned().collect()
    }

    pub fn handler(&self) -> Result<Arc<dyn Handler>, CallError> {
        self.handler.read().clone().ok_or_else(|| CallError::NotDelivered("the node is starting or stopping".into()))
    }

    async fn stop(&self, id: GroupId) {
        let Some(replica) = self.replica(id) else { return };
        replica.hand_over().await;
        self.replicas.write().remove(&id);
        replica.stop().await;
    }
}

impl Drop for HostCore {
    fn drop(&mut self) {
        self.context.transport.local.closed.cancel();
        for replica in std::mem::take(self.replicas.get_mut()).into_values() {
            self.context.env.spawn(async move { replica.stop().await });
        }
    }
}

/// A handle, cheap to clone.
#[derive(Clone)]
pub struct Host(Arc<HostCore>);

impl Host {
    /// Opens the log, and serves peers on `network`.
    pub async fn open(config: Config, env: Env, network: Arc<dyn Network>) -> Result<Self, Error> {
        if config.heartbeat.is_zero() || config.election_timeout.min(config.peer_timeout) < 2 * config.heartbeat {
            return Err(Error::Invalid("the election and peer timeouts must be at least two heartbeats".into()));
        }
        let open_store = {
            let (config, env) = (config.clone(), env.clone());
            move || {
                let store = LogStore::open(&config, &env)?;
                checkpoint::clear_staging(&**env.files(), &config.dir).map(|()| store)
            }
        };
        let store = env.blocking(open_store).await.map_err(io::Error::other)??;
        let transport = Arc::new(Transport::new(&config, env.clone(), network.clone()));
        let host = Arc::new(HostCore {
            store,
            context: Arc::new(HostContext::new(config, env.clone(), transport.clone())),
            replicas: RwLock::default(),
            turns: Mutex::default(),
            handler: RwLock::default(),
            listening: Mutex::default(),
        });
        let (weak, local) = (Arc::downgrade(&host), transport.local.clone());
        let until_closed =
            |work: BoxFuture<'static, ()>| env.spawn(local.closed.clone().run_until_cancelled_owned(work));
        let serving = network.serve(Acceptor::new(transport, Arc::new(weak.clone())))?;
        *host.listening.lock() = Some(until_closed(serving));
        let heartbeat = host.context.config.heartbeat;
        until_closed(Box::pin(ticker::react_to_losses(weak.clone(), local.clone())));
        until_closed(Box::pin(ticker::beat(weak.clone(), env.clone(), heartbeat)));
        until_closed(Box::pin(ticker::trim(weak, env.clone(), heartbeat)));
        Ok(Self(host))
    }

    fn transport(&self) -> &Transport {
        &self.0.context.transport
    }

    pub fn node(&self) -> NodeId {
        self.0.context.config.node
    }

    /// Until there is a handler, calls to this node are `NotDelivered`. `shutdown` drops it.
    pub fn set_handler(&self, handler: Arc<dyn Handler>) {
        *self.0.handler.write() = Some(handler);
    }

    /// Raft messages pass only between nodes with the same cluster id. The host does not store it.
    pub fn set_cluster(&self, cluster: ClusterId) {
        *self.transport().local.cluster.write() = Some(cluster);
    }

    /// Adds a peer at `host:port`, or moves it. Cheap if nothing changes; this node's own id is ignored.
    /// A replica needs its leader's address to read, and to fetch a checkpoint.
    pub fn set_address(&self, node: NodeId, address: &str) {
        self.transport().set_address(node, address);
    }

    pub fn forget(&self, node: NodeId) {
        self.transport().forget(node);
    }

    /// Whether the peer answers pings. This node is always up.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.transport().is_up(node)
    }

    /// The feature level of a node's build, while it is up.
    pub fn peer_level(&self, node: NodeId) -> Option<FeatureLevel> {
        if node == self.node() { Some(FeatureLevel::NEWEST) } else { self.transport().link(node)?.level() }
    }

    /// From now on, calls from and to peers whose builds are below `level` are `Refused`. It never goes down again.
    pub fn require_level(&self, level: FeatureLevel) {
        self.transport().require_level(level);
    }

    /// Calls a peer's handler, or this node's own. It has no deadline, but fails once the peer is down.
    pub async fn call(&self, node: NodeId, call: Call) -> Result<Bytes, CallError> {
        self.call_admitting(node, call, None).await
    }

    /// The same, but a peer's large reply fails the call unless `admit` has room for it.
    pub async fn call_admitting(&self, node: NodeId, call: Call, admit: Option<Admit>) -> Result<Bytes, CallError> {
        if node == self.node() {
            return Ok(self.0.handler()?.handle(Incoming { from: node, same_cluster: true, call }).await);
        }
        self.transport().link_to(node)?.connection(Lane::Calls).await?.call_admitting(node_frame(call), admit).await
    }

    /// Whether the machine at `host:port` answers that nothing listens there. One that is silent may be cut off.
    pub async fn is_vacant(&self, address: &str) -> bool {
        self.transport().is_vacant(address).await
    }

    /// Calls whichever node listens at `host:port`, over a connection made for this call.
    pub async fn call_address(&self, address: &str, call: Call) -> Result<Bytes, CallError> {
        self.transport().call_address(address, call).await
    }

    /// Starts a replica, after replaying the entries past the machine's durable mark that are known to be
    /// committed. It is a `Storage` error if that fails, or if the machine is behind the log's purge point.
    /// It is `Invalid` if the log here is another incarnation's, which must be destroyed first.
    pub async fn start_group(
        &self,
        id: GroupId,
        incarnation: Incarnation,
        start: Start,
        machine: Arc<dyn StateMachine>,
    ) -> Result<Group, Error> {
        self.in_turn(id, move |host| async move {
            if host.context.is_leaving() {
                return Err(Error::Stopped);
            }
            if host.replica(id).is_some() {
                return Err(Error::Invalid(format!("group {id} is already started")));
            }
            let replica =
                RaftReplica::start(host.context.clone(), &host.store, id, incarnation, start, machine).await?;
            host.replicas.write().insert(id, replica.clone());
            Ok(Group(replica))
        })
        .await
    }

    pub fn group(&self, id: GroupId) -> Option<Group> {
        self.0.replica(id).map(Group)
    }

    /// Hands leadership over if it can, and stops the replica, halted or not. Its vote and log stay.
    /// Afterwards the machine is not called again. Idempotent.
    pub async fn stop_group(&self, id: GroupId) {
        let stop = move |host: Arc<HostCore>| async move {
            host.stop(id).await;
            Ok(())
        };
        self.in_turn(id, stop).await.ok();
    }

    /// Stops the replica and removes its vote and log. Idempotent. That incarnation must never start again.
    pub async fn destroy_group(&self, id: GroupId) -> Result<(), Error> {
        self.in_turn(id, move |host| async move {
            // No hand-over: when a whole group goes, each successor would only be next.
            let replica = host.replicas.write().remove(&id);
            if let Some(replica) = replica {
                replica.stop().await;
            }
            host.store.remove(id).await
        })
        .await
    }

    /// The groups that have a vote or a log here, started or not.
    pub fn stored_groups(&self) -> Vec<GroupId> {
        self.0.store.groups()
    }

    /// Whose vote and log are here, started or not.
    pub fn stored_incarnation(&self, id: GroupId) -> Option<Incarnation> {
        self.0.store.get(id).map(|log| log.state().incarnation)
    }

    /// For repair, while the group is stopped here: pulls `from`'s checkpoint, at or past this log's purge
    /// point, into a new directory. The caller installs it, removes the directory and starts the group.
    pub async fn fetch_checkpoint(&self, id: GroupId, from: NodeId) -> Result<(PathBuf, Mark), Error> {
        let state = self.0.store.get(id).map(|log| log.state()).unwrap_or_default();
        let route = Route { group: id, from: state.incarnation, to: ReplicaId::first(from) };
        Ok(checkpoint::fetch(&self.0.context, route, state.purged.index().unwrap_or(0)).await?.keep())
    }

    /// For repair, once the checkpoint at `mark` is installed: drops the entries that it covers, in case they were
    /// what was damaged.
    pub async fn purge_log(&self, id: GroupId, mark: &Mark) -> Result<(), Error> {
        let covered = wire::get_mark(mark.bytes.clone()).ok().and_then(|meta| meta.last_log_id);
        let Some((log, covered)) = self.0.store.get(id).zip(covered) else { return Ok(()) };
        Ok(log.purge_unread(covered).await?)
    }

    /// Waits until the log cannot be written. Only a restart finds out what the disk really holds.
    pub async fn log_failure(&self) -> Error {
        self.0.store.failure().await
    }

    /// Hands each leadership that it can to a peer, within a bounded time. Groups go on as followers.
    pub async fn hand_over(&self) {
        join_all(self.0.replicas().iter().map(|replica| replica.hand_over())).await;
    }

    /// Hands leadership over, stops every group, and closes the listener and the log.
    pub async fn shutdown(&self) {
        let host = &self.0;
        host.context.is_leaving.store(true, Ordering::Relaxed);
        let mut groups: Vec<GroupId> = host.turns.lock().keys().copied().collect();
        groups.extend(host.replicas.read().keys());
        join_all(groups.into_iter().map(|id| self.stop_group(id))).await;
        self.transport().local.closed.cancel();
        let (_handler, listening) = (host.handler.write().take(), host.listening.lock().take());
        if let Some(listening) = listening {
            listening.await.ok();
        }
        host.store.close().await;
    }

    async fn in_turn<T, F>(
        &self,
        id: GroupId,
        work: impl FnOnce(Arc<HostCore>) -> F + Send + 'static,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send,
    {
        let host = self.0.clone();
        let turn = host.turns.lock().entry(id).or_default().clone();
        let working = self.0.context.env.spawn(async move {
            let held = turn.lock_owned().await;
            let outcome = work(host.clone()).await;
            drop(held);
            host.turns.lock().retain(|_, turn| Arc::strong_count(turn) > 1);
            outcome
        });
        working.await.map_err(|error| Error::Storage(format!("group {id}: {error}")))?
    }
}
