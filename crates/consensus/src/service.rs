//! Answers peers: Raft's requests here, and the node's own calls through its handler.
//!
//! Invariant: only a node of the same cluster reaches a group, and only the very replica that it names. A replica
//! that has taken the place of another must not vote, acknowledge or vouch for a read in that one's name.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt, ready};
use lockstep_model::{Incarnation, NodeId, ReplicaId};
use lockstep_proto::peer::request::Kind;
use lockstep_proto::peer::{self as pb, frame};
use openraft::raft::{AppendError, VoteRequest, VoteResponse};

use crate::group::RaftReplica;
use crate::host::HostCore;
use crate::raft::wire::{self, encode};
use crate::raft::{LogId, Snapshot, Types, Vote};
use crate::transport::{Caller, Service};
use crate::{Call, CallError, GroupId, Incoming, checkpoint};

type Answer = BoxFuture<'static, Result<Bytes, CallError>>;

impl Service for Weak<HostCore> {
    fn answer(&self, caller: Caller, frame: pb::Frame) -> Answer {
        let host = self.upgrade().ok_or_else(|| CallError::NotDelivered("the node is shutting down".into()));
        host.and_then(|host| route(&host, caller, frame)).unwrap_or_else(|error| ready(Err(error)).boxed())
    }
}

fn route(host: &HostCore, caller: Caller, frame: pb::Frame) -> Result<Answer, CallError> {
    let unknown = || CallError::Refused("this build does not know that kind of call".into());
    match frame.kind() {
        frame::Kind::NodeCall => {
            let call = Call { method: frame.method, body: frame.body, trace: frame.trace };
            let (handler, incoming) =
                (host.handler()?, Incoming { from: caller.node, same_cluster: caller.same_cluster, call });
            Ok(async move { Ok(handler.handle(incoming).await) }.boxed())
        }
        frame::Kind::RaftCall => {
            let pb::Request { group, kind, from_incarnation, to_incarnation } = wire::decode(frame.body)?;
            let replica = |group| host.replica(GroupId(group)).filter(|it| caller.same_cluster && !it.has_ended());
            match kind.ok_or_else(unknown)? {
                Kind::Ping(ping) => Ok(ready(Ok(encode(&pong(caller.node, ping, replica)))).boxed()),
                kind => {
                    // A checkpoint holds only what is committed, so any replica's will do.
                    let is_for_any = matches!(kind, Kind::Borrow(_) | Kind::ReadChunk(_) | Kind::EndLoan(_));
                    let replica = replica(group).filter(|it| is_for_any || it.member.incarnation.0 == to_incarnation);
                    let absent =
                        || CallError::NotDelivered(format!("that replica of group {group} does not run there"));
                    let from = ReplicaId { node: caller.node, incarnation: Incarnation(from_incarnation) };
                    Ok(serve(replica.ok_or_else(absent)?, from, kind).boxed())
                }
            }
        }
        _ => Err(unknown()),
    }
}

fn pong(node: NodeId, ping: pb::Ping, replica: impl Fn(u64) -> Option<Arc<RaftReplica>>) -> pb::Pong {
    let mut pong = pb::Pong::default();
    for claim in ping.claims {
        let (group, incarnation) = (claim.group, claim.to_incarnation);
        let leader = ReplicaId { node, incarnation: Incarnation(claim.from_incarnation) };
        match replica(group).filter(|replica| replica.member.incarnation.0 == incarnation) {
            Some(replica) => pong.stale.extend(replica.hear_claim(leader, &claim).then_some(group)),
            None if incarnation == 0 => pong.absent.push(group),
            None => pong.absent_replicas.push(pb::pong::Replica { group, incarnation }),
        }
    }
    pong
}

fn failed(error: impl std::fmt::Display) -> CallError {
    CallError::Unknown(error.to_string())
}

