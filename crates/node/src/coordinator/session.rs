//! One read's conversation with a table's shards.
//!
//! Invariant: a shard's first answer fixes its position, and every later step reads exactly there.
//! Replicas agree at a position, so a step that one replica cannot answer goes to the next.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::{select_all, try_join_all};
use lockstep_model::{Code, Consistency, Error, NodeId, Position, ReadOptions, Result, ShardId, Table, quoted};
use lockstep_shard::query::{ShardRead, ShardReply};
use lockstep_shard::{Charge, QueryId, QueryMemory, Reservation};
use parking_lot::Mutex;

use super::Coordinator;
use super::attempt::Attempt;
use super::token::{Places, Positions, is_token, places_at};
use crate::peers::{Failure, LeaseId, ReadTarget, Step};
use crate::replica::OpenReader;

/// How long one replica may take to catch up before the next is tried.
const REPLICA_PATIENCE: Duration = Duration::from_secs(2);
/// The least that a replica is given, however late in a long read it is asked.
const LEAST_PATIENCE: Duration = Duration::from_millis(200);

pub(super) struct Session {
    pub attempt: Attempt,
    linearizable: bool,
    only_on: Option<NodeId>,
    floors: Positions,
    /// The snapshot that the request named, if it named one.
    snapshot: Option<Positions>,
    lease: Option<LeaseId>,
    pins: BTreeMap<ShardId, Pin>,
    memory: QueryMemory,
    /// Drawn once another node is asked.
    id: OnceLock<QueryId>,
    /// For the shards' replies, and what is made of them.
    held: Mutex<Reservation>,
    /// Whether replies need room in the memory for queries, here and on the nodes that send them.
    pub counts_replies: bool,
}

#[derive(Clone)]
struct Pin {
    position: Position,
    node: NodeId,
    local: Option<OpenReader>,
}

/// Takes the expected variant out of a [`ShardReply`], for [`Session::ask`].
macro_rules! expecting {
    ($variant:ident) => {
        |reply| match reply {
            lockstep_shard::query::ShardReply::$variant(inner) => Some(inner),
            _ => None,
        }
    };
}
pub(super) use expecting;

impl Session {
    pub async fn open(attempt: Attempt, options: &ReadOptions) -> Step<Self> {
        let only_on = options.replica.as_deref().map(|name| attempt.catalog.node_named(name)).transpose();
        let only_on = only_on.map_err(|error| Error::invalid_argument(error.message).at("replica"))?;
        let floors = options.after.as_deref().map(|token| attempt.issuer().read_token(token)).transpose();
        let floors = floors.map_err(|error| error.at("after"))?.unwrap_or_default();
        let linearizable = options.consistency == Consistency::Linearizable;
        let memory = attempt.coordinator.reads.resources().query_memory();
        let (pins, id, held) = (BTreeMap::new(), OnceLock::new(), Mutex::new(memory.reservation()));
        let mut session = Self {
            attempt,
            linearizable,
            only_on,
            floors,
            snapshot: None,
            lease: None,
            pins,
            memory,
            id,
            held,
            counts_replies: true,
        };
        session.floors = session.inherited(&session.floors)?;
        if let Some(snapshot) = &options.snapshot {
            let snapshot = session.positions_of(snapshot).await?;
            if snapshot.iter().any(|(shard, position)| session.floors.get(shard) > Some(position)) {
                return Err(Error::invalid_argument("\"snapshot\" is older than \"after\"").into());
            }
            session.snapshot = Some(snapshot);
        }
        Ok(session)
    }

    /// The positions that a token, or a snapshot's name, stands for.
    pub async fn positions_of(&self, snapshot: &str) -> Step<Positions> {
        let Attempt { coordinator, catalog, table, deadline, .. } = &self.attempt;
        if is_token(snapshot) {
            return self.inherited(&self.attempt.issuer().read_token(snapshot)?);
        }
        // A name can be released and taken again without any shard's schema changing.
        let catalog = if self.linearizable {
            let refreshed = coordinator.env.timeout_at(*deadline, coordinator.metadata.refresh()).await;
            refreshed.map_err(|_| Failure::unavailable("the catalog has no majority"))?.map_err(Failure::Passing)?
        } else {
            catalog.clone()
        };
        match catalog.live_table(table.id).and_then(|record| record.snapshot(snapshot)) {
            Some(positions) => self.inherited(&positions),
            None => Err(Error::not_found(format!("the table has no snapshot named {}", quoted(snapshot))).into()),
        }
    }

