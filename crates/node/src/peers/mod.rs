//! Typed calls to other nodes: the calling side only. `node.rs` hands each call that arrives to its layer.
//!
//! A call has no deadline unless it says so, but fails once the peer is down. The peer may be this node.

mod messages;
mod survey;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use lockstep_catalog::Member;
use lockstep_consensus::{Admit, Call, CallError, Host};
use lockstep_env::{Cost, Env};
use lockstep_model::{Code, Error, Event, FeatureLevel, NodeId, Position, Result, ShardId, TableId, codec};
use lockstep_shard::Reservation;
use lockstep_shard::query::{ShardRead, ShardReply};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

pub use self::messages::*;
pub use self::survey::{NodeReport, ReplicaReport, Survey};
use crate::config::{NodeConfig, TraceHooks};

const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(5);
const ADMISSION_RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct Peers {
    env: Env,
    /// It carries the calls, and runs this node's Raft groups.
    pub host: Host,
    /// This node, as the catalog should record it.
    pub own: Member,
    trace_hooks: Option<TraceHooks>,
    /// For error messages.
    names: RwLock<BTreeMap<NodeId, String>>,
}

impl Peers {
    /// `address` is where peers reach this node.
    pub fn new(env: Env, host: Host, config: &NodeConfig, address: String) -> Self {
        let own = Member { name: config.name.clone(), address, zone: config.zone.clone(), draining: false };
        Self { env, host, own, trace_hooks: config.trace_hooks, names: RwLock::default() }
    }

    pub fn own_id(&self) -> NodeId {
        self.host.node()
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        self.host.is_up(node)
    }

    /// The highest feature level of the build that a node runs, while it is up.
    pub fn level_of(&self, node: NodeId) -> Option<FeatureLevel> {
        self.host.peer_level(node)
    }

    pub fn learn_names(&self, members: &BTreeMap<NodeId, Member>) {
        *self.names.write() = members.iter().map(|(&node, member)| (node, member.name.clone())).collect();
    }

    /// For a layer that encodes its own messages.
    pub async fn call(&self, peer: NodeId, method: u32, body: Bytes) -> Result<Bytes, CallError> {
        self.call_admitting(peer, method, body, None).await
    }

    async fn call_admitting(
        &self,
        peer: NodeId,
        method: u32,
        body: Bytes,
        admit: Option<Admit>,
    ) -> Result<Bytes, CallError> {
        let trace = self.trace_hooks.and_then(|hooks| (hooks.current)());
        let reply = self.host.call_admitting(peer, Call { method, body, trace }, admit).await?;
        // A node that has been admitted but has yet to hear so serves no call, and says that by an empty reply.
        if reply.is_empty() {
            return Err(CallError::NotDelivered("the node has not finished joining".into()));
        }
        Ok(reply)
    }

    /// One step of a read, and the position at which it was answered. A large reply takes `room`, if given, until it is decoded.
    pub async fn read(
        &self,
        peer: NodeId,
        target: &ReadTarget,
        read: &ShardRead,
        room: Option<Reservation>,
    ) -> Step<(Position, ShardReply)> {
        let request = self.env.compute(Cost::Rows(read.keys().len()), || codec::encode(&(target, read)));
        metrics::counter!("lockstep_remote_reads_total").increment(1);
        let (tell, mut told) = oneshot::channel();
        let admit = room.zip(read.reply_charge()).map(|(mut room, charge)| -> Admit {
            Box::new(move |bytes| {
                let made = room.charge(charge, bytes).map(|()| room);
                made.is_ok() & tell.send(made).is_ok()
            })
        });
        let answer = self.call_admitting(peer, method::READ, request.into(), admit).await;
        let _room = told.try_recv().ok().transpose()?;
        let answer = answer.map_err(Failure::unavailable)?;
        self.env.compute(Cost::Bytes(answer.len()), || codec::decode::<Step<_>>(&answer))?
    }

    /// Has the catalog's leader commit an encoded proposal. Gives the entry's index and its encoded outcome.
    pub async fn commit(&self, leader: NodeId, proposal: Bytes) -> Result<(u64, Bytes)> {
        self.ask(leader, ControlRequest::Commit(proposal)).await
    }

    /// With a table, each node first brings its catalog and its replicas of that table up to date.
    pub async fn survey(&self, nodes: impl IntoIterator<Item = NodeId>, table: Option<TableId>) -> Survey {
        Survey::new(self.ask_those_up(nodes, || ControlRequest::Survey(table)).await)
    }

    /// The latest events of each node that answers, newest first. An older build keeps none.
    pub async fn events(&self, nodes: impl Iterator<Item = NodeId>, limit: usize) -> Vec<Vec<Event>> {
        let nodes: Vec<NodeId> = nodes.filter(|&node| self.level_of(node) >= Some(FeatureLevel::SECOND)).collect();
        self.ask_those_up(nodes, || ControlRequest::Events { limit }).await.into_values().collect()
    }

    /// Tells each of `nodes` that is up where this one is. An older build has no such call.
    pub async fn announce_address(&self, nodes: impl Iterator<Item = NodeId>) {
        let nodes: Vec<NodeId> = nodes.filter(|&node| self.level_of(node) >= Some(FeatureLevel::SECOND)).collect();
        self.ask_those_up::<()>(nodes, || ControlRequest::Address(self.own.address.clone())).await;
    }

    /// Has each of `nodes` that is up refresh its catalog, and gives those that did. Needs the second feature level.
    pub async fn refresh(&self, nodes: impl Iterator<Item = NodeId>) -> Vec<NodeId> {
        self.ask_those_up::<()>(nodes, || ControlRequest::Refresh).await.into_keys().collect()
    }