async fn serve(replica: Arc<RaftReplica>, from: ReplicaId, request: Kind) -> Result<Bytes, CallError> {
    Ok(match request {
        Kind::Ping(_) => return Err(failed("a ping has no group")),
        Kind::Append(append) => {
            encode(&match replica.raft.append_entries(wire::get_append(append)?).await.map_err(failed)? {
                Ok(_) => pb::Appended::default(),
                Err(AppendError::Conflict { .. }) => pb::Appended { conflict: true, higher: None },
                Err(AppendError::HigherVote(vote)) => {
                    pb::Appended { conflict: false, higher: Some(wire::put_vote(vote)) }
                }
            })
        }
        Kind::PreVote(candidacy) => {
            let granted = replica.would_vote_for(from, candidacy.last.map(wire::get_id));
            encode(&pb::Ballot { granted, ..Default::default() })
        }
        Kind::Vote(candidacy) => {
            let vote = wire::get_vote(wire::required(candidacy.vote, "vote")?);
            let ballot = cast_vote(&replica, vote, candidacy.last.map(wire::get_id)).await?;
            let (vote, last) = (Some(wire::put_vote(ballot.vote)), ballot.last_log_id.map(wire::put_id));
            encode(&pb::Ballot { granted: ballot.vote_granted, vote, last })
        }
        Kind::TakeOver(vote) => encode(&replica.take_over(wire::get_vote(vote)).await.map(|()| pb::Done {})?),
        Kind::CurrentVote(_) => encode(&wire::put_vote(replica.vote())),
        Kind::ReadIndex(vote) => {
            let index = replica.confirm_commit(Some((from, wire::get_vote(vote).leader_id)), &mut None).await;
            encode(&pb::ReadIndex::from(index.ok_or_else(|| failed("that replica cannot show that it leads"))?))
        }
        // The rare, large futures are boxed, so that the common ones stay small.
        Kind::Offer(offer) => encode(&wire::put_vote(Box::pin(install(&replica, from, offer)).await?)),
        Kind::Borrow(borrow) => {
            replica.copiers.begin(from, borrow.min_index, replica.env().now());
            encode(&Box::pin(checkpoint::lend(&replica, borrow.min_index)).await.map_err(failed)?)
        }
        Kind::ReadChunk(chunk) => {
            replica.copiers.progress(from, replica.env().now());
            encode(&Box::pin(checkpoint::read_chunk(&replica, chunk)).await.map_err(failed)?)
        }
        Kind::EndLoan(loan) => {
            replica.loans.end(loan);
            encode(&pb::Done {})
        }
    })
}

/// The candidate has won a pre-vote or was asked to take over, so no lease may stand in its way. `openraft` waives the
/// lease for a transfer from the very leader that it follows, so the request names whichever that is.
async fn cast_vote(
    replica: &RaftReplica,
    vote: Vote,
    last_log_id: Option<LogId>,
) -> Result<VoteResponse<Types>, CallError> {
    let mut followed = replica.vote();
    loop {
        let request = VoteRequest { vote, last_log_id, leadership_transfer_from: Some(followed) };
        let ballot = replica.raft.vote(request).await.map_err(failed)?;
        if ballot.vote_granted || ballot.vote == followed {
            return Ok(ballot);
        }
        followed = ballot.vote;
    }
}

async fn install(replica: &RaftReplica, leader: ReplicaId, offer: pb::Offer) -> Result<Vote, CallError> {
    let vote = wire::get_vote(wire::required(offer.vote, "vote")?);
    if replica.vote().leader_id > vote.leader_id {
        return Ok(replica.vote());
    }
    let staged = checkpoint::fetch(&replica.context, replica.route(leader), offer.min_index).await;
    let staged = staged.inspect_err(|error| tracing::warn!(group = %replica.id, %error, "cannot fetch a checkpoint"));
    let staged = staged.map_err(failed)?;
    let meta = wire::get_mark(staged.mark.bytes.clone())?;
    if meta.last_log_id.is_some_and(|last| last.leader_id > vote.leader_id) {
        return Err(failed("the checkpoint is of a later term than its offer"));
    }
    tracing::info!(group = %replica.id, index = staged.mark.index, %leader, "installing a checkpoint");
    let installed = replica.raft.install_full_snapshot(vote, Snapshot { meta, snapshot: Some(staged) }).await;
    Ok(installed.map_err(failed)?.vote)
}