    /// Where a token of the change feed, or a snapshot, stands in every shard. Later steps read there or after.
    pub async fn places_of(&mut self, since: &str) -> Step<Places> {
        let places = match is_token(since) {
            true => {
                self.inherited(&self.attempt.issuer().read_feed_token(since).map_err(|error| error.at("since"))?)?
            }
            false => places_at(self.positions_of(since).await?),
        };
        for shard in self.table().clone().shard_ids() {
            self.read_at_least(shard, covered(&places, shard)?.furthest());
        }
        Ok(places)
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.attempt.table
    }

    /// The same moment in the shards that the table has now.
    pub fn inherited<T: Clone>(&self, positions: &BTreeMap<ShardId, T>) -> Step<BTreeMap<ShardId, T>> {
        self.table()
            .shards
            .inherit(positions)
            .ok_or_else(|| Failure::unavailable("this node has yet to hear of a split"))
    }

    pub fn read_exactly(&mut self, snapshot: &Positions) -> Step<()> {
        self.snapshot = Some(self.inherited(snapshot)?);
        Ok(())
    }

    pub fn read_at_least(&mut self, shard: ShardId, position: Position) {
        let floor = self.floors.entry(shard).or_default();
        *floor = position.max(*floor);
    }

    pub fn read_only_on(&mut self, node: NodeId) {
        self.only_on = Some(node);
    }

    pub fn hold(&mut self, lease: LeaseId) {
        self.lease = Some(lease);
    }

