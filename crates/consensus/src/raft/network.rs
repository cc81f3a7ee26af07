//! Sends one group's Raft messages over the node's shared transport.
//!
//! Invariant: the appends of one stream go over one connection, in order, and their replies come back in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, Fuse};
use futures::{Stream, StreamExt};
use lockstep_env::Instant;
use lockstep_model::{Incarnation, ReplicaId};
use lockstep_proto::peer::{self as pb, request::Kind};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, RaftNetworkFactory};
use tokio::sync::watch;

use super::{LogId, Snapshot, SnapshotData, Types, Vote, wire};
use crate::log::GroupLog;
use crate::transport::{Connection, Lane, Reply, Route, Transport, raft_frame};
use crate::{CallError, GroupId};

/// Appends in flight to one follower. A short window makes entries that arrive meanwhile share a message.
const WINDOW: usize = 4;
/// For all groups together. Each may still send one append, so that none waits for another.
const WINDOW_BYTES: usize = 8 << 20;
/// How long the news of a commit waits for the next append to carry it, unless a read needs it sooner.
const COMMIT_DELAY: Duration = Duration::from_millis(5);
/// How long a stream waits for a peer that is down. It holds up purging, so it must give up now and then.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct GroupNetwork {
    pub transport: Arc<Transport>,
    pub group: GroupId,
    pub incarnation: Incarnation,
    pub log: GroupLog,
    /// The highest index that reads on followers are waiting to apply, or soon will be.
    pub awaited: watch::Sender<u64>,
}

#[derive(Clone)]
pub struct MemberClient {
    network: GroupNetwork,
    route: Route,
    lane: Lane,
}

impl GroupNetwork {
    fn client(&self, to: ReplicaId, lane: Lane) -> MemberClient {
        MemberClient { network: self.clone(), route: Route { group: self.group, from: self.incarnation, to }, lane }
    }
}

impl RaftNetworkFactory<Types> for GroupNetwork {
    type Network = MemberClient;

    async fn new_client(&mut self, target: ReplicaId, _: &EmptyNode) -> MemberClient {
        self.client(target, Lane::Log)
    }

    async fn new_heartbeat_client(&mut self, target: ReplicaId, _: &EmptyNode) -> MemberClient {
        self.client(target, Lane::Control)
    }
}

impl MemberClient {
    async fn ask<R: prost::Message + Default>(&self, lane: Lane, kind: Kind) -> Result<R, Unreachable<Types>> {
        let asked = self.network.transport.ask(self.route, lane, kind);
        asked.await.map_err(|error| Unreachable::new(&error))
    }
}

impl NetBackoff<Types> for MemberClient {
    fn backoff(&self) -> Option<Backoff> {
        // It starts short, because a new group's founders start within milliseconds of each other.
        Some(Backoff::new((0..).map(|attempt: u32| Duration::from_millis(4 << attempt.min(6)))))
    }
}

impl NetVote<Types> for MemberClient {
    async fn vote(&mut self, rpc: VoteRequest<Types>, _: RPCOption) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let candidacy = pb::Candidacy { vote: Some(wire::put_vote(rpc.vote)), last: rpc.last_log_id.map(wire::put_id) };
        let ballot: pb::Ballot = self.ask(Lane::Control, Kind::Vote(candidacy)).await?;
        let vote = wire::required(ballot.vote, "vote").map_err(|error| Unreachable::new(&error))?;
        Ok(VoteResponse::new(wire::get_vote(vote), ballot.last.map(wire::get_id), ballot.granted))
    }
}

impl NetTransferLeader<Types> for MemberClient {
    /// Never called: `openraft` cannot take back a transfer that fails, so groups hand over by themselves.
    async fn transfer_leader(
        &mut self,
        _: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Err(Unreachable::new(&CallError::Refused("leadership moves by a take-over request".into())).into())
    }
}

impl NetSnapshot<Types> for MemberClient {
    type SnapshotData = SnapshotData;

    /// The follower may fetch a later checkpoint than `snapshot`; it then skips the entries that it has.
    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let min_index = snapshot.meta.last_log_id.map_or(0, |id| id.index);
        let offer = async {
            self.network.transport.wait_up(self.route.to.node, PATIENCE).await;
            self.ask(Lane::Calls, Kind::Offer(pb::Offer { vote: Some(wire::put_vote(vote)), min_index })).await
        };
        tokio::select! {
            closed = cancel => Err(closed.into()),
            vote = offer => Ok(SnapshotResponse::new(wire::get_vote(vote?))),
        }
    }
}

