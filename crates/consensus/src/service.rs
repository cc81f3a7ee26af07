//! Answers peers: Raft's requests here, and the node's own calls through its handler.
//!
//! Invariant: only a node of the same cluster reaches a group, and only a group that was started here.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt, ready};
use lockstep_model::NodeId;
use lockstep_proto::peer::request::Kind;
use lockstep_proto::peer::{self as pb, frame};
use openraft::raft::{AppendEntriesResponse, VoteRequest};

use crate::group::Replica;
use crate::host::Inner;
use crate::raft::wire::{self, encode};
use crate::raft::{Snapshot, Vote};
use crate::transport::{Caller, Service};
use crate::{Call, CallError, GroupId, Incoming, checkpoint};

type Answer = BoxFuture<'static, Result<Bytes, CallError>>;

impl Service for Weak<Inner> {
    fn answer(&self, caller: Caller, frame: pb::Frame) -> Answer {
        let host = self.upgrade().ok_or_else(|| CallError::NotDelivered("the node is shutting down".into()));
        host.and_then(|host| route(&host, caller, frame)).unwrap_or_else(|error| ready(Err(error)).boxed())
    }
}

fn route(host: &Inner, caller: Caller, frame: pb::Frame) -> Result<Answer, CallError> {
    let unknown = || CallError::Refused("this build does not know that kind of call".into());
    match frame.kind() {
        frame::Kind::NodeCall => {
            let call = Call { method: frame.method, body: frame.body, trace: frame.trace };
            let (handler, incoming) =
                (host.handler()?, Incoming { from: caller.node, same_cluster: caller.same_cluster, call });
            Ok(async move { Ok(handler.handle(incoming).await) }.boxed())
        }
        frame::Kind::RaftCall => {
            let pb::Request { group, kind } = wire::decode(frame.body)?;
            let replica = |group| host.replica(GroupId(group)).filter(|it| caller.same_cluster && !it.has_ended());
            match kind.ok_or_else(unknown)? {
                Kind::Ping(ping) => Ok(ready(Ok(encode(&pong(caller.node, ping, replica)))).boxed()),
                kind => {
                    let absent = || CallError::NotDelivered(format!("group {group} does not run there"));
                    Ok(serve(replica(group).ok_or_else(absent)?, caller.node, kind).boxed())
                }
            }
        }
        _ => Err(unknown()),
    }
}

fn pong(from: NodeId, ping: pb::Ping, replica: impl Fn(u64) -> Option<Arc<Replica>>) -> pb::Pong {
    let mut pong = pb::Pong::default();
    for claim in ping.claims {
        match replica(claim.group) {
            Some(replica) => pong.stale.extend(replica.hear_claim(from, &claim).then_some(claim.group)),
            None => pong.absent.push(claim.group),
        }
    }
    pong
}

fn failed(error: impl std::fmt::Display) -> CallError {
    CallError::Unknown(error.to_string())
}

async fn serve(replica: Arc<Replica>, from: NodeId, request: Kind) -> Result<Bytes, CallError> {
    Ok(match request {
        Kind::Ping(_) => return Err(failed("a ping has no group")),
        Kind::Append(append) => {
            encode(&match replica.raft.append_entries(wire::get_append(append)?).await.map_err(failed)? {
                AppendEntriesResponse::Success => pb::Appended::default(),
                AppendEntriesResponse::Conflict => pb::Appended { conflict: true, higher: None },
                AppendEntriesResponse::HigherVote(vote) => {
                    pb::Appended { conflict: false, higher: Some(wire::put_vote(vote)) }
                }
                AppendEntriesResponse::PartialSuccess(_) => return Err(failed("only some of the entries were taken")),
            })
        }
        Kind::PreVote(candidacy) => {
            let granted = replica.would_vote_for(from, candidacy.last.map(wire::get_id));
            encode(&pb::Ballot { granted, ..Default::default() })
        }
        Kind::Vote(candidacy) => {
            // The candidate has won a pre-vote or was asked to take over, so no lease may stand in its way.
            let vote = wire::get_vote(wire::required(candidacy.vote, "vote")?);
            let request =
                VoteRequest { vote, last_log_id: candidacy.last.map(wire::get_id), leadership_transfer: true };
            let ballot = replica.raft.vote(request).await.map_err(failed)?;
            let (vote, last) = (Some(wire::put_vote(ballot.vote)), ballot.last_log_id.map(wire::put_id));
            encode(&pb::Ballot { granted: ballot.vote_granted, vote, last })
        }
        Kind::TakeOver(vote) => encode(&replica.take_over(wire::get_vote(vote)).await.map(|()| pb::Done {})?),
        Kind::CurrentVote(_) => encode(&wire::put_vote(replica.vote())),
        Kind::ReadIndex(vote) => {
            let index = replica.confirm_commit(Some((from, wire::get_vote(vote).leader_id)), &mut None).await;
            encode(&pb::ReadIndex { index: index.ok_or_else(|| failed("that replica cannot show that it leads"))? })
        }
        // The rare, large futures are boxed, so that the common ones stay small.
        Kind::Offer(offer) => encode(&wire::put_vote(Box::pin(install(&replica, from, offer)).await?)),
        Kind::Borrow(borrow) => {
            replica.copiers.begin(from, borrow.min_index);
            encode(&Box::pin(checkpoint::lend(&replica, borrow.min_index)).await.map_err(failed)?)
        }
        Kind::ReadChunk(chunk) => {
            replica.copiers.progress(from);
            encode(&Box::pin(checkpoint::read_chunk(&replica, chunk)).await.map_err(failed)?)
        }
        Kind::EndLoan(loan) => {
            replica.loans.end(loan);
            encode(&pb::Done {})
        }
    })
}

async fn install(replica: &Replica, leader: NodeId, offer: pb::Offer) -> Result<Vote, CallError> {
    let vote = wire::get_vote(wire::required(offer.vote, "vote")?);
    if replica.vote().leader_id > vote.leader_id {
        return Ok(replica.vote());
    }
    let staged = checkpoint::fetch(&replica.context, replica.id, leader, offer.min_index).await;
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