    /// Reserves memory until the session ends.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        self.held.lock().add(bytes)
    }

    /// Ends it, but keeps what it has reserved.
    pub fn into_reservation(self) -> Reservation {
        self.held.into_inner()
    }

    fn charge_for(&self, read: &ShardRead) -> Option<Charge> {
        read.reply_charge().filter(|_| self.counts_replies)
    }

    /// Gives back all but `bytes`, once the replies so far have been used.
    pub fn reserve_only(&mut self, bytes: usize) -> Result<()> {
        *self.held.get_mut() = self.memory.reservation();
        self.reserve(bytes)
    }

    /// The snapshot that has been read, for every shard that was asked or that the request's snapshot covers.
    pub fn positions(&self) -> Positions {
        let mut positions = self.snapshot.clone().unwrap_or_default();
        positions.extend(self.pins.iter().map(|(&shard, pin)| (shard, pin.position)));
        positions
    }

    pub fn token(&self) -> String {
        self.attempt.issuer().token(&self.positions())
    }

    /// The name of the node that last answered for `shard`.
    pub fn answered_by(&self, shard: ShardId) -> String {
        self.pins.get(&shard).map(|pin| self.attempt.catalog.node_name(pin.node).to_owned()).unwrap_or_default()
    }

    /// Whether the next step for `shard` will go to another node.
    pub fn is_remote(&self, shard: ShardId) -> bool {
        self.candidates(shard).first() != Some(&self.attempt.coordinator.peers.own_id())
    }

    /// Asks each of `shards` the same thing.
    pub async fn ask_all<T>(
        &mut self,
        shards: &[ShardId],
        read: ShardRead,
        expect: fn(ShardReply) -> Option<T>,
    ) -> Step<Vec<T>> {
        let read = Arc::new(read);
        self.ask(shards.iter().map(|&shard| (shard, read.clone())).collect(), expect).await
    }

    /// Asks the shards at once, and gives their replies in the same order.
    pub async fn ask<T>(
        &mut self,
        reads: Vec<(ShardId, Arc<ShardRead>)>,
        expect: fn(ShardReply) -> Option<T>,
    ) -> Step<Vec<T>> {
        let answers = try_join_all(reads.into_iter().map(|(shard, read)| self.ask_shard(shard, read))).await?;
        let replies = answers.into_iter().map(|(shard, pin, reply)| {
            self.pins.insert(shard, pin);
            expect(reply).ok_or_else(|| Error::internal(format!("shard {shard} answered another question")).into())
        });
        replies.collect()
    }

    /// Returns once a replica that has answered applies a later entry or fails, and at the latest after `patience`.
    /// A split and a drop are entries too, so neither leaves this waiting on a shard that will never move again.
    pub async fn until_a_shard_moves(self, patience: Duration) {
        let Coordinator { env, peers, reads, router, .. } = &*self.attempt.coordinator;
        let (table, schema) = (self.table().id, self.table().version);
        let nothing = &ShardRead::Contains { keys: Vec::new(), since: None };
        let moves = self.pins.into_iter().map(|(shard, Pin { position, node, .. })| {
            let floor = Position(position.0 + 1);
            let target = ReadTarget {
                table,
                schema,
                shard,
                linearizable: false,
                floor,
                exactly: None,
                lease: None,
                query: None,
                patience,
            };
            Box::pin(async move {
                match node == peers.own_id() {
                    true => drop(reads.open(&target, &**router).await),
                    false => drop(peers.read(node, &target, nothing, None).await),
                }
            })
        });
        env.timeout(patience, select_all(moves)).await.ok();
    }

    async fn ask_shard(&self, shard: ShardId, read: Arc<ShardRead>) -> Step<(ShardId, Pin, ShardReply)> {
        let mut target = self.target(shard)?;
        let own_choice = self.snapshot.is_none() && target.exactly.is_some();
        let mut causes = Vec::new();
        for node in self.candidates(shard) {
            let left = self.attempt.deadline.saturating_duration_since(self.attempt.env().now());
            target.patience = left.clamp(LEAST_PATIENCE, REPLICA_PATIENCE);
            match self.ask_replica(node, &target, &read).await {
                Ok((pin, reply)) => {
                    if let Some(charge) = self.charge_for(&read) {
                        self.held.lock().charge(charge, reply.bytes())?;
                    }
                    return Ok((shard, pin, reply));
                }
                Err(Failure::Passing(cause)) => {
                    causes.push(format!("{}: {cause}", self.attempt.catalog.node_name(node)))
                }
                // The position that expired was this session's choice, so a newer one will do.
                Err(Failure::Final(error)) if error.code == Code::SnapshotExpired && own_choice => {
                    return Err(Failure::unavailable("history was reclaimed while the read ran"));
                }
                Err(failure) => return Err(failure),
            }
        }
        Err(Failure::unavailable(format!("shard {shard} cannot be read ({})", causes.join("; "))))
    }

    fn target(&self, shard: ShardId) -> Result<ReadTarget> {
        let pinned = self.pins.get(&shard).map(|pin| pin.position);
        let named = self.snapshot.as_ref().map(|snapshot| covered(snapshot, shard)).transpose()?;
        let exactly = pinned.or(named);
        Ok(ReadTarget {
            table: self.table().id,
            schema: self.table().version,
            shard,
            linearizable: self.linearizable && pinned.is_none(),
            floor: self.floors.get(&shard).copied().max(exactly).unwrap_or_default(),
            exactly,
            lease: self.lease,
            query: None,
            patience: REPLICA_PATIENCE,
        })
    }

    /// The replicas to try, best first: the one that answered before, this node's, then those that are up.
    fn candidates(&self, shard: ShardId) -> Vec<NodeId> {
        let (peers, record) = (&self.attempt.coordinator.peers, &self.attempt.record);
        let mut nodes = record.placement(shard).nodes.clone();
        if let Some(chosen) = self.only_on.filter(|chosen| nodes.contains(chosen)) {
            return vec![chosen];
        }
        // Coordinators without a copy spread over the replicas, and each keeps to one whose caches it has warmed.
        let spread = (peers.own_id().0.wrapping_add(shard.0.into()) % nodes.len().max(1) as u64) as usize;
        nodes.rotate_left(spread);
        let before = self.pins.get(&shard).map(|pin| pin.node);
        nodes.sort_by_key(|&node| (Some(node) != before, node != peers.own_id(), !peers.is_up(node)));
        nodes
    }

    async fn ask_replica(&self, node: NodeId, target: &ReadTarget, read: &Arc<ShardRead>) -> Step<(Pin, ShardReply)> {
        let Coordinator { peers, reads, router, .. } = &*self.attempt.coordinator;
        if node != peers.own_id() {
            let room = self.charge_for(read).map(|_| self.memory.reservation());
            let query = room.is_some().then(|| *self.id.get_or_init(|| QueryId(self.attempt.env().random())));
            let (position, reply) = peers.read(node, &ReadTarget { query, ..*target }, read, room).await?;
            return Ok((Pin { position, node, local: None }, reply));
        }
        let opened = match self.pins.get(&target.shard).and_then(|pin| pin.local.clone()) {
            Some(opened) => opened,
            None => reads.open(target, &**router).await?,
        };
        let reply = reads.read(&opened, target, read.clone(), &self.memory).await?;
        Ok((Pin { position: opened.position(), node, local: Some(opened) }, reply))
    }
}

/// The position of `shard` in a snapshot that the user gave.
pub(super) fn covered<T: Clone>(snapshot: &BTreeMap<ShardId, T>, shard: ShardId) -> Result<T> {
    snapshot.get(&shard).cloned().ok_or_else(|| {
        Error::invalid_argument(format!(
            "the token does not cover shard {shard}; take one from a query without a filter"
        ))
    })
}