    /// A node's time, in microseconds since 1970. Needs the second feature level.
    pub async fn wall_clock(&self, peer: NodeId) -> Result<i64> {
        self.ask(peer, ControlRequest::WallClock).await
    }

    /// Where a shard's rows can be halved, if they can.
    pub async fn middle_hash(&self, peer: NodeId, table: TableId, shard: ShardId) -> Result<Option<u64>> {
        self.ask(peer, ControlRequest::MiddleHash { table, shard }).await
    }

    pub async fn prepare_split(&self, peer: NodeId, table: TableId, shard: ShardId, cuts: &[u64]) -> Result<()> {
        self.ask(peer, ControlRequest::PrepareSplit { table, shard, cuts: cuts.to_vec() }).await
    }

    pub async fn fill_clone(
        &self,
        peer: NodeId,
        table: TableId,
        clone: TableId,
        shard: ShardId,
        position: Position,
    ) -> Result<()> {
        self.ask(peer, ControlRequest::FillClone { table, clone, shard, position }).await
    }

    pub async fn can_lead(&self, peer: NodeId, table: TableId, shard: ShardId) -> Result<bool> {
        self.ask(peer, ControlRequest::CanLead { table, shard }).await
    }

    pub async fn tell_disk_is_full(&self, peer: NodeId, is_full: bool) -> Result<()> {
        self.ask(peer, ControlRequest::DiskFull(is_full)).await
    }

    /// Tells those of `nodes` that are up. Needs the second feature level.
    pub async fn tell_flushes_are_behind(&self, nodes: impl Iterator<Item = NodeId>, are_behind: bool) {
        self.ask_those_up::<()>(nodes, || ControlRequest::FlushesBehind(are_behind)).await;
    }

    pub async fn flush(&self, peer: NodeId, table: TableId, compact: bool) -> Result<()> {
        self.ask(peer, ControlRequest::Flush { table, compact }).await
    }

    pub async fn upload(&self, peer: NodeId, table: TableId, shard: ShardId) -> Result<ShardBackup> {
        self.ask(peer, ControlRequest::Upload { table, shard }).await
    }

    pub async fn download(&self, peer: NodeId, table: TableId, shard: ShardId, files: &[StoredFile]) -> Result<()> {
        self.ask(peer, ControlRequest::Download { table, shard, files: files.to_vec() }).await
    }

    /// Tells whichever node listens at `address` who and where this one is.
    pub async fn greet(&self, address: &str) -> Result<Greeting, CallError> {
        let hello = JoinRequest::Hello { node: self.own_id(), address: self.own.address.clone() };
        self.ask_address(address, &hello, GREETING_TIMEOUT).await
    }

    /// Asks the nodes at `addresses` in turn, each for up to `patience`, until one admits or refuses this node.
    /// `goes_on` is told why each could not say, and may give up. `None` if no other node has one of the addresses.
    pub async fn request_admission(
        &self,
        addresses: &[String],
        request: &JoinRequest,
        patience: Duration,
        mut goes_on: impl FnMut(&str, &Error) -> bool,
    ) -> Option<Result<Admitted>> {
        let others: Vec<&String> = addresses.iter().filter(|&address| *address != self.own.address).collect();
        for address in others.into_iter().cycle() {
            let why = match self.ask_address::<Result<Admitted>>(address, request, patience).await {
                Ok(Err(error)) if error.code == Code::Unavailable => error,
                Ok(answer) => return Some(answer),
                Err(CallError::Refused(why)) => return Some(Err(Error::invalid_argument(why).at(address))),
                Err(error) => Error::unavailable(error.to_string()),
            };
            if !goes_on(address, &why) {
                return Some(Err(why));
            }
            self.env.sleep(ADMISSION_RETRY_PAUSE).await;
        }
        None
    }

    async fn ask<T: DeserializeOwned>(&self, peer: NodeId, request: ControlRequest) -> Result<T> {
        let reply = match self.call(peer, method::CONTROL, codec::encode(&request).into()).await {
            Ok(reply) => codec::decode(&reply).and_then(|reply: Result<T>| reply),
            Err(error) => Err(Error::unavailable(error.to_string())),
        };
        reply.map_err(|error| match self.names.read().get(&peer) {
            Some(name) => error.at(format_args!("node {name}")),
            None => error.at(format_args!("node {peer}")),
        })
    }

    /// The replies of those that answer in time.
    async fn ask_those_up<T: DeserializeOwned>(
        &self,
        nodes: impl IntoIterator<Item = NodeId>,
        request: impl Fn() -> ControlRequest,
    ) -> BTreeMap<NodeId, T> {
        let up = nodes.into_iter().filter(|&node| self.is_up(node));
        let requests: BTreeMap<NodeId, ControlRequest> = up.map(|node| (node, request())).collect();
        let ask = |(node, request)| async move {
            Some((node, self.env.timeout(SURVEY_TIMEOUT, self.ask(node, request)).await.ok()?.ok()?))
        };
        join_all(requests.into_iter().map(ask)).await.into_iter().flatten().collect()
    }

    async fn ask_address<T: DeserializeOwned>(
        &self,
        address: &str,
        request: &JoinRequest,
        patience: Duration,
    ) -> Result<T, CallError> {
        let call = Call { method: method::JOIN, body: codec::encode(request).into(), trace: None };
        let silent = |_| CallError::Unknown(format!("{address} does not answer"));
        let reply = self.env.timeout(patience, self.host.call_address(address, call)).await.map_err(silent)??;
        codec::decode(&reply).map_err(|error| CallError::Unknown(error.message))
    }
}