type Acked = Result<AppendResult<Types>, RPCError<Types>>;

impl NetStreamAppend<Types> for MemberClient {
    fn stream_append<'s, S>(
        &'s mut self,
        input: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Acked>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let (input, sent) = (input.fuse(), VecDeque::new());
        let pipeline = Pipeline { client: self, input, connection: None, sent, told: None, held: None };
        let acks = stream::unfold(Some(pipeline), |pipeline| async {
            let mut pipeline = pipeline?;
            let acked = pipeline.next().await.transpose()?.map_err(|error| Unreachable::new(&error).into());
            let goes_on = matches!(acked, Ok(Ok(_)));
            Some((acked, goes_on.then_some(pipeline)))
        });
        Box::pin(async { Ok(acks.boxed()) })
    }
}

struct Pipeline<'a, S> {
    client: &'a MemberClient,
    input: Fuse<S>,
    connection: Option<Arc<Connection>>,
    sent: VecDeque<Sent>,
    /// The commit index in the last append that was sent, once one has been.
    told: Option<u64>,
    /// An append that only announces a commit, and when it is due. The next append says as much, and replaces it.
    held: Option<(AppendEntriesRequest<Types>, Instant)>,
}

struct Sent {
    reply: Reply,
    previous: Option<LogId>,
    last: Option<LogId>,
}

impl<S: Stream<Item = AppendEntriesRequest<Types>> + Unpin> Pipeline<'_, S> {
    /// Sends while the window has room, until the oldest append is answered.
    async fn next(&mut self) -> Result<Option<AppendResult<Types>>, CallError> {
        let MemberClient { network, route, lane } = self.client;
        let env = &network.transport.local.env;
        let connection = match &self.connection {
            Some(connection) => connection,
            None => {
                network.transport.wait_up(route.to.node, PATIENCE).await;
                self.connection.insert(network.transport.link_to(route.to.node)?.connection(*lane).await?)
            }
        };
        loop {
            let window = if connection.unanswered_bytes() < WINDOW_BYTES { WINDOW } else { 1 };
            let has_room = !self.input.is_done() && self.sent.len() < window;
            let oldest = async { Some((&mut self.sent.front_mut()?.reply).await) };
            let released = async {
                let (told, due) = (self.told?, self.held.as_ref()?.1);
                env.timeout_at(due, network.awaited.subscribe().wait_for(|&awaited| awaited > told)).await.ok();
                self.held.take()
            };
            let (append, may_wait) = tokio::select! {
                biased;
                Some(append) = self.input.next(), if has_room => (append, self.told.is_some()),
                Some(reply) = oldest => {
                    let appended: pb::Appended = wire::decode(reply?)?;
                    return self.sent.pop_front().map(|sent| sent.outcome(appended)).transpose();
                }
                Some((append, _)) = released => (append, false),
                else => return Ok(None),
            };
            // The follower may apply up to here before the leader does; reads must not lag it.
            network.log.note_committed(append.leader_commit);
            let due = self.held.take().map_or_else(|| env.now() + COMMIT_DELAY, |(_, due)| due);
            if may_wait && append.entries.is_empty() {
                self.held = Some((append, due));
                continue;
            }
            self.told = Some(append.leader_commit.map_or(0, |id| id.index));
            let frame = raft_frame(*route, Kind::Append(wire::put_append(&append)));
            let last = append.entries.last().map(|entry| entry.log_id).or(append.prev_log_id);
            self.sent.push_back(Sent { reply: connection.call(frame), previous: append.prev_log_id, last });
        }
    }
}

impl Sent {
    fn outcome(self, appended: pb::Appended) -> Result<AppendResult<Types>, CallError> {
        Ok(match appended {
            pb::Appended { higher: Some(vote), .. } => Err(AppendError::HigherVote(wire::get_vote(vote))),
            pb::Appended { conflict: true, .. } => Err(AppendError::Conflict {
                log_id: wire::required(self.previous, "entry to conflict with")?,
                hint: None,
            }),
            _ => Ok(self.last),
        })
    }
}
